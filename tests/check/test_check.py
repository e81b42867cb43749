import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

import torchrules
from tests.check.rules import EAGER, Call, Cube, Log, NumpyExp, Relu, Sin, Solve
from torchrules import Rule
from torchrules.testing import check


def test_a_full_rule_passes_every_mode(device):
    verdict = check(Sin, torch.randn(3, device=device))
    assert not verdict.refused
    assert {"backward", "vmap", "jvp", "hessian", "jacfwd_jacfwd", "compile", "export"} <= set(verdict.passed)


def test_a_failure_is_a_short_table():
    class Wrong(Rule):
        def forward(x, scale):
            return x * scale

        def partials(x, scale):
            return scale, -x

    with pytest.raises(AssertionError) as caught:
        check(Wrong, torch.tensor([1.0, 2.0]), torch.tensor([3.0, 4.0]))
    headline, place, _, header, row, _, cause = str(caught.value).splitlines()
    assert headline == "Wrong failed its check in backward."
    assert place == f"  --> {__file__}:{Wrong.partials.__code__.co_firstlineno}, in partials"
    assert header.split()[:6] == ["mode", "input", "worst", "element", "expected", "actual"]
    mode, name, element, expected, actual = row.split()[:5]
    assert (mode, name, float(actual)) == ("backward", "scale", -float(expected))
    assert element in ("[0]", "[1]")
    assert cause == "  likely cause (backward, scale): the sign is wrong."


def test_a_kink_at_the_point_is_named_and_one_nearby_is_no_failure():
    with pytest.raises(AssertionError, match=r"(?s)\[1\].*kink at the test point"):
        check(Relu, torch.tensor([1.0, 0.0, -1.0]))
    check(Relu, torch.tensor([1.0, 3e-8, -1e-7, 2e-6, -1e-4, -1.0]), modes=EAGER)


class Clip(Rule):
    surrogate = True

    def forward(x):
        return x

    def vjp(grad):
        return grad.clamp(-0.1, 0.1)


class Once(Cube):
    backward = staticmethod(once_differentiable(Cube.backward))


class OpaqueDerivative(NumpyExp):
    @torchrules.opaque
    def partials(x):
        return torch.from_numpy(np.exp(x.numpy()))


@pytest.mark.parametrize(
    ("rule", "inputs", "refused", "reason"),
    [
        (Clip, [torch.randn(3)], "jvp", "linear"),
        (Solve, [torch.randn(2, 2) + 3 * torch.eye(2), torch.randn(2, 1)], "hessian", "residual"),
        (OpaqueDerivative, [torch.randn(3)], "double_backward", "opaque"),
        (Cube, [torch.randn(3)], "vmap", "setup_context"),
        (Once, [torch.randn(3)], "double_backward", "once_differentiable"),
        (torchrules.from_function(Cube), [torch.randn(3)], "hessian", "higher derivative"),
    ],
)
def test_a_fair_refusal_is_listed(rule, inputs, refused, reason):
    verdict = check(rule, *inputs)
    assert reason in verdict.refused[refused]
    assert f"refused in {refused}" in str(verdict)


class Through(Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


def test_a_plain_straight_through_function():
    x = torch.randn(4)
    assert "surrogate" in check(Through, x).notes[0]
    check(Through, x, reference=lambda x: x)
    with pytest.raises(AssertionError, match=r"0\.5 times"):
        check(Through, x, reference=lambda x: 2 * x)
    with pytest.raises(AssertionError, match="export"):
        check(Through, x, modes=["export"])


def test_a_spiking_function_with_a_single_precision_output():
    class Spike(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x > 0).float()

        @staticmethod
        def backward(ctx, grad):
            return grad / (25 * ctx.saved_tensors[0].abs() + 1) ** 2

    verdict = check(torchrules.from_function(Spike), torch.randn(5), modes=EAGER)
    assert "surrogate" in verdict.notes[0]
    assert "jvp" in verdict.passed


def test_a_rules_function_stands_for_the_rule():
    assert "hessian" in check(Sin.function, torch.randn(2), modes=EAGER).passed
    assert torchrules.from_function(Sin.function) is Sin


def test_a_reference_also_checks_the_value_of_a_true_rule():
    check(Sin, torch.randn(3), reference=torch.sin, modes=EAGER)
    with pytest.raises(AssertionError, match=r"forward +output"):
        check(Sin, torch.randn(3), reference=lambda x: x.sin() + 1)


def test_a_reference_that_autograd_cannot_follow_is_differenced():
    check(Through, torch.randn(3), reference=lambda x: x.numpy(), modes=EAGER)
    with pytest.raises(AssertionError, match="sign"):
        check(Sin, torch.randn(3), reference=lambda x: -np.sin(x.numpy()))


def test_the_rule_must_really_run():
    class Bypassed(Sin):
        pass

    apply = Bypassed.apply
    Bypassed.apply = lambda x: x.sin() if torch.compiler.is_compiling() else apply(x)
    with pytest.raises(AssertionError, match=r"(?s)in compile.*did not run"):
        check(Bypassed, torch.randn(3), modes=["backward", "compile"])


class StochasticRound(Rule):
    surrogate = random = True

    def forward(x):
        return (x + torch.rand_like(x)).floor()

    def partials():
        return 1


def test_a_random_rule_passes_and_no_random_state_is_disturbed():
    x = torch.randn(6)
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    check(StochasticRound, x)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
    assert (np.random.get_state()[1] == before[2]).all()


def test_inputs_are_left_alone():
    layer, x = nn.Linear(2, 2), torch.randn(2, requires_grad=True)
    with torch.no_grad():
        check(Call, layer, x, modes=EAGER)
    assert (layer.weight.dtype, layer.weight.grad, x.grad) == (torch.float32, None, None)


def test_the_work_does_not_grow_with_the_input():
    calls = []

    class Counted(Relu):
        def forward(x):
            calls.append(1)
            return x.relu()

    counts = []
    for size in (10, 300_000):
        calls.clear()
        check(Counted, torch.randn(size), modes=EAGER)
        counts.append(len(calls))
    assert counts[0] == counts[1]


def test_tolerances():
    class Close(Sin):
        def partials(x):
            return 1.01 * x.cos()

    with pytest.raises(AssertionError, match=r"1\.01 times"):
        check(Close, torch.randn(3), modes=EAGER)
    check(Close, torch.randn(3), rtol=0.05, modes=EAGER)
    check(Close, torch.randn(3), atol=0.5, modes=EAGER)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: check(Sin.apply, torch.ones(1)), TypeError, "the class itself"),
        (lambda: check(Sin, torch.ones(1).long()), ValueError, "floating-point"),
        (lambda: check(Sin, torch.ones(1), modes=["sideways"]), ValueError, "sideways.*Choose from backward"),
        (lambda: check(Sin, torch.ones(1), options={"size": 1}), AssertionError, "size"),
        (lambda: check(Log, -torch.ones(3)), AssertionError, "not finite"),
    ],
)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_rule_may_have_a_member_called_original():
    class Named(Sin):
        original = torch.sin

    assert check(Named, torch.randn(3), modes=["backward"]).passed == ["backward"]
