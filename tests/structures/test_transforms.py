import copy
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchrules
from tests.structures.zoo import ZOO, Mutable, Pair, closure
from torchrules import RuleError

# Dynamo itself can neither call the one nor return the other.
COMPILABLE = [kind for kind in ZOO if kind not in ("tensor method", "method")]


def weights(structure, use):
    """The (w, b) that a structure computes with. A module's buffer is zero in its gradient, so it is read."""
    if isinstance(structure, nn.Module):
        return tuple(structure.parameters())
    zero = use(structure, torch.zeros(3))
    return use(structure, torch.ones(3)) - zero, zero


@pytest.mark.parametrize("kind", [kind for kind in ZOO if kind != "closure of module"])
def test_gradient_has_the_type_of_its_argument(kind):
    make, use = ZOO[kind]
    w, b, x = torch.randn(3, 3)
    structure = make(w, b)
    gradient = torchrules.grad(lambda s: use(s, x).sin().sum())(structure)
    assert type(gradient) is type(structure)
    assert_close(weights(gradient, use), (x * (w * x + b).cos(), (w * x + b).cos()))


@pytest.mark.parametrize("kind", ZOO)
def test_jvp_and_vjp(kind):
    make, use = ZOO[kind]
    w, b, x, dw, db, dx = torch.randn(6, 3)
    out, tangent = torchrules.jvp(use, (make(w, b), x), (make(dw, db), dx))
    assert_close((out, tangent), (w * x + b, dw * x + w * dx + db))
    out, pullback = torchrules.vjp(use, make(w, b), x)
    gradient, x_gradient = pullback(dx)
    assert_close(x_gradient, w * dx)
    assert_close(torchrules.jvp(use, (make(w, b), x), (gradient, 0))[1], x * x * dx + dx)


@pytest.mark.parametrize("kind", COMPILABLE)
def test_compiles_whole_and_once(kind):
    make, use = ZOO[kind]
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    eager = torchrules.grad(lambda s, x: use(s, x).sin().sum(), (0, 1), unused="raise")
    compiled = torch.compile(eager, fullgraph=True, backend=counter)
    for _ in range(2):
        w, b, x = (torch.randn(3) for _ in range(3))
        gradient, x_gradient = compiled(make(w, b), x)
        assert type(gradient) is type(make(w, b))
        assert_close(x_gradient, w * (w * x + b).cos())
        assert_close(weights(gradient, use), weights(eager(make(w, b), x)[0], use))
    assert counter.frame_count == 1


def test_compiled_vjp_and_jvp_of_a_closure_made_inside():
    def both(w, b, x):
        _, pullback = torchrules.vjp(lambda f: f(x), closure(w, b))
        return pullback(x)[0](x), torchrules.jvp(lambda f: f(x), (closure(w, b),), (closure(b, w),))[1]

    w, b, x = (torch.randn(3) for _ in range(3))
    assert_close(torch.compile(both, fullgraph=True, backend="aot_eager")(w, b, x), (x**3 + x, b * x + w))


def test_compiled_code_notices_a_tie_and_a_changed_constant():
    compiled = torch.compile(
        torchrules.grad(lambda s: (s.gain * s.w * s.b).sum()), fullgraph=True, backend="eager"
    )
    w, b = torch.randn(3), torch.randn(3)
    assert_close(compiled(Mutable(w, b)).w, b)
    assert_close(compiled(Mutable(w, w)).w, 2 * w)
    assert_close(compiled(Mutable(w, b, gain=3.0)).w, 3 * b)


def test_a_graph_break_in_the_function_changes_nothing():
    def loss(s):
        torch._dynamo.graph_break()
        return (s.w * s.b).sum()

    compiled = torch.compile(torchrules.grad(loss), backend="eager")
    w, b = torch.randn(3), torch.randn(3)
    assert_close(compiled(Mutable(w, b)).w, b)
    assert_close(compiled(Mutable(w, w)).w, 2 * w)


