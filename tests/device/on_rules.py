"""Rules on a device: they give the CPU's results in every mode, and in steady state wait for nothing."""

import pytest
import torch
from torch import func
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchrules
from tests.device.accelerator import DEVICE, ONLY_STAND_IN, standin, waits
from tests.rule.zoo import Exp, Sin
from torchrules import Rule, RuleError, keep, opaque
from torchrules.testing import check


class Kept(Rule):
    def forward(x):
        return keep(x.tanh(), slope=1 - x.tanh() ** 2)

    def vjp(grad, slope):
        return 2 * grad * slope


class Masked(Rule):
    def forward(x):
        return x.relu()

    def jvp(tangent, x):
        return torch.where(x > 0, 2 * tangent, 0.0)


class Nested(Rule):
    def forward(x):
        return x.relu()

    def jvp(tangent, x):
        return Double.apply(tangent * (x > 0))


class Double(Rule):
    def forward(x):
        return 2 * x

    def vjp(grad):
        return 2 * grad


class Opaque(Rule):
    def forward(x):
        return x**3

    @opaque
    def vjp(grad, x):
        return 6 * x**2 * grad


class Classic(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 6 * ctx.saved_tensors[0] ** 2 * grad


def foreign(tensor):
    """The tensor's memory as a raw kernel has it: torch counts no write to it."""
    blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return blank.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


class Raw(Rule):
    @opaque
    def forward(x):
        return foreign(x) ** 3

    def output_like(x):
        return torch.empty_like(x)

    @opaque
    def vjp(grad, x):
        return 6 * foreign(x.data) ** 2 * foreign(grad)


RULES = [Sin, Exp, Kept, Masked, Nested, Opaque, Raw, torchrules.from_function(Classic)]


def backward(f, x, create_graph=False):
    return torch.autograd.grad(f(x.requires_grad_()).square().sum(), x, create_graph=create_graph)[0]


MODES = {
    "backward": backward,
    "double backward": lambda f, x: torch.autograd.grad(backward(f, x, True).sum(), x)[0],
    "checkpoint": lambda f, x: backward(lambda x: checkpoint(f, x, use_reentrant=False), x),
    "batched cotangents": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),)),
    "vmap(grad)": lambda f, x: func.vmap(func.grad(f))(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "hessian": lambda f, x: func.hessian(lambda x: f(x).square().sum())(x),
    "compile": lambda f, x: backward(torch.compile(lambda x: f(x), backend="aot_eager", fullgraph=True), x),
}


def outcome(mode, rule, device):
    torch.compiler.reset()
    try:
        return MODES[mode](rule.apply, torch.tensor([-1.0, 0.5, 2.0], device=device))
    except RuleError as error:
        return str(error)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
@pytest.mark.parametrize("mode", MODES)
def test_the_result_or_the_refusal_is_the_cpus(mode, rule):
    expected, actual = outcome(mode, rule, "cpu"), outcome(mode, rule, DEVICE)
    if isinstance(expected, str):
        assert mode in ("double backward", "hessian")
        assert actual == expected
    else:
        assert_close(actual, expected, check_device=False)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_a_steady_backward_reads_nothing(rule):
    x = torch.randn(8, device=DEVICE)
    backward(rule.apply, x)
    with waits() as seen:
        backward(rule.apply, x)
    assert seen == []


@ONLY_STAND_IN
def test_a_derivative_that_stops_being_linear_is_still_refused():
    class Shifted(Rule):
        def forward(x):
            return x.relu()

        def jvp(tangent, x):
            return tangent + (x > 5)

    with pytest.raises(RuleError, match="linear"):
        backward(Shifted.apply, torch.full((2,), 6.0, device=DEVICE))
    backward(Shifted.apply, torch.ones(2, device=DEVICE))
    with pytest.raises(RuntimeError, match="linear"):
        backward(Shifted.apply, torch.full((2,), 6.0, device=DEVICE))


@pytest.mark.parametrize("has_float64", [True, pytest.param(False, marks=ONLY_STAND_IN)])
def test_check(has_float64, monkeypatch):
    class Scale(Rule):
        def forward(x, scale, *, slip=1):
            return x * scale

        def partials(x, scale, slip):
            return slip * scale, x

    if not has_float64:
        monkeypatch.setattr(standin, "no_float64", True)
    inputs, modes = (
        (torch.randn(3, 4, device=DEVICE), torch.randn(4, device=DEVICE)),
        ["backward", "vmap", "jvp"],
    )
    verdict = check(Scale, *inputs, modes=modes)
    assert verdict.passed == modes
    assert any("checked loosely" in note for note in verdict.notes) != has_float64
    with pytest.raises(AssertionError, match="2 times"):
        check(Scale, *inputs, modes=modes, options={"slip": 2})


