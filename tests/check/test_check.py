import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

import torchrules
from tests.check.rules import EAGER, Call, Cube, Log, NumpyExp, Relu, Sin, Solve
from tests.rule.helpers import UNPROVABLE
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


def rule_of(forward, **members):
    return type("Mine", (Rule,), {"forward": forward, **members})


def test_a_declared_surrogate_may_ignore_its_cotangent():
    verdict = check(rule_of(lambda x: x.clone(), vjp=lambda grad, x: x.sin(), surrogate=True), torch.randn(3))
    assert {"backward", "vmap", "compile"} <= set(verdict.passed)
    assert "ignores `grad`" in verdict.notes[0]
    assert "linear" in verdict.refused["jvp"]


@pytest.mark.parametrize(
    "positives",
    [lambda x: x[(x > 0).nonzero()[:, 0]], lambda x: x[x > 0], lambda x: x.masked_select(x > 0)],
    ids=["nonzero", "mask", "masked_select"],
)
def test_a_shape_that_depends_on_values_is_refused_and_not_wrong(positives):
    def rule(factor):  # A closed one would be looped.
        return rule_of(lambda x: UNPROVABLE(positives(x)).sum(), vjp=lambda grad, x: factor * grad * (x > 0))

    x = torch.tensor([1.0, -2.0, 3.0])
    verdict = check(rule(1), x, modes=["backward", "vmap", "jvp", "export"])
    assert verdict.passed[:2] == ["backward", "jvp"]
    assert "shape depends on a tensor's values" in verdict.refused["vmap"]
    with pytest.raises(AssertionError, match="2 times"):
        check(rule(2), x, modes=["vmap"])


@pytest.mark.parametrize("factor", [1, 1.02])
def test_a_rule_that_computes_in_float32_is_held_to_that(factor):
    rule = rule_of(
        lambda x, w: x.float().sin().to(x.dtype) * w,
        partials=lambda x, w: (factor * x.float().cos() * w, x.float().sin()),
    )
    inputs = torch.randn(4, 16), torch.randn(16)
    if factor == 1:
        assert "single precision" in str(check(rule, *inputs, modes=EAGER))
    else:
        with pytest.raises(AssertionError, match=r"1\.0[12]\d* times"):
            check(rule, *inputs, modes=EAGER)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_input_varies_where_it_has_entries(layout):
    def rule(factor):
        return rule_of(
            lambda a, x: a.to_dense() @ x,
            vjp=lambda grad, a, x: (factor * grad @ x.T, a.to_dense().T @ grad),
        )

    a, x = torch.randn(4, 4).relu().to_sparse(layout=layout), torch.randn(4, 2)
    assert {"backward", "checkpoint"} <= set(check(rule(1), a, x).passed)
    with pytest.raises(AssertionError, match=r"backward, a\): the sign"):
        check(rule(-1), a, x, modes=["backward"])


def test_float8_inputs_and_outputs():
    eight, modes = torch.float8_e4m3fn, ["backward", "vjp", "checkpoint", "compile"]
    down = rule_of(lambda x: (2 * x).to(eight), vjp=lambda grad: 2 * grad.float(), surrogate=True)
    assert check(down, torch.randn(8), modes=modes).passed == modes
    up = rule_of(lambda q, s: q.to(s.dtype) * s, vjp=lambda grad, q: (None, grad * q.to(grad.dtype)))
    verdict = check(up, torch.randn(8).to(eight), torch.randn(()), modes=modes)
    assert verdict.passed == modes and "`q` is taken as a constant" in str(verdict)


@pytest.mark.parametrize("factor", [1, -1])
def test_every_declaration_at_once(factor):
    class Everything(Rule):
        mutates = ("x", "seen")
        consumes = ("slope",)
        nondifferentiable = ("out[1]",)

        def forward(x, *, seen, needs):
            slope = x.cos() * seen.add_(x.abs().amax() > 0) if needs.x else seen.add_(x.abs().amax() > 0)
            return torchrules.keep((x.sin_().mul_(seen), x.sum()), slope=slope)

        def vjp(grad, slope):
            return slope.mul_(factor * grad[0])

    x, seen = torch.randn(3), torch.ones(())
    if factor == 1:
        verdict = check(Everything, x, options={"seen": seen})
        assert {"backward", "jacrev", "jvp", "compile", "export"} <= set(verdict.passed)
        assert "the same for the whole batch" in verdict.refused["vmap"]
    else:
        with pytest.raises(AssertionError, match="the sign"):
            check(Everything, x, options={"seen": seen})
    assert seen == 1


def test_a_jvp_that_returns_the_wrong_shape_is_no_refusal():
    rule = rule_of(lambda x: x.sin(), vjp=lambda grad, x: grad * x.cos(), jvp=lambda tangent: tangent[:1])
    with pytest.raises(AssertionError, match="returned shape"):
        check(rule, torch.randn(3), modes=["jvp"])