def test_order_of_results_is_torch_funcs():
    def f(x, y, *, power):
        return (x**power * y).sum(), {"y": 2 * y}

    x, y = torch.randn(2, 3)
    for name in ("grad", "grad_and_value"):
        ours, theirs = (getattr(home, name)(f, (1, 0), has_aux=True) for home in (torchrules, torch.func))
        assert_close(ours(x, y, power=2), theirs(x, y, power=2))
    assert_close(torchrules.vjp(lambda x: (x.sin(), y), x, has_aux=True)[::2], (x.sin(), y))
    assert_close(torchrules.jvp(lambda x: (2 * x, x), (x,), (y,), has_aux=True), (2 * x, 2 * y, x))


def test_constants_are_carried_over_and_outputs_may_be_structures():
    def f(s):
        return Mutable(s.w * s.gain, s.w.argmax() + s.b, gain=7.0)

    w, steps = torch.tensor([1.0, 2.0]), torch.tensor(4)
    out, pullback = torchrules.vjp(f, Mutable(w, steps, gain=3.0))
    assert (out.b, out.gain) == (5, 7.0)
    (gradient,) = pullback(Mutable(w, None))
    assert_close(gradient.w, 3 * w)
    assert (gradient.b, gradient.gain) == (4, 3.0)


def test_an_output_that_appears_twice_has_two_cotangents():
    x = torch.ones(2)
    assert_close(torchrules.vjp(lambda x: (lambda y: (y, y))(2 * x), x)[1]((x, x)), (4 * x,))


def test_module_with_ties_buffers_and_frozen_parameters_matches_backward_and_is_not_mutated():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3))
    model[3].weight = model[0].weight
    model[3].bias.requires_grad_(False)
    x, before, reference = torch.randn(5, 3), copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    reference(x).square().sum().backward()

    gradient = torchrules.grad(lambda m: m(x).square().sum())(model)
    torchrules.grad(lambda x, m: m(x).sum())(x, model)
    torchrules.jvp(lambda m: m(x), (model,), (gradient,))

    for got, parameter in zip(gradient.parameters(), reference.parameters(), strict=True):
        assert_close(got, parameter.grad if parameter.requires_grad else torch.zeros(3))
    assert not gradient[1].running_var.any()
    assert_close(model.state_dict(), before)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("weak", [weakref.ref, weakref.proxy])
def test_a_weak_reference_follows_the_copy(weak):
    def loss(outer):
        owner = outer.b.w() if weak is weakref.ref else outer.b.w
        return (owner.w * outer.w).sum()

    outer = Mutable(torch.tensor([3.0]), Mutable(None, None))
    outer.b.w = weak(outer)
    assert torchrules.grad(loss)(outer).w == 6
    early = Mutable(torch.tensor([3.0]), None)
    gradient = torchrules.grad(
        lambda pair: ((pair[0]() if weak is weakref.ref else pair[0]).w * pair[1].w).sum()
    )
    assert gradient([weak(early), early])[1].w == 6


def test_jvp_does_not_mutate():
    x = torch.ones(2)
    torchrules.jvp(lambda x: x.mul_(2), (x,), (x,))
    assert x.tolist() == [1, 1]


def test_separate_arguments_are_independent():
    x = torch.tensor(3.0)
    assert torchrules.grad(lambda a, b: a * b * b, (0, 1))(x, x) == (9, 18)


def test_nests_with_itself_vmap_and_backward():
    def loss(s):
        return (s.w**3 * s.b).sum()

    w, b = torch.randn(2, 4)
    assert_close(torchrules.grad(lambda s: torchrules.grad(loss)(s).w.sum())(Mutable(w, b)).w, 6 * w * b)
    assert_close(torch.vmap(lambda w: torchrules.grad(loss)(Mutable(w, b[0])).w)(w), 3 * w**2 * b[0])
    w = w.clone().requires_grad_()
    torchrules.grad(loss)(Mutable(w, b)).w.sum().backward()
    assert_close(w.grad, 6 * w * b)


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant):
    def block(x):
        return torchrules.grad(lambda s: s.w.sin().sum())(Mutable(2 * x, x)).w * x

    x = torch.randn(3, requires_grad=True)
    checkpoint(block, x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, (2 * x).cos() - 2 * x * (2 * x).sin())


