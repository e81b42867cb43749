"""A derivative never takes from outside the rule a value that is no longer that of its own `forward`."""

import contextlib
import dataclasses
import functools
import itertools
import random
import types

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import torch
from torch import func, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchrules
from tests.rule.helpers import SECOND_ORDER, X, backward, compiled, offloaded, rule_with
from tests.rule.test_own_autograd import STYLES, Stateful, call, gradients
from torchrules import RuleError, keep, opaque

SHELF = types.SimpleNamespace()
TABLE = {}
STORES = {
    "attribute": (lambda v: setattr(SHELF, "slope", v), lambda: SHELF.slope),
    "item": (lambda v: TABLE.update(slope=v), lambda: TABLE["slope"]),
    "array": (lambda v: TABLE.update(slope=v.numpy()), lambda: torch.from_numpy(TABLE["slope"])),
}


def twice(rule):
    return lambda x: rule.apply(x) + 0 * rule.apply(x + 1)


@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["watched", "opaque"])
@pytest.mark.parametrize("kind", STORES)
def test_what_the_next_call_has_replaced(kind, mark):
    store, load = STORES[kind]
    rule = rule_with(mark(lambda x: (store(x.cos()), x.sin())[1]), vjp=mark(lambda grad: grad * load()))
    for _ in range(2):
        assert_close(backward(rule.apply), X.cos())
        assert_close(backward(lambda x: checkpoint(rule.apply, x, use_reentrant=False)), X.cos())
        with pytest.raises(RuleError, match="reads `slope` from outside"):
            backward(twice(rule))


@dataclasses.dataclass
class Cache:
    slope: torch.Tensor


WRAPPERS = {
    "tuple": (lambda v: (v, 1), lambda held: held[0]),
    "list": (lambda v: [v], lambda held: held[0]),
    "dict": (lambda v: {"slope": v}, lambda held: held["slope"]),
    "dataclass": (Cache, lambda held: held.slope),
    "namespace": (lambda v: types.SimpleNamespace(slope=v), lambda held: held.slope),
    "closure": (lambda v: lambda: v, lambda held: held()),
    "partial": (lambda v: functools.partial(torch.mul, v), lambda held: held(1)),
    "frozenset": (lambda v: frozenset([v]), lambda held: sum(held)),
    "named result": (lambda v: v[None].max(0), lambda held: held.values),
}


@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["watched", "opaque"])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_stored_object_that_the_next_call_has_replaced(kind, mark):
    (wrap, unwrap), shelf = WRAPPERS[kind], types.SimpleNamespace()

    def forward(x):
        shelf.cache = wrap(x.cos())
        return x.sin()

    rule = rule_with(mark(forward), vjp=mark(lambda grad: grad * unwrap(shelf.cache)))
    for _ in range(2):
        assert_close(backward(rule.apply), X.cos())
        with pytest.raises(RuleError, match="from outside, which has changed"):
            backward(twice(rule))


def test_a_stored_input_that_the_next_call_has_replaced():
    shelf = types.SimpleNamespace()

    def forward(x):
        shelf.saved = x
        return x * x

    rule = rule_with(forward, vjp=lambda grad: 2 * grad * shelf.saved)
    assert_close(backward(lambda x: rule.apply(3 * x)), 18 * X)
    with pytest.raises(RuleError, match="reads `saved` from outside"):
        backward(lambda x: twice(rule)(3 * x))


def test_a_setting_is_not_hidden_by_a_log_of_the_same_name():
    config, stats = types.SimpleNamespace(scale=2.0), types.SimpleNamespace()

    def forward(x):
        stats.scale = config.scale
        return x * config.scale

    rule = rule_with(forward, vjp=lambda grad: grad * config.scale)
    assert backward(rule.apply).tolist() == [2] * 3
    out = rule.apply(X.clone().requires_grad_())
    config.scale = 5.0
    with pytest.raises(RuleError, match="reads `scale` from outside"):
        out.sum().backward()


@pytest.mark.parametrize("kind", [np.ma.MaskedArray, np.recarray, type("Mine", (np.ndarray,), {})])
def test_a_subclass_of_array_that_is_changed_before_backward(kind):
    gains = np.arange(3.0).view(kind)
    rule = rule_with(
        lambda x: x * torch.tensor(gains.tolist()), partials=lambda: torch.tensor(gains.tolist())
    )
    assert backward(rule.apply).tolist() == [0, 1, 2]
    out = rule.apply(X.clone().requires_grad_())
    gains[0] = 7
    with pytest.raises(RuleError, match="from outside, which has changed"):
        out.sum().backward()


