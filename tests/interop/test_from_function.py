import collections
import gc
import pickle
import types
import weakref

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import Function, forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.interop.agreement import assert_agrees
from tests.interop.functions import (
    Adjoint,
    ByNumpy,
    Clip,
    Cube,
    Fourth,
    InPlace,
    KeepsItsGraph,
    OwnJvp,
    PartlyDetached,
    Ragged,
    ReadsGrad,
    SavesIfNeeded,
    Several,
    UsesUpItsContainers,
)
from tests.rule import helpers
from tests.rule.helpers import FIRST_ORDER, REVERSE, backward, compiled, forward_mode
from torchrules import Rule, RuleError, from_function


@pytest.mark.parametrize(
    ("function", "call"),
    [
        (Cube, lambda apply, x: apply(x, 2.0)),
        (Cube, lambda apply, x: apply(x).relu_()),
        (Fourth, lambda apply, x: apply(x)),
        (Ragged, lambda apply, x: apply(x)),
        (ByNumpy, lambda apply, x: apply(x)),
        (InPlace, lambda apply, x: apply(x.clone())),
        (InPlace, lambda apply, x: (y := x.clone(), apply(y))[0]),
        (Several, lambda apply, x: apply(x, x[0])[0]),
        (Several, lambda apply, x: (outputs := apply(x, x))[0] * outputs[2]),
        (PartlyDetached, lambda apply, x: apply(x)),
    ],
)
def test_agrees_with_the_functions_own_backward(function, call):
    rule = from_function(function)
    assert issubclass(rule, Rule)
    assert_agrees(
        lambda x: call(function.apply, x), lambda x: call(rule.apply, x), torch.randn(3, 2, 4).double()
    )


def test_a_nonlinear_backward_has_no_forward_mode():
    rule, x = from_function(Clip), torch.randn(3)
    assert_close(func.grad(lambda x: rule.apply(x).sum())(x), torch.full((3,), 0.1))
    with pytest.raises(RuleError, match=r"Clip\.backward must be linear"):
        func.jvp(rule.apply, (x,), (x,))


def test_forward_mode_on_a_large_input():
    x = torch.randn(100_000)
    with forward_ad.dual_level():
        assert_close(
            forward_ad.unpack_dual(from_function(Cube).apply(forward_ad.make_dual(x, x)))[1], 3 * x**3
        )