def test_a_tensor_subclass_stays_one():
    class Tagged(torch.Tensor):
        pass

    def loss(x):
        assert (type(x), x.unit) == (Tagged, "metre")
        return (x * x).sum()

    x = torch.ones(2).as_subclass(Tagged)
    x.unit = "metre"
    gradient = torchrules.grad(loss)(x)
    assert gradient.unit == "metre"
    assert type(gradient) is Tagged
    assert gradient.tolist() == [2, 2]


@pytest.mark.parametrize("compiled", [False, True])
def test_unused_tensors(compiled):
    def loss(pair):
        return (pair.w * pair.b.detach()).sum()

    wrap = torch.compile(backend="eager") if compiled else lambda f: f
    pair = Pair(torch.ones(2), torch.ones(3, 1, dtype=torch.float64))
    assert_close(wrap(torchrules.grad(loss))(pair).b, torch.zeros_like(pair.b))
    with pytest.raises(RuleError, match=r"does not depend on `pair\.b`\."):
        wrap(torchrules.grad(loss, unused="raise"))(pair)


X = torch.ones(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torchrules.grad(lambda sigma: X.sum())(0.5), "`sigma` holds no tensor"),
        (lambda: torchrules.grad(torch.sum)([X.long()]), r"`args\[0\]` holds no tensor"),
        (lambda: torchrules.grad(torch.sin)(X), "scalar"),
        (lambda: torchrules.grad(torch.sum, 1)(X), "argnums=1"),
        (lambda: torchrules.grad(torch.sum, (0, -1))(X), "distinct"),
        (lambda: torchrules.grad(torch.sum, unused="none"), "unused="),
        (lambda: torchrules.grad(torch.sum, has_aux=True)(X), "pair"),
        (lambda: torchrules.jvp(torch.sin, X, X), "tuple"),
        (lambda: torchrules.jvp(torch.sin, (X,), (X[:1],)), r"`tangents\[0\]` should have shape \(2,\)"),
        (lambda: torchrules.vjp(torch.sin, X)[1]([X]), "`cotangent` should be a tensor"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(RuleError, match=message):
        call()


def test_compiled_code_sees_that_a_parameter_requires_grad():
    def decay(model):
        return (
            sum(each.square().sum() for each in model.parameters() if each.requires_grad) + model.bias.sum()
        )

    model = nn.Linear(2, 1)
    slope = torch.compile(
        lambda model: torchrules.grad(decay)(model).weight, backend="aot_eager", fullgraph=True
    )
    assert_close(slope(model), 2 * model.weight)


def test_a_layer_whose_forward_is_compiled_too():
    model = nn.Sequential(nn.Linear(2, 1))
    model[0].forward = torch.compile(model[0].forward, backend="aot_eager")
    slope = torch.compile(torchrules.grad(lambda model: model(torch.ones(2)).sum()), backend="aot_eager")
    assert slope(model)[0].weight.tolist() == [[1, 1]]


def test_threads_that_transform_one_module_leave_it_as_it_was():
    model, both_inside = nn.Linear(2, 1), threading.Barrier(2, timeout=60)
    before = dict(vars(model))

    def loss(own):
        both_inside.wait()
        return own(torch.ones(2)).sum() + 0 * copy.deepcopy(model).bias.sum()

    with ThreadPoolExecutor(2) as pool:
        slopes = list(pool.map(torchrules.grad(loss), [model, model]))
    assert [each.bias.item() for each in slopes] == [1, 1]
    assert all(vars(model)[name] is value for name, value in before.items())


class KeyedByItsLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        self.gains, self.find = {self.layer: 2.0}, {"layer": self.layer}.get


@pytest.mark.parametrize(
    "find", [lambda model: next(iter(model.gains)), lambda model: model.find("layer")], ids=["key", "method"]
)
def test_a_parameter_that_the_copy_reaches_as_itself_is_refused(find):
    with pytest.raises(RuleError, match=r"uses `model\.layer\.weight` itself in place of its copy"):
        torchrules.grad(lambda model: find(model)(torch.ones(2)).sum())(KeyedByItsLayer())


def test_such_a_way_to_a_parameter_is_harmless_unless_it_is_used():
    gradient = torchrules.grad(lambda model: 3 * model.layer(torch.ones(2)).sum())(KeyedByItsLayer())
    assert gradient.layer.weight.tolist() == [[3, 3]]