def test_an_arrays_mask_that_is_changed_before_backward():
    gains = np.ma.array(np.arange(3.0), mask=[False] * 3)
    rule = rule_with(
        lambda x: x * torch.tensor(gains.filled(0)), partials=lambda: torch.tensor(gains.filled(0))
    )
    out = rule.apply(X.clone().requires_grad_())
    gains[2] = np.ma.masked
    with pytest.raises(RuleError, match="from outside, which has changed"):
        out.sum().backward()


def test_a_log_and_a_total_may_be_replaced():
    SHELF.total = torch.zeros(())

    def forward(x):
        SHELF.last, SHELF.total = x.sin(), SHELF.total + 1
        return SHELF.last

    def vjp(grad, x):
        SHELF.total = SHELF.total + 1
        return grad * x.cos()

    assert_close(backward(twice(rule_with(forward, vjp=vjp))), X.cos())
    assert SHELF.total == 4


def test_a_captured_tensor_that_is_changed_before_backward():
    mask, x = X.clone(), X.clone().requires_grad_()
    reads, ignores = (rule_with(lambda x: x * mask, partials=slope) for slope in (lambda: mask, lambda: X))
    first, second = reads.apply(x), ignores.apply(x)
    mask.zero_()
    assert_close(torch.autograd.grad(second.sum(), x)[0], X)
    with pytest.raises(RuleError, match="reads a tensor from outside"):
        first.sum().backward()


@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["watched", "opaque"])
@pytest.mark.parametrize("pack", [lambda a: a, lambda a: types.SimpleNamespace(a=a)])
def test_an_array_that_forward_fills_is_seen_as_it_left_it(pack, mark):
    def forward(x, *, work):
        getattr(work, "a", work)[:] = np.cos(x.numpy())
        return x.sin()

    rule = rule_with(
        mark(forward), vjp=mark(lambda grad, work: grad * torch.from_numpy(getattr(work, "a", work)))
    )
    work = pack(np.zeros(3))
    assert_close(backward(lambda x: rule.apply(x, work=work) + 0 * rule.apply(x + 1, work=work)), X.cos())


def test_an_array_that_is_the_outputs_memory():
    def forward(x):
        return keep(y := x.exp(), e=y.numpy())

    rule = rule_with(opaque(forward), vjp=opaque(lambda grad, e: grad * torch.from_numpy(e)))
    assert_close(backward(lambda x: rule.apply(x).mul_(2)), 2 * X.exp())


def decays(m, x):
    m.state *= 0.5
    return m.weight * x * float(m.state[0])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("step", "state"),
    [(decays, lambda: np.ones(1)), (lambda m, x: m.weight * x * next(m.state), itertools.count)],
)
def test_an_array_or_an_iterator_that_is_advanced_again(step, state, style):
    with pytest.raises(RuleError, match="uses and updates"):
        gradients(rule_with(call, **STYLES[style]).apply, Stateful(step, state()))


WEIGHT = nn.Parameter(X.cos())


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, offloaded, lambda f: compiled(f, fullgraph=False)],
    ids=["eager", "offloaded", "compiled"],
)
@pytest.mark.parametrize("style", STYLES)
def test_an_input_that_the_code_also_takes_from_a_global(style, wrap):
    m = Stateful(lambda m, x: m.weight * x * WEIGHT)
    m.weight = WEIGHT
    try:
        found = gradients(wrap(rule_with(call, **STYLES[style]).apply), m)
    except RuleError as error:
        assert "from a global" in str(error) or "does not take it as an input" in str(error)
    else:
        assert_close(found, gradients(call, m))


def test_a_bare_input_that_the_code_also_takes_from_a_global():
    def f(w):
        return w * WEIGHT

    with pytest.raises(RuleError, match="also takes `w` from a global"):
        rule_with(f, vjp=lambda grad, w: func.vjp(f, w)[1](grad)[0]).apply(WEIGHT).sum().backward()

    def by_the_input_itself(grad, w):
        with torch.enable_grad():
            return torch.autograd.grad(f(w), w, grad)[0]

    out = rule_with(f, vjp=by_the_input_itself).apply(WEIGHT)
    assert_close(torch.autograd.grad(out.sum(), WEIGHT)[0], 2 * WEIGHT.detach())