def double_backward(f, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(torch.autograd.grad(f(x), x, create_graph=True)[0].sum(), x)


@pytest.mark.parametrize(
    "second",
    [double_backward, lambda f, x: func.hessian(f)(x), lambda f, x: func.jacfwd(func.jacfwd(f))(x)],
)
def test_higher_derivatives_are_refused(second):
    with pytest.raises(RuleError, match="Fourth"):
        second(lambda x: from_function(Fourth).apply(x).sum(), torch.randn(3))


@pytest.mark.parametrize("function", [Cube, Ragged])
def test_compile_and_checkpoint(function):
    torch.compiler.reset()
    rule, x = from_function(function), torch.randn(4, requires_grad=True)
    expected = torch.autograd.grad(function.apply(x).sum(), x)
    compiled = torch.compile(lambda x: rule.apply(x).sum(), backend="aot_eager", fullgraph=function is Cube)
    assert_close(torch.autograd.grad(compiled(x), x), expected)
    assert_close(torch.autograd.grad(checkpoint(rule.apply, x, use_reentrant=False).sum(), x), expected)


def test_what_forward_kept_is_freed_by_backward():
    kept = []

    class Keeps(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.big = x.clone()
            kept.append(weakref.ref(ctx.big))
            return x + 1

        @staticmethod
        def backward(ctx, grad):
            return grad

    rule = from_function(Keeps)
    gc.disable()
    try:
        loss = rule.apply(torch.ones(1, requires_grad=True))
        assert kept[0]() is not None
        loss.backward()
        assert kept[0]() is None
    finally:
        gc.enable()


def test_state_passed_as_an_argument_is_updated():
    class Observe(Function):
        @staticmethod
        def forward(ctx, x, total, log):
            total += x.sum()
            log.append("ran")
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad, None, None

    total, log = torch.zeros(()), []
    func.grad(lambda x: from_function(Observe).apply(x, total, log).sum())(torch.ones(3))
    assert (total, log) == (3, ["ran"])


def test_a_module_passed_beside_its_parameters():
    layer, x = torch.nn.Linear(2, 2), torch.randn(2)
    found = torch.autograd.grad(
        from_function(Adjoint).apply(layer, x, *layer.parameters()).sum(), layer.weight
    )
    assert_close(found, torch.autograd.grad(layer(x).sum(), layer.weight))
    with pytest.raises(RuleError, match=r"`args\[0\]\.bias`"):
        from_function(Adjoint).apply(layer, x, layer.weight).sum().backward()


def test_changing_a_saved_tensor_is_an_error():
    x, y = torch.ones(2, requires_grad=True), torch.ones(2)
    out = from_function(Several).apply(x, y)[0]
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):  # As autograd says it.
        out.sum().backward()
    _, pullback = func.vjp(lambda x: from_function(Several).apply(x, y)[0], x)
    y.mul_(2)
    with pytest.raises(RuleError, match="changed in place"):
        pullback(torch.ones(2))


@pytest.mark.parametrize("draw", [torch.rand_like, lambda x: torch.tensor(np.random.rand())])
@pytest.mark.parametrize("batched", [False, True])
def test_follows_vmaps_randomness(batched, draw):
    class Noise(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.noise = draw(x)
            return x * ctx.noise

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.noise

    both = func.grad_and_value(lambda x: from_function(Noise).apply(x))
    for randomness, distinct in (("same", 1), ("different", 3)):
        slopes, values = func.vmap(lambda x: both(x if batched else torch.ones(())), randomness=randomness)(
            torch.ones(3)
        )
        assert_close(slopes, values)
        assert len(set(values.tolist())) == distinct


def test_meta_tensors_and_an_empty_batch():
    slope = func.grad(lambda x: from_function(Cube).apply(x).sum())
    assert slope(torch.ones(2, device="meta")).is_meta
    assert func.vmap(from_function(Cube).apply)(torch.ones(0, 2)).shape == (0, 2)


def test_on_each_device(device):
    x = torch.randn(3, 2, device=device)
    assert_close(func.vmap(func.jacfwd(from_function(Cube).apply))(x), torch.diag_embed(3 * x**2))


def test_batched_cotangents():
    x = torch.randn(3)
    jacobian = torch.autograd.functional.jacobian(from_function(Fourth).apply, x, vectorize=True)
    assert_close(jacobian, torch.diag(4 * x**3))


def test_its_module_pickles():
    module = pickle.loads(pickle.dumps(from_function(Cube).module()))
    assert func.grad(module)(torch.tensor(2.0)) == 12


def test_misuse():
    with pytest.raises(RuleError, match="Subclass the Function"):
        type("Child", (from_function(Cube),), {})
    for wrong in (torch.sin, Cube.apply, Function):
        with pytest.raises(RuleError):
            from_function(wrong)


@pytest.mark.parametrize("function", [KeepsItsGraph, ReadsGrad])
def test_a_backward_that_runs_autograd_serves_every_row_of_a_jacobian(function):
    assert_agrees(function.apply, from_function(function).apply, torch.randn(2, 3, dtype=torch.float64))


def test_a_backward_that_uses_up_its_containers_serves_every_row_of_a_jacobian():
    function = UsesUpItsContainers
    assert_agrees(function.apply, from_function(function).apply, torch.randn(2, 3, dtype=torch.float64))


def test_compiling_apply_itself_for_a_forward_that_reads_requires_grad():
    torch.compiler.reset()
    x = torch.randn(3, requires_grad=True)
    compiled = torch.compile(from_function(SavesIfNeeded).apply, backend="aot_eager", fullgraph=True)
    assert_close(torch.autograd.grad(compiled(x).sum(), x)[0], 2 * x.cos())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: from_function(Cube).apply(x, 2.0),
        lambda x: from_function(Fourth).apply(x),
        lambda x: from_function(OwnJvp).apply(x),
        lambda x: from_function(SavesIfNeeded).apply(x),
        lambda x: from_function(KeepsItsGraph).apply(x),
        lambda x: (outputs := from_function(Several).apply(x, x))[0] * outputs[2] + outputs[2].requires_grad,
    ],
)
def test_compiled_and_exported_calls_give_what_eager_ones_do(call):
    x = torch.randn(3, dtype=torch.float64)
    expected = call(x), backward(call, x)
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: call(x)})()
    for traced in (compiled(call), torch.export.export(model, (x,)).module()):
        assert_close((traced(x), backward(traced, x)), expected)
    per_example = func.vmap(func.grad(lambda x: call(x).sum()))
    assert_close(compiled(per_example)(x[:, None]), per_example(x[:, None]))


def test_a_compiled_function_keeps_its_own_jvp():
    rule, x = from_function(OwnJvp), torch.randn(3)
    assert_close(compiled(lambda x: func.jvp(rule.apply, (x,), (x,))[1])(x), 5 * x)


