"""An override holds wherever its code is run again, transformed or traced."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchrules
from tests.interop.stand_ins import TwiceRound, marked, slope
from tests.rule.helpers import compiled, recomputed, rule_with
from torchrules import Rule, RuleError, override
from torchrules.testing import assert_fires


def block(x):
    return x.round() ** 2


EXPECTED = [12.0, 12.0]  # 2 * (2 * round(x)) * 3


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("inner", ["plain", "nested", "compiled", "partly compiled"])
def test_checkpoint_recomputes_with_the_rule(reentrant, backward_inside, inner):
    torch.compiler.reset()
    function = {
        "plain": block,
        "nested": lambda x: checkpoint(block, x, use_reentrant=reentrant),
        "compiled": torch.compile(block, backend="aot_eager", fullgraph=True),
        "partly compiled": lambda x: torch.compile(lambda y: y**2, backend="aot_eager")(x.round()),
    }[inner]
    for _ in range(2):
        x = torch.tensor([0.7, 1.2], requires_grad=True)
        with override(torch.round, TwiceRound):
            loss = checkpoint(function, x, use_reentrant=reentrant).sum()
            if backward_inside:
                loss.backward()
        if not backward_inside:
            loss.backward()
        assert x.grad.tolist() == EXPECTED
        assert not torch.overrides.has_torch_function((x,))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_recomputes_without_the_rule_what_ran_without_it(reentrant):
    def partly(x):
        with override(torch.round, TwiceRound):
            inside = block(x)
        return inside + x.round() * x

    x = torch.tensor([0.7, 1.2], requires_grad=True)
    loss = checkpoint(partly, x, use_reentrant=reentrant).sum()
    with override(torch.round, marked(5)):
        torch.autograd.backward(loss)
    assert x.grad.tolist() == [13, 13]


def test_a_rule_that_reevaluates_a_function_keeps_the_override():
    class Call(Rule):
        def forward(f, x):
            return f(x)

        def vjp(grad, f, x):
            return torchrules.vjp(lambda f, x: f(x), f, x)[1](grad)

    class Block(Rule):
        def forward(x):
            return block(x)

        def vjp(grad, x):
            return torchrules.vjp(block, x)[1](grad)[0]

    for apply in (lambda x: Call.apply(block, x), Block.apply, Block.apply, Block.apply):
        overridden = override(torch.round, TwiceRound)(apply)
        assert slope(overridden) == EXPECTED
        assert torch.func.jacrev(overridden)(torch.tensor([0.7, 1.2])).diag().tolist() == EXPECTED


def test_transforms():
    x = torch.tensor([0.7, 1.2])
    with override(torch.round, TwiceRound):
        assert torch.vmap(torch.func.grad(block))(x).tolist() == EXPECTED
        assert torch.func.jvp(block, (x,), (torch.ones(2),))[1].tolist() == EXPECTED


@pytest.mark.parametrize("where", ["outside", "inside", "decorator"])
def test_compile(where):
    def inside(x):
        with override(torch.round, TwiceRound, when=lambda x: x.dim() == 1):
            return F.relu(x.clone().round_()) ** 2 + 0 * F.softsign(x)

    torch.compiler.reset()
    function = {"outside": block, "inside": inside, "decorator": override(torch.round, TwiceRound)(block)}[
        where
    ]
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    if where == "outside":
        assert slope(compiled) == [0, 0]
        compiled = override(torch.round, TwiceRound)(compiled)
    assert slope(compiled) == EXPECTED
    with torch.compiler.set_stance("fail_on_recompile"):
        assert slope(compiled) == EXPECTED


@pytest.mark.parametrize("around", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: checkpoint(lambda x: F.relu(block(x)), x, use_reentrant=False),
        lambda x: torch.cond(x.sum() > 0, block, lambda x: -x, (x,)),
    ],
    ids=["checkpoint", "cond"],
)
def test_compiled_ops_that_take_functions(function, around):
    torch.compiler.reset()
    wrappers = [override(torch.round, TwiceRound), torch.compile(fullgraph=True, backend="aot_eager")]
    inner, outer = wrappers[::-1] if around else wrappers
    assert slope(outer(inner(function))) == EXPECTED


def test_inside_a_rule_that_dynamo_inlines_the_op_is_built_in():
    class Shifted(Rule):
        derivative = "autograd"

        def forward(x):
            return x.round() + x

    compiled = torch.compile(lambda x: (Shifted.apply(x), x.round()), fullgraph=True, backend="aot_eager")
    with override(torch.round, Shifted):
        assert compiled(torch.ones(())) == (2, 2)


def test_export():
    class Block(nn.Module):
        def forward(self, x):
            return block(x)

    with override(torch.round, TwiceRound):
        program = torch.export.export(Block(), (torch.ones(2),))
    assert slope(program.module()) == EXPECTED


class Rounding(Rule):
    def forward(x):
        return x.round() * x

    def vjp(grad, x):
        return torchrules.vjp(lambda x: x.round() * x, x)[1](grad)[0]


class CallsRounding(nn.Module):
    def forward(self, x):
        return Rounding.apply(x)


class OverridesRounding(nn.Module):
    def forward(self, x):
        with override(torch.round, TwiceRound, when=lambda x: x.dim() == 1):
            return Rounding.apply(x)


def value_and_slope(f):
    x = torch.tensor([0.25, 1.75], requires_grad=True)
    out = f(x)
    return out.tolist(), torch.autograd.grad(out.sum(), x)[0].tolist()


BUILT_IN = [0, 3.5], [0, 2]
OVERRIDDEN = [0, 7], [0.75, 9.25]  # 2 * round(x) * x, and 3 * x + 2 * round(x)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_it_reaches_into_another_rule_in_compiled_code(backend):
    torch.compiler.reset()
    inside = torch.compile(OverridesRounding(), backend=backend, fullgraph=True)
    assert value_and_slope(OverridesRounding()) == value_and_slope(inside) == OVERRIDDEN
    around = torch.compile(CallsRounding(), backend=backend, fullgraph=True)
    for _ in range(2):
        assert value_and_slope(around) == BUILT_IN
        assert value_and_slope(override(torch.round, TwiceRound)(around)) == OVERRIDDEN
        assert value_and_slope(override(torch.floor, TwiceRound)(around)) == BUILT_IN


@pytest.mark.parametrize("strict", [False, True])
def test_it_reaches_into_another_rule_in_an_exported_program(strict):
    program = torch.export.export(OverridesRounding(), (torch.ones(2),), strict=strict)
    assert value_and_slope(program.module()) == OVERRIDDEN


def test_compiled_code_refuses_the_op_inside_an_opaque_forward():
    class Hidden(Rule):
        @torchrules.opaque
        def forward(x):
            return x.round()

        def partials():
            return 5

    torch.compiler.reset()
    compiled = torch.compile(Hidden.apply, backend="aot_eager", fullgraph=True)
    assert value_and_slope(override(torch.floor, TwiceRound)(compiled)) == ([0, 2], [5, 5])
    with pytest.raises(RuleError, match=r"TwiceRound overrides `round`.*opaque Hidden.forward"):
        value_and_slope(override(torch.round, TwiceRound)(compiled))


class Reversed(torchrules.Rule):
    surrogate = True

    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def partials(x):
        return -x.cos()


@torchrules.override(torch.sin, Reversed, when=lambda x: x.requires_grad)
def sine_if_differentiated(x):
    return x.sin()


def test_when_is_told_of_every_kind_of_differentiation():
    x = torch.tensor([0.5, 1.0])
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: sine_if_differentiated(x)})()
    for f in (torch.vmap(sine_if_differentiated), torch.export.export(model, (x,)).module()):
        assert_close(torch.func.grad(lambda x, f=f: f(x).sum())(x), -x.cos())
    assert_close(torch.func.jacfwd(sine_if_differentiated)(x).diag(), -x.cos())
    with assert_fires(Reversed, mode="forward", times=0):
        torch.vmap(sine_if_differentiated)(x)


class Transpose(torchrules.Rule):
    @staticmethod
    def forward(x, *, dim0, dim1):
        return torch.transpose(x, dim0, dim1)

    @staticmethod
    def vjp(grad, dim0, dim1):
        return 2 * grad.transpose(dim0, dim1)


def test_a_write_through_an_overridden_view_is_not_lost():
    cache, x = torch.zeros(2, 2), torch.ones(2, 2, requires_grad=True)
    with torchrules.override(torch.transpose, Transpose):
        cache.transpose(0, 1)[0] = 1
        view = (x * 1).transpose(0, 1)
    assert cache.tolist() == [[1, 0], [1, 0]]
    assert_close(torch.autograd.grad(view.sum(), x)[0], torch.full((2, 2), 2.0))
    with pytest.raises(RuntimeError, match="is a view"):
        view[0].mul_(2)


class OpaqueTranspose(Transpose):
    @staticmethod
    @torchrules.opaque
    def forward(x, *, dim0, dim1):
        return torch.transpose(x, dim0, dim1)


def write_to_the_view(y):
    y.transpose(0, 1)[0].mul_(3)
    return y.sum()


def assign_in_the_view(y):
    y.transpose(0, 1)[0] = 3
    return y.sum()


def write_to_the_base(y):
    view = y.transpose(0, 1)
    y.mul_(3)
    return view.sum()


def write_after_the_last_use(y):
    view = y.transpose(0, 1)
    total = view.sum()
    y.mul_(3)
    return total + y.sum() / view.shape[0]


def overriding(rule, f):
    def run(x):
        with torchrules.override(torch.transpose, rule):
            return f(x * 1)

    return run


class Calling(torch.nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x):
        return self.f(x)


WITH_COPIES = {
    "grad": lambda f, x: torch.func.grad_and_value(f)(x)[1],
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,))[0],
    "vmap": lambda f, x: torch.vmap(f)(x[None])[0],
    "export": lambda f, x: torch.export.export(Calling(f), (x,)).module()(x),
}


@pytest.mark.parametrize("write", [write_to_the_view, assign_in_the_view, write_to_the_base])
@pytest.mark.parametrize("mode", WITH_COPIES)
def test_a_write_that_parts_a_copy_from_its_base_is_refused(mode, write):
    with pytest.raises(RuleError, match="Transpose overrides `transpose`, but gives a copy"):
        WITH_COPIES[mode](overriding(Transpose, write), torch.ones(2, 2))


@pytest.mark.parametrize("write", [write_to_the_view, assign_in_the_view, write_to_the_base])
def test_such_a_write_is_refused_for_an_opaque_rule_and_leaves_a_compiled_graph(write):
    x = torch.ones(2, 2)
    with pytest.raises(RuleError, match="gives a copy"):
        overriding(OpaqueTranspose, write)(x)
    torch.compiler.reset()
    assert torch.compile(overriding(Transpose, write), backend="aot_eager")(x) == write(x.clone())


@pytest.mark.parametrize("mode", [*WITH_COPIES, "compile"])
def test_the_base_of_a_copy_may_change_after_its_last_use(mode):
    torch.compiler.reset()
    run = WITH_COPIES.get(mode, lambda f, x: torch.compile(f, backend="aot_eager", fullgraph=True)(x))
    assert run(overriding(Transpose, write_after_the_last_use), torch.ones(2, 2)) == 10


def flipped(y):
    return y.transpose(0, 1)


def test_a_view_that_leaves_a_compiled_helper_is_still_a_view():
    def masked(x):
        mask = torch.zeros(2, 2)
        flipped(mask)[0].fill_(1)
        return x * mask

    with override(torch.transpose, Transpose):
        assert compiled(masked, fullgraph=False)(torch.ones(2, 2)).tolist() == [[1, 0], [1, 0]]


def test_an_overridden_slice_is_a_view():
    mask = torch.ones(3)
    with override(torch.Tensor.__getitem__, rule_with(lambda x, index: x[index], vjp=lambda grad: (0, 0))):
        mask[1:].zero_()
    assert mask.tolist() == [1, 0, 0]


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, f, x):
        ctx.f, ctx.x = f, x.detach().requires_grad_()
        return f(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.f(ctx.x), ctx.x, grad)


CHECKPOINTS = {
    "plain": lambda f, x: checkpoint(f, x, use_reentrant=False),
    "reentrant": lambda f, x: checkpoint(f, x, use_reentrant=True),
    "own": OwnCheckpoint.apply,
    "nested": lambda f, x: checkpoint(lambda x: checkpoint(f, x, use_reentrant=True), x, use_reentrant=True),
}


def twice_rounded(x):
    return (x * 1).sin().round() * x + (x * 2).round() * x


def slope_with(make_when, run, change=lambda: None):
    x = torch.tensor([0.7, 1.2], requires_grad=True)
    with override(torch.round, Straight, when=make_when()):
        loss = run(twice_rounded, x).sum()
    change()
    loss.backward()
    return x.grad


class Straight(Rule):
    def forward(x):
        return x.round()

    def partials():
        return 1


def every_third():
    count = itertools.count()
    return lambda x: next(count) % 3 == 0


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize(
    "make_when",
    [
        lambda: lambda x: x.requires_grad,
        lambda: lambda x: torch.is_grad_enabled(),
        every_third,
        lambda: lambda x: x.is_leaf,
    ],
    ids=["requires_grad", "grad mode", "count", "is_leaf"],
)
def test_when_chooses_the_same_calls_under_a_checkpoint(kind, make_when):
    assert_close(slope_with(make_when, CHECKPOINTS[kind]), slope_with(make_when, lambda f, x: f(x)))


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("is_on", [False, True])
def test_a_switch_that_when_reads_may_change_before_backward(kind, is_on):
    switch = [is_on]
    expected = slope_with(lambda: lambda x: is_on, lambda f, x: f(x))
    found = slope_with(lambda: lambda x: switch[0], CHECKPOINTS[kind], lambda: switch.insert(0, not is_on))
    assert_close(found, expected)


@pytest.mark.parametrize("is_weight", [lambda x: x.is_leaf, lambda x: x.grad_fn is None])
def test_when_tells_a_leaf_as_plain_autograd_does_or_refuses(is_weight):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor([0.7, 1.2]))

        @override(torch.round, TwiceRound, when=is_weight)
        def forward(self, x):
            return self.weight.round() * (x * 1).round() + self.weight.round() * x

    layer, x = Layer(), torch.tensor([0.7, 1.2])
    assert slope(layer) == [2, 2]
    assert slope(torch.vmap(layer), x[None]) == [[2, 2]]
    assert torch.func.grad(lambda x: torch.vmap(layer)(x).sum())(x[None]).tolist() == [[2, 2]]
    for run in (torch.func.jacfwd(layer), lambda x: torch.export.export(layer, (x,))):
        with pytest.raises(RuleError, match="does not tell a weight from a computed tensor"):
            run(x)


class Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(block(x), x, grad)


class WithSetupContext(torch.autograd.Function):
    forward, generate_vmap_rule = staticmethod(block), True

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return torch.func.vjp(block, *ctx.saved_tensors)[1](grad)


class WithAnotherName(Recomputing):
    forward = staticmethod(lambda *args: (args[0].save_for_backward(args[1]), block(args[1]))[1])


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
@pytest.mark.parametrize("function", [Recomputing, WithSetupContext, WithAnotherName])
def test_any_function_that_met_the_op_recomputes_under_the_override(function, backend):
    torch.compiler.reset()

    def run(x):
        return function.apply(x * 1) * 1

    run = torch.compile(run, backend=backend) if backend else run
    for _ in range(2):
        assert slope(override(torch.round, TwiceRound)(run)) == EXPECTED
        assert slope(run) == [0, 0]


def test_a_function_under_a_transform_recomputes_under_the_override():
    run = override(torch.round, TwiceRound)(WithSetupContext.apply)
    x, total = torch.tensor([0.7, 1.2]), torch.func.grad_and_value(lambda x: run(x).sum())
    assert [each.tolist() for each in total(x)] == [EXPECTED, 8]
    assert [each.tolist() for each in torch.vmap(total)(x)] == [EXPECTED, [4, 4]]
    assert slope(torch.vmap(run)) == EXPECTED


def test_a_function_that_has_ended_does_not_take_a_later_override():
    class Surrogate(Recomputing):
        forward = staticmethod(lambda ctx, x: (ctx.save_for_backward(x), x * 1)[1])

    assert slope(override(torch.round, TwiceRound)(lambda x: Surrogate.apply(x).round())) == [0, 0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_meet_the_op_only_with_a_graph(reentrant):
    def body(x):
        x = 2 * x
        return x.relu() if x.requires_grad else x.clamp_min(0)

    run = override(torch.relu, marked(5))(lambda x: checkpoint(body, x, use_reentrant=reentrant))
    x = torch.ones(2, requires_grad=True)
    run(x).sum().backward()
    assert x.grad.tolist() == [10, 10]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Its scan cannot be trained.")
def test_a_scan_runs_in_the_block_and_refuses_only_the_rule():
    from torch._higher_order_ops.scan import scan

    @override(torch.round, TwiceRound)
    def run(step, x):
        return scan(lambda carry, row: (carry + row, step(row)), torch.zeros(2), x[None])[1]

    assert slope(lambda x: run(lambda row: 3 * row, x)) == [3, 3]
    with pytest.raises(RuleError, match="TwiceRound"):
        slope(lambda x: run(block, x))


def test_symbolic_tracing_does_not_drop_a_block():
    def rounded(x):
        with override(torch.round, TwiceRound):
            return x.round()

    with pytest.raises(RuleError, match="symbolic_trace"):
        torch.fx.symbolic_trace(rounded)
    traced = torch.fx.symbolic_trace(lambda x: x.round())
    with override(torch.round, TwiceRound):
        assert slope(traced) == [3, 3]


def test_when_knows_a_weight_of_which_the_code_has_a_copy():
    class Doubled(Rule):
        surrogate = True

        def forward(x, weight):
            return F.linear(x, weight)

        def vjp(grad, x, weight):
            return grad @ weight, 2 * grad.outer(x)

    model, x = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 1, bias=False)), torch.ones(2)
    expected = torch.autograd.grad(model(x), list(model.parameters()))
    target, rule = model[0].weight, rule_with(lambda f, x: f(x), vjp=recomputed)
    with override(F.linear, Doubled, when=lambda x, weight, *rest: weight is target):
        found = torchrules.grad(lambda model: model(x).sum())(model).parameters()
        with pytest.raises(RuleError, match="holds a tensor"):
            compiled(lambda x: rule.apply(model, x))(x)
    assert_close(list(found), [2 * expected[0], expected[1]])


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "run",
    [
        lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
        lambda f, x: torch.vmap(torch.func.grad(f))(x),
        lambda f, x: torch.func.jacfwd(f)(x).diagonal(),
    ],
    ids=["grad", "vmap(grad)", "jacfwd"],
)
@pytest.mark.parametrize(
    ("make", "when"),
    [
        (lambda x: x.as_subclass(Marked), lambda x: isinstance(x, Marked)),
        (nn.Parameter, lambda x: hasattr(x, "bits")),
    ],
    ids=["class", "attribute"],
)
def test_when_sees_what_a_transform_hides(make, when, run):
    chosen = make(torch.ones(2))
    chosen.bits = 4
    with override(torch.round, marked(3), when=when):
        assert [run(torch.round, x).tolist() for x in (chosen, torch.ones(2))] == [[3, 3], [0, 0]]