def test_a_gradient_is_assigned_to_the_weight_and_never_to_a_copy():
    def vjp(grad, x, w):
        w.grad = x * grad
        return grad * w, 0

    rule, w = rule_with(lambda x, w: x * w, vjp=vjp), nn.Parameter(X.cos())
    for run in (
        rule.apply,
        offloaded(rule.apply),
        lambda *a: checkpoint(rule.apply, *a, use_reentrant=False),
    ):
        w.grad = None
        run(X, w).sum().backward()
        assert_close(w.grad, X)
    with pytest.raises(RuleError, match=r"fills `w\.grad`"):
        compiled(rule.apply)(X, w).sum().backward()


def test_a_setting_that_changes_before_forward_is_recomputed():
    setting, x = {"t": 1.0}, X.clone().requires_grad_()

    def forward(x):
        return keep((setting["t"] * x).sin(), c=setting["t"] * (setting["t"] * x).cos())

    out = rule_with(forward, vjp=lambda grad, c: grad * c, recompute=True).apply(x)
    (first,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(first.sum(), x, retain_graph=True)[0], -X.sin())
    setting["t"] = 2.0
    with pytest.raises(RuleError, match="gave other residuals"):
        torch.autograd.grad(first.sum(), x)


SIN_COS = rule_with(
    lambda x: (x.sin(), x.cos()), vjp=lambda grad, x: grad[0] * x.cos(), nondifferentiable=("out[1]",)
)
SCALE = rule_with(lambda x, c: x * c, vjp=lambda grad, c: (grad * c, None), nondifferentiable=("c",))


@pytest.mark.parametrize("mode", SECOND_ORDER)
@pytest.mark.parametrize(
    "vjp", [lambda grad, x: grad * SIN_COS.apply(x)[1], lambda grad, x: SCALE.apply(grad, x.cos())]
)
def test_a_constant_of_an_inner_rule_has_no_history(vjp, mode):
    rule = rule_with(vjp=vjp)
    assert_close(backward(rule.apply), X.cos())
    with pytest.raises(RuleError, match="a constant of Mine"):
        SECOND_ORDER[mode](rule.apply)


def test_an_inner_rule_whose_constants_do_not_matter():
    rule = rule_with(
        vjp=lambda grad, x: SCALE.apply(grad * SIN_COS.apply(x + torch.pi / 2)[0], torch.ones_like(x))
    )
    for name, mode in SECOND_ORDER.items():
        assert_close(mode(rule.apply), -X.sin(), msg=name)


def test_a_draw_that_vmap_cannot_vary():
    def forward(x):
        return x * random.random()

    with pytest.raises(RuleError, match="once for all the examples"):
        torch.vmap(rule_with(forward, partials=lambda: 1, random=True).apply, randomness="different")(X)
    rule = rule_with(opaque(forward), partials=lambda: 1, random=True)
    assert len(torch.vmap(rule.apply, randomness="different")(torch.ones(3)).unique()) == 3


def test_a_cotangent_that_is_overwritten_under_the_older_vmap():
    rule = rule_with(lambda x: 2 * x, vjp=lambda grad: grad.mul_(2))
    with pytest.raises(RuleError, match="changed `grad` in place"):
        torch.autograd.functional.jacobian(lambda x: rule.apply(x) + x, X, vectorize=True)


def test_a_functions_backward_is_outside_autocast():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.x = x
            return x @ w

        @staticmethod
        def backward(ctx, grad):
            return None, ctx.x.T @ grad.float()

    w = torch.full((1, 1), 0.01, requires_grad=True)
    with torch.autocast("cpu", dtype=torch.half):
        out = torchrules.from_function(Product).apply(torch.full((1000, 1), 100.0), w)
    assert torch.autograd.grad(out.float().sum(), w)[0] == 100_000


def counts(m, x):
    m.state += 1
    return m.weight * x


def test_a_count_on_a_module_that_is_applied_twice():
    rule, m = rule_with(call, **STYLES["autograd"]), Stateful(counts, 0)
    found = gradients(lambda m, x: rule.apply(m, rule.apply(m, x)), m)
    assert m.state == 4
    assert_close(found, gradients(lambda m, x: m(m(x)), m))