def test_an_attribute_of_an_argument_is_seen():
    class Scale(Function):
        forward = staticmethod(lambda ctx, x, w: (setattr(ctx, "k", getattr(w, "scale", 1)), x * ctx.k)[1])
        backward = staticmethod(lambda ctx, grad: (grad * ctx.k, None))

    weight, rule = torch.nn.Parameter(torch.ones(())), from_function(Scale)
    weight.scale = 3
    for run in REVERSE.values():
        assert run(lambda x: rule.apply(x, weight)).tolist() == [3, 3, 3]


def test_a_count_on_a_module_that_is_passed_beside_its_parameters():
    class Counting(torch.nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    layer = Counting(2, 2)
    out = from_function(Adjoint).apply(layer, torch.randn(2), *layer.parameters())
    assert layer.calls == 1
    layer.calls = 10
    out.sum().backward()
    assert layer.calls == 11


@pytest.mark.parametrize("materializes", [False, True])
def test_an_absent_seed_is_what_the_function_asked_for(materializes):
    class Pair(Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.set_materialize_grads(materializes)
            return x * 1, y * 1

        @staticmethod
        def backward(ctx, first, second):
            return first * (3 if second is None else 5), None

        @staticmethod
        def jvp(ctx, first, second):
            return first * (3 if second is None else 5), first * 0

    rule, expected = from_function(Pair), [5 if materializes else 3] * 3
    for apply in (Pair.apply, rule.apply):
        assert backward(lambda x, apply=apply: apply(x, x)[0]).tolist() == expected
        assert forward_mode(lambda x, apply=apply: apply(x, torch.ones(3))[0]).tolist() == expected
    assert REVERSE["vmap(grad)"](lambda x: rule.apply(x, x)[0]).tolist() == expected


def test_forward_mode_with_an_integer_argument():
    class Times(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, counts):
            ctx.save_for_backward(counts)
            return x * counts

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0], None

    x, counts = torch.ones(2), torch.tensor([2, 3])
    assert torch.func.jvp(lambda x: from_function(Times).apply(x, counts), (x,), (x,))[1].tolist() == [2, 3]


def test_a_compiled_checkpoint_that_is_given_a_module_and_its_parameters():
    class Again(Function):
        @staticmethod
        def forward(ctx, module, x, *parameters):
            ctx.module, ctx.x, ctx.parameters = module, x.detach().requires_grad_(), parameters
            return module(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                return None, *torch.autograd.grad(ctx.module(ctx.x), (ctx.x, *ctx.parameters), grad)

    torch.compiler.reset()
    module, x, rule = torch.nn.Linear(2, 2), torch.ones(2), from_function(Again)
    run = torch.compile(lambda x: rule.apply(module, x, *module.parameters()), backend="aot_eager")
    assert_close(*(torch.autograd.grad(f(x).square().sum(), module.weight) for f in (run, module)))


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, measure):
        ctx.save_for_backward(size := measure(x), scale)
        return size * scale

    @staticmethod
    def backward(ctx, grad):
        return None, (grad * ctx.saved_tensors[0]).sum(), None


def test_a_callback_may_hold_a_parameter_that_it_does_not_use():
    layer, x = torch.nn.Linear(1, 1), torch.ones(3)
    apply = from_function(Scaled).apply
    apply(x, 2 * layer.bias[0], lambda x: x * layer.in_features).sum().backward()
    assert (layer.bias.grad.item(), layer.weight.grad) == (6, None)
    with pytest.raises(RuleError, match="weight` needs a gradient"):
        apply(x, 2 * layer.bias[0], lambda x: x * layer.weight[0]).sum().backward()


@pytest.mark.parametrize("what", ["input", "output"])
def test_a_function_may_log_its_tensors_in_an_argument(what):
    class Logging(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, log):
            log["last"] = {"input": x, "output": (out := x.round())}[what]
            return out

        @staticmethod
        def backward(ctx, grad):
            return grad, None

    x, log = torch.zeros(2, requires_grad=True), {}
    for _ in range(3):
        from_function(Logging).apply(x.exp(), log).sum().backward()
    assert x.grad.tolist() == [3, 3]


def from_a_list(tape, grad):
    return grad * tape.slopes.pop()


def from_a_deque(tape, grad):
    while tape.queue:
        grad = grad * tape.queue.pop()
    return grad


def in_place(tape, grad):
    return tape.slope.mul_(grad)


def from_a_graph(tape, grad):
    tape.y.backward(grad)
    return tape.x.grad.clone()


@pytest.mark.parametrize("mode", FIRST_ORDER.values(), ids=FIRST_ORDER)
@pytest.mark.parametrize("sweep", [from_a_list, from_a_deque, in_place, from_a_graph])
def test_an_object_on_ctx_that_backward_uses_up_is_put_back(sweep, mode):
    class Taped(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.tape = tape = types.SimpleNamespace(
                slopes=[x.cos()], queue=collections.deque([x.cos()]), slope=x.cos()
            )
            with torch.enable_grad():
                tape.x = x.detach().requires_grad_()
                tape.y = tape.x.sin()
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return sweep(ctx.tape, grad)

    assert_close(mode(from_function(Taped).apply), helpers.X.cos())


@pytest.mark.parametrize("is_leaf", [False, True])
def test_backward_may_differentiate_by_a_saved_input(is_leaf):
    class Sine(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            with torch.enable_grad():
                return torch.autograd.grad(x.sin(), x, grad)

    x = torch.randn(3, requires_grad=True)
    from_function(Sine).apply(x if is_leaf else x * 1).sum().backward()
    assert_close(x.grad, x.cos())


class ThroughItsWeight(Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x @ weight).tanh()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        x = x.detach().requires_grad_()
        with torch.enable_grad():
            (x @ weight).tanh().backward(grad)
        return x.grad, None


@pytest.mark.parametrize("prepare", [lambda w: w, lambda w: w.T, lambda w: w + 1])
def test_backward_may_run_through_the_history_of_a_saved_input(prepare):
    x, weight = torch.randn(2, requires_grad=True), torch.randn(2, 2, requires_grad=True)
    expected = torch.autograd.grad((x @ prepare(weight)).tanh().sum(), (x, weight))
    from_function(ThroughItsWeight).apply(x, prepare(weight)).sum().backward()
    assert_close((x.grad, weight.grad), expected)


def test_a_saved_input_is_the_tensor_that_a_closure_holds():
    class Adjoint(Function):
        @staticmethod
        def forward(ctx, f, *weights):
            ctx.f = f
            ctx.save_for_backward(*weights)
            return f()

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                return None, *torch.autograd.grad(ctx.f(), ctx.saved_tensors, grad, allow_unused=True)

    leaf = torch.ones(2, requires_grad=True)
    weight = leaf.exp()
    from_function(Adjoint).apply(lambda: weight.sin(), weight).sum().backward()
    assert_close(leaf.grad, weight.cos() * weight)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_forward_mode_of_a_function_that_saves_a_sparse_matrix():
    class SparseProduct(Function):
        @staticmethod
        def forward(ctx, values, dense):
            matrix = torch.sparse_coo_tensor([[0, 1], [0, 1]], values, (2, 2))
            ctx.save_for_backward(matrix, dense)
            return matrix @ dense

        @staticmethod
        def backward(ctx, grad):
            matrix, dense = ctx.saved_tensors
            return (grad * dense).sum(1), matrix.t() @ grad

    values, dense = torch.randn(2), torch.randn(2, 3)
    found = func.jacfwd(from_function(SparseProduct).apply)(values, dense)
    assert_close(found, func.jacfwd(lambda values: values[:, None] * dense)(values))


def test_a_function_that_is_made_for_one_call_is_freed():
    def step():
        table = torch.full((2,), 3.0)

        class Scale(Function):
            forward = staticmethod(lambda ctx, x: x * table)
            backward = staticmethod(lambda ctx, grad: grad * table)

        from_function(Scale).apply(torch.ones(2, requires_grad=True)).sum().backward()
        return weakref.ref(table)

    tables = [step() for _ in range(3)]
    for _ in range(3):
        gc.collect()
    assert [each() for each in tables] == [None] * 3


@pytest.mark.parametrize("mode", [func.jacfwd, func.jacrev])
def test_forward_mode_has_the_saved_tensors_of_a_function_that_knows_an_input(mode):
    weight = torch.tensor([1.0, 2.0])
    gains = {weight: 3.0}

    class Known(Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(gains[weight] * weight * x.cos())
            return gains[weight] * weight * x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0], None

    x = torch.tensor([0.3, 0.4])
    assert_close(mode(lambda x: from_function(Known).apply(x, weight))(x).diagonal(), 3 * weight * x.cos())


def test_a_function_with_helpers_is_converted_in_place():
    class Scaled(Function):
        gain = staticmethod(lambda: 3.0)

        @staticmethod
        def forward(ctx, x):
            return Scaled.gain() * x

        @staticmethod
        def backward(ctx, grad):
            return Scaled.gain() * grad

    Scaled.apply = from_function(Scaled).apply
    assert func.jacfwd(Scaled.apply)(torch.tensor(1.0)) == 3