WRITES = {
    "scaled": lambda t: t.mul_(2),
    "negated": lambda t: t.neg_(),
    "reordered": lambda t: t.copy_(t.flip(0)),
    "one element": lambda t: t[-1, -1].add_(1),
}


@pytest.mark.parametrize("mark", [opaque, lambda method: method], ids=["opaque", "watched"])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("target", ["forward x", "forward x.data", "vjp grad", "vjp x", "vjp out"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_raw_write_to_an_argument_is_refused(target, write, mark, dtype):
    def forward(x):
        if target.startswith("forward"):
            WRITES[write](foreign(x.data if target.endswith("data") else x))
        return x.sin()

    def vjp(grad, x, out):
        WRITES[write](foreign({"grad": grad, "x": x, "out": out}[target.split()[1]]))
        return grad * x.cos()

    # A check of its own, since one that has passed is left to the device.
    name = f"Writes {target} {write} {mark.__name__} {dtype}"
    rule = type(name, (Rule,), {"forward": mark(forward), "vjp": mark(vjp)})
    # Large enough that the checksum adds rows up.
    x = torch.randn(140, 130).to(DEVICE, dtype).T.requires_grad_()
    with pytest.raises(RuleError, match=f"changed `{target.split()[1].removesuffix('.data')}` in place"):
        rule.apply(x).backward(torch.randn(130, 140).to(DEVICE, dtype))


@pytest.mark.parametrize("after", [lambda y: y.T * y.detach().cos(), lambda y: y.sum(0) * y.detach()[0]])
@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_an_opaque_derivative_gets_its_cotangent_packed(after, device):
    class Flat(Rule):
        def forward(x):
            return x.sin()

        @opaque
        def vjp(grad, x):
            return grad.view(-1).view_as(x) * x.cos()

    x = torch.rand(3, 3, device=device)
    assert_close(backward(lambda x: after(Flat.apply(x)), x), backward(lambda x: after(x.sin()), x))


def test_a_raw_write_that_is_declared_is_right():
    class Twice(Rule):
        mutates, consumes = ("x",), ("slope",)

        @opaque
        def forward(x):
            foreign(x).mul_(2)
            return keep(x, slope=torch.full_like(x, 3))

        @opaque
        def vjp(grad, slope):
            foreign(slope).mul_(grad)
            return slope

    class Unreturned(Rule):
        mutates = ("x",)

        @opaque
        def forward(x):
            return foreign(x).mul_(2).clone()

        def vjp(grad):
            return 2 * grad

    x = torch.ones(5, device=DEVICE, requires_grad=True)
    y = Twice.apply(x * 1)
    assert (y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()) == ([2] * 5, [3] * 5)
    with pytest.raises(RuleError, match="did not return it"):
        Unreturned.apply(x * 1)


@pytest.mark.parametrize("opened", [foreign, lambda tensor: tensor], ids=["raw", "op"])
def test_a_workspace_that_the_next_call_has_filled(opened):
    work, x = torch.zeros(5, device=DEVICE), torch.rand(5, device=DEVICE)

    def forward(x):
        opened(work).copy_(x.cos())
        return x.sin()

    members = {"forward": opaque(forward), "vjp": opaque(lambda grad: grad * opened(work))}
    f = type(f"Workspace {opened.__name__}", (Rule,), members).apply
    with pytest.raises(RuleError, match="reads a buffer from outside"):
        backward(lambda x: f(f(x)), x)
    with waits() as seen:
        found = backward(f, x)
    assert seen == []
    assert_close(found, backward(torch.sin, x))


@ONLY_STAND_IN
def test_a_raw_write_that_begins_later_is_asserted_by_the_device():
    class Scale(Rule):
        def forward(x, *, by):
            return x * by

        @opaque
        def vjp(grad, by):
            return foreign(grad).mul_(by).clone()

    x = torch.ones(5, device=DEVICE)
    backward(lambda x: Scale.apply(x, by=1.0), x)
    with pytest.raises(RuntimeError, match="changed `grad` in place"):
        backward(lambda x: Scale.apply(x, by=2.0), x)


def test_a_raw_write_by_a_converted_function_is_refused_in_a_graph():
    class Halve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x / 2

        @staticmethod
        def backward(ctx, grad):
            return foreign(ctx.saved_tensors[0]).mul_(grad).clone()

    with pytest.raises(RuleError, match="works in place"):
        MODES["compile"](torchrules.from_function(Halve).apply, torch.rand(5, device=DEVICE))