def test_a_count_that_only_derivatives_keep():
    def vjp(grad, x, info):
        info["backward"] += 1
        return grad * x.cos()

    rule, info = rule_with(lambda x, *, info: x.sin(), vjp=vjp), {"backward": 0}
    for step in (1, 2):
        backward(lambda x: rule.apply(rule.apply(x, info=info), info=info))
        assert info == {"backward": 2 * step}


def test_a_scale_that_forward_reads_and_derivatives_update():
    def vjp(grad, info):
        info["scale"] *= 2
        return grad * info["scale"] / 2

    rule, info = rule_with(lambda x, *, info: x * info["scale"], vjp=vjp), {"scale": 3.0}
    with pytest.raises(RuleError, match=r"assigns to `info\['scale'\]`"):
        backward(lambda x: rule.apply(rule.apply(x, info=info), info=info))


def test_a_derivatives_own_autograd_in_compiled_code():
    rule, m = rule_with(call, **STYLES["autograd"]), nn.Linear(3, 3).double()
    assert_close(gradients(compiled(rule.apply), m), gradients(call, m))


@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["watched", "opaque"])
def test_a_cache_that_only_a_checkpoints_first_run_fills(mark):
    def forward(x, *, cache):
        if not cache:
            cache["mask"] = (x > 0) * 2.0
        return x * cache["mask"]

    rule, cache = rule_with(mark(forward), vjp=lambda grad, cache: grad * cache["mask"]), {}
    found = backward(lambda x: checkpoint(lambda x: rule.apply(x, cache=cache).sin(), x, use_reentrant=False))
    assert_close(found, backward(lambda x: (x * cache["mask"]).sin()))


def test_what_inference_mode_left_on_a_module():
    def stores(m, x):
        m.state = (out := m.weight * x).detach()
        return out

    rule, m = rule_with(call, **STYLES["vjp"]), Stateful(stores)
    with torch.inference_mode():
        rule.apply(m, X)
    assert_close(gradients(rule.apply, m), gradients(call, m))


@pytest.mark.parametrize("direction", ["vjp", "jvp"])
def test_a_warm_start_that_the_derivative_does_not_read(direction):
    def forward(m, x):
        out = m(x) + 0 * m.state
        m.state = out.clone()
        return out

    rule, m = (
        rule_with(forward, **STYLES[direction]),
        Stateful(lambda m, x: m.weight * x, torch.zeros_like(X)),
    )
    for _ in range(2):
        assert_close(gradients(rule.apply, m), gradients(call, m))


@pytest.mark.parametrize("mode", [backward, lambda f: func.jacrev(f)(X).diagonal()])
def test_a_tensor_that_forward_replaces_still_gets_its_gradient(mode):
    def forward(state):
        state["h"] = 3 * state["h"]
        return state["h"] + 1

    rule = rule_with(forward, vjp=lambda grad: {"h": 3 * grad})
    asking = rule_with(forward, vjp=lambda grad, state: {"h": 3 * grad})
    for each in (rule, asking):
        assert_close(mode(lambda x, each=each: each.apply({"h": x})), torch.full_like(X, 3))


def test_an_array_under_a_key_that_the_derivative_does_not_name():
    def forward(x):
        TABLE["forward"] = x.numpy().copy()
        return x.sin()

    def vjp(grad, x):
        TABLE["backward"] = grad.numpy().copy()
        return grad * x.cos()

    assert_close(backward(twice(rule_with(opaque(forward), vjp=opaque(vjp)))), X.cos())


def test_a_residual_that_is_consumed_is_not_taken_for_a_changed_one():
    def forward(x):
        return keep(x.sin(), c=x.cos())

    rule = rule_with(
        forward, vjp=lambda grad, c: (grad * c.clone(), c.mul_(3))[0], recompute=True, consumes=("c",)
    )
    x = X.clone().requires_grad_()
    (first,) = torch.autograd.grad(rule.apply(x).square().sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(first.sum(), x)[0], 2 * (2 * X).cos())


@pytest.mark.parametrize("vjp", [func.vjp, torchrules.vjp])
@pytest.mark.parametrize("wrap", [lambda f: f, torch.vmap], ids=["plain", "vmap"])
@pytest.mark.parametrize("changed", ["x", "w", "out"])
def test_a_tensor_that_is_changed_before_its_pullback_is_called(changed, wrap, vjp):
    reads = rule_with(lambda x, w: (x * w).exp(), partials=lambda x, w, out: (w * out, x * out))
    ignores = rule_with(lambda x, w: x + w, partials=lambda: (1, 1))
    for rule in (reads, ignores):
        x, w = X.clone(), X.cos()
        out, pullback = vjp(lambda x, rule=rule, w=w: wrap(rule.apply)(x, w), x)
        expected = w * out if rule is reads else torch.ones_like(X)
        assert_close(pullback(torch.ones_like(X))[0], expected)
        {"x": x, "w": w, "out": out}[changed].add_(1)
        if rule is ignores:
            assert_close(pullback(torch.ones_like(X))[0], expected)
            continue
        with pytest.raises(RuleError, match="changed in place since forward"):
            pullback(torch.ones_like(X))


def counting():
    yield from range(1, 99)


@pytest.mark.parametrize("make", [lambda: iter(range(1, 99)), lambda: itertools.count(1), counting])
def test_compiling_takes_nothing_from_an_iterator(make):
    schedule = make()
    rule = rule_with(
        lambda x: keep(x * (gain := next(schedule)), gain=gain), vjp=lambda grad, gain: grad * gain
    )
    run = compiled(rule.apply, fullgraph=False)
    assert [backward(run)[0] for _ in range(3)] == [1, 2, 3]
    with pytest.raises(RuleError, match="when a checkpoint ran it again"):
        checkpoint(rule.apply, X.clone().requires_grad_(), use_reentrant=True).sum().backward()


def test_compiling_takes_nothing_from_a_sampler():
    sampler, twin = (scipy.stats.qmc.Sobol(1, seed=0) for _ in range(2))

    def forward(x):
        gain = float(sampler.random()[0, 0])
        return keep(x * gain, gain=gain)

    run = compiled(rule_with(forward, vjp=lambda grad, gain: grad * gain).apply, fullgraph=False)
    assert [backward(run)[0] for _ in range(3)] == [twin.random()[0, 0] for _ in range(3)]


def test_a_matrix_of_lists_is_seen_as_its_own_forward_left_it():
    def forward(x, *, matrix):
        matrix.setdiag(x.numpy())
        return x**2 / 2

    rule = rule_with(
        opaque(forward), vjp=opaque(lambda grad, matrix: torch.as_tensor(matrix.T @ grad.numpy()))
    )
    matrix = scipy.sparse.eye(3, format="lil")
    assert_close(backward(lambda x: rule.apply(x, matrix=matrix) + rule.apply(3 * x, matrix=matrix)), 10 * X)


class Operator:
    def __init__(self, matrix):
        self.matrix = matrix

    @functools.cached_property
    def transpose(self):
        return self.matrix.T


def test_a_cache_in_an_option_is_not_shared_between_a_copy_and_the_original():
    rule = rule_with(
        opaque(lambda x, *, op: torch.as_tensor(op.matrix @ x.numpy())),
        vjp=opaque(lambda grad, op: torch.as_tensor(op.transpose @ grad.numpy())),
    )
    op = Operator(matrix := np.eye(3))

    def twice(x):
        first = rule.apply(x, op=op)
        matrix[:] *= 2
        return first + rule.apply(x, op=op)

    with contextlib.suppress(RuleError):
        assert_close(backward(twice), torch.full_like(X, 3))
    matrix[:] = 5 * np.eye(3)
    assert_close(backward(lambda x: rule.apply(x, op=op)), torch.full_like(X, 5))


weight = []


def test_a_global_with_the_name_of_an_attribute_is_not_reached():
    """A derivative that could find the module in that list, and has only a copy, would be refused."""
    layer = torch.nn.Linear(3, 3, dtype=X.dtype)
    weight[:] = [layer]
    rule = rule_with(
        lambda f, x: x @ f.weight.T, vjp=lambda grad, f: ({"weight": 0, "bias": 0}, grad @ f.weight)
    )
    try:
        assert_close(backward(lambda x: rule.apply(layer, x)), layer.weight.sum(0))
    finally:
        weight.clear()
