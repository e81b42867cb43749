"""Whatever would give a wrong number gives a RuleError that names the rule and the fix."""

import math
import traceback

import numpy as np
import pytest
import torch
from torch import func
from torch.testing import assert_close

import torchrules
from tests.rule import helpers
from tests.rule.helpers import (
    FIRST_ORDER,
    SECOND_ORDER,
    X,
    backward,
    double_backward,
    forward_mode,
    rule_with,
)
from tests.rule.zoo import gradients
from torchrules import Rule, RuleError, keep, opaque


def in_place_on_a_slice(grad):
    copy = grad.clone()
    copy[:2].clamp_(-1, 1)
    return copy


@pytest.mark.parametrize(
    "vjp",
    [
        lambda grad: grad.clamp(-1e9, 1e9),
        lambda grad: grad.sign(),
        lambda grad: grad * grad,
        lambda grad: grad * (grad > 0),
        lambda grad: grad / grad.norm(),
        lambda grad: grad + grad.detach(),
        lambda grad: grad.data * 2,
        lambda grad: grad + 1,
        lambda grad, x: grad + 1e-9 * x,
        lambda grad, x: x.cos(),
        lambda grad, x: torch.where(x > 0, grad, x),
        lambda grad, x: grad.masked_fill(x > 0, 1.0),
        lambda grad: grad if grad.sum() > 0 else -grad,
        torch.no_grad()(lambda grad: grad * 2),
        lambda grad: rule_with(partials=lambda: 1).apply(grad),
        in_place_on_a_slice,
        opaque(lambda grad: torch.as_tensor(np.clip(grad.numpy(), -1, 1))),
    ],
)
def test_forward_mode_of_a_vjp_that_is_not_linear(vjp):
    rule = rule_with(vjp=vjp)
    assert backward(rule.apply).shape == X.shape
    for mode in ("forward_ad", "jacfwd"):
        with pytest.raises(RuleError, match=r"Mine.vjp must be linear in `grad`(.|\n)*Write `jvp`"):
            FIRST_ORDER[mode](rule.apply)


def test_reverse_mode_of_a_jvp_that_is_not_linear():
    with pytest.raises(RuleError, match=r"Mine.jvp must be linear in `t`.*`tanh`"):
        backward(rule_with(jvp=lambda t: t.tanh()).apply)


def without_grad(x):
    with torch.no_grad():
        return x.cos()


def through_a_buffer(x):
    buffer = torch.zeros_like(x)
    buffer.view(-1)[:] = x.detach().cos().view(-1)
    return buffer


CUT = {
    "residual": rule_with(lambda x: keep(x.sin(), slope=x.cos()), partials=lambda slope: slope),
    "residual in a vjp": rule_with(lambda x: keep(x.sin(), c=x.cos()), vjp=lambda grad, c: grad * c),
    "residual in a jvp": rule_with(lambda x: keep(x.sin(), c=x.cos()), jvp=lambda tangent, c: tangent * c),
    "detach": rule_with(partials=lambda x: x.detach().cos()),
    "detach in a vjp": rule_with(vjp=lambda grad, x: grad * (x.cos().detach() + x.cos()) / 2),
    "detach_": rule_with(partials=lambda x: x.cos().detach_()),
    "no_grad": rule_with(partials=without_grad),
    "buffer": rule_with(partials=through_a_buffer),
    "opaque partials": rule_with(partials=opaque(lambda x: torch.as_tensor(np.cos(x.numpy())))),
    "opaque vjp": rule_with(vjp=opaque(lambda grad, x: torch.as_tensor(grad.numpy() * np.cos(x.numpy())))),
    "opaque jvp": rule_with(jvp=opaque(lambda t, x: torch.as_tensor(t.numpy() * np.cos(x.numpy())))),
}


@pytest.mark.parametrize("name", CUT)
def test_a_cut_allows_first_order_and_refuses_second(name):
    rule = CUT[name]
    for run in FIRST_ORDER.values():
        assert_close(run(rule.apply), X.cos())
    for mode, run in SECOND_ORDER.items():
        if (name, mode) == ("no_grad", "dual backward"):  # Tangents pass through no_grad.
            assert_close(run(rule.apply), -X.sin())
            continue
        with pytest.raises(RuleError, match=r"Mine.\w+ cannot be differentiated"):
            run(rule.apply)


@pytest.mark.parametrize(
    "partials",
    [
        lambda x: torch.as_tensor(np.cos(x.detach().numpy())),
        lambda x: x.new_tensor([math.cos(value) for value in x.flatten().tolist()]).view_as(x),
        lambda x: x.data.cos(),
        lambda x: torch.nn.Parameter(x).cos(),
        lambda x: torch.autograd.Variable(x).cos(),
        lambda x: x.new_tensor([value.item() for value in x.flatten()]).view_as(x).cos(),
    ],
)
def test_a_value_that_left_torch_undeclared(partials):
    rule = rule_with(partials=partials)
    assert_close(backward(rule.apply), X.cos())
    for run in SECOND_ORDER.values():
        with pytest.raises(RuleError, match=r"Mine\.partials"):
            run(rule.apply)


@pytest.mark.parametrize(
    "rule",
    [
        rule_with(partials=lambda x: x.cos() * (x.detach().abs() < 9)),
        rule_with(partials=lambda x: x.cos() * x.detach().sign().abs()),
        rule_with(lambda x: keep(x.sin(), mask=x.abs() < 9), partials=lambda x, mask: x.cos() * mask),
        rule_with(lambda x: keep(x.sin(), top=x + 1), partials=lambda x, top: x.cos() * (x < top)),
    ],
)
def test_masks_do_not_stop_second_order(rule):
    for run in SECOND_ORDER.values():
        assert_close(run(rule.apply), -X.sin())


def test_undeclared_numpy_in_forward_is_refused_under_vmap():
    rule = rule_with(lambda x: torch.as_tensor(np.sin(x.numpy())), partials=lambda x: x.cos())
    assert_close(backward(rule.apply), X.cos())
    with pytest.raises(RuleError, match=r"Mine.forward(.|\n)*@torchrules.opaque"):
        func.vmap(rule.apply)(X)


@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["traceable", "opaque"])
def test_a_captured_tensor_that_comes_to_need_a_gradient(mark):
    weight = torch.tensor(2.0)
    rule = rule_with(mark(lambda x: x * weight), partials=lambda: weight)
    for run in (*FIRST_ORDER.values(), backward):
        assert_close(run(rule.apply), torch.full_like(X, 2))
    weight.requires_grad_()
    for run in (*FIRST_ORDER.values(), lambda f: f(X)):
        with pytest.raises(RuleError, match=r"Mine.forward uses the captured tensor `weight`"):
            run(rule.apply)
    with torch.no_grad():
        assert_close(rule.apply(X), 2 * X)


@pytest.mark.parametrize("mode", FIRST_ORDER)
def test_a_captured_tensor_that_a_transform_tracks(mode):
    def f(weight):
        return rule_with(lambda x: x * weight, partials=lambda: 1).apply(torch.ones_like(weight))

    with pytest.raises(RuleError, match="captured tensor"):
        FIRST_ORDER[mode](f)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, weight: x * (x > weight.exp()),
        lambda x, weight: x * weight.item(),
        lambda x, weight: torch.no_grad()(torch.mul)(x, weight),
    ],
)
def test_a_captured_tensor_that_leaves_no_trace_in_the_output_and_is_unfrozen_later(use):
    weight = torch.tensor(2.0)
    rule = rule_with(lambda x: use(x, weight), partials=lambda: 1)
    for _ in range(3):
        backward(rule.apply)
    weight.requires_grad_()
    with pytest.raises(RuleError, match="captured tensor `weight`"):
        backward(rule.apply)


def test_a_captured_constant_that_was_made_inside_a_transform():
    def f(x):
        three = torch.ones(()) * 3
        return rule_with(lambda x: x * three, partials=lambda: 3).apply(x)

    for run in FIRST_ORDER.values():
        assert_close(run(f), torch.full_like(X, 3))


def test_a_parameter_that_an_opaque_forward_sends_to_numpy():
    weight = torch.ones(3, requires_grad=True)
    rule = rule_with(
        opaque(lambda x: torch.as_tensor(x.numpy() * weight.detach().numpy())), partials=lambda: 1
    )
    with pytest.raises(RuleError, match="`weight`"):
        backward(rule.apply)


def test_options_that_need_a_gradient():
    layer = torch.nn.Linear(3, 3, dtype=X.dtype)
    with pytest.raises(RuleError, match="option `k`"):
        rule_with(lambda x, *, k: x * k, partials=lambda k: k).apply(X, k=layer.bias)
    with pytest.raises(RuleError, match=r"`f\.weight`, which is part of an option"):
        rule_with(lambda x, *, f: f(x), vjp=lambda grad: grad).apply(X, f=layer)


def test_forward_may_use_autograd_for_its_own_ends():
    def forward(x):
        with torch.enable_grad():
            z = x.detach().requires_grad_()
            return torch.autograd.grad(-z.cos().sum(), z, create_graph=True)[0]

    rule = rule_with(forward, partials=lambda x: 2 * x.cos())
    for _ in range(3):
        assert_close(backward(rule.apply), 2 * X.cos())


@pytest.mark.parametrize("mode", FIRST_ORDER)
def test_changes_in_place(mode):
    broken = False
    in_forward = rule_with(lambda x: (x.mul_(1) if broken else x).sin(), partials=lambda: 1)
    in_vjp = rule_with(vjp=lambda grad: grad.mul_(2) if broken else grad)
    in_partials = rule_with(partials=lambda x: x.cos_() if broken else 1)
    for rule in (in_forward, in_vjp, in_partials):
        broken = False
        backward(rule.apply)
        broken = True
        with pytest.raises(RuleError, match=r"Mine.\w+ change.* in place"):
            FIRST_ORDER[mode](lambda x, rule=rule: rule.apply(x * 1))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"forward": lambda x: x.sum(), "partials": lambda: 1}, "not the inputs' broadcast shape"),
        ({"forward": lambda x: (x, x), "partials": lambda: 1}, "serves one output"),
        ({"forward": lambda x: 1.5, "partials": lambda: 1}, "returned no tensor"),
        ({"partials": lambda x: x[:, None]}, "does not broadcast"),
        ({"partials": lambda: None}, "returned None for `x`"),
        ({"vjp": lambda grad: None}, "returned None for `x`, which needs a gradient"),
        ({"vjp": lambda grad: (grad, None)}, "a tuple of 2, but forward has 1 input"),
        ({"vjp": lambda grad: {"y": grad}}, "key 'y', which is no input"),
        ({"vjp": lambda grad: grad.sum()}, r"shape \(\) for `x`"),
        ({"vjp": lambda grad: grad[:, None] * grad}, r"shape \(3, 3\) for `x`"),
        ({"vjp": lambda grad: 1}, r"that is 1.\nReturn a tensor, or 0"),
        ({"vjp": lambda grad, needs: grad * needs.y}, "needs.y"),
        ({"jvp": lambda tangent: tangent.sum()}, r"shape \(\) for `out`"),
        ({"jvp": lambda tangent: None}, "returned None for `out`"),
    ],
)
def test_wrong_results(members, message):
    rule = rule_with(**members)
    for run in (backward, *FIRST_ORDER.values()):
        if run is FIRST_ORDER["vmap(grad)"]:  # Its examples have no dimensions to get wrong.
            continue
        with pytest.raises(RuleError, match=f"Mine.*{message}"):
            run(rule.apply)


def doubling(tensor):
    array = tensor.numpy()
    array *= 2
    return torch.as_tensor(array)


@pytest.mark.parametrize(
    "rule",
    [
        rule_with(opaque(lambda x: doubling(x)), vjp=opaque(lambda grad: doubling(grad))),
        rule_with(lambda x: x.data.mul_(2), vjp=lambda grad: grad.data.mul_(2)),
    ],
)
def test_changes_that_torch_cannot_count_reach_only_copies(rule):
    def f(x):
        y = x * 1
        return ((rule.apply(y) + y) * X).sum()

    for _ in range(3):
        assert_close(gradients(f, [X]), (3 * (X * X).sum(), (3 * X,)))


def test_partials_of_a_complex_to_real_function():
    with pytest.raises(RuleError, match="holomorphic"):
        rule_with(lambda x: x.abs(), partials=lambda x: x.sgn()).apply(X * 1j)


def test_functionalize_is_refused():
    with pytest.raises(RuleError, match="functionalize"):
        func.functionalize(rule_with(partials=lambda: 1).apply)(X)


class ReturnsNone(Rule):
    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def vjp(grad):
        return None


@pytest.mark.parametrize("mode", FIRST_ORDER)
def test_tracebacks_end_at_the_method_to_blame(mode):
    with pytest.raises(RuleError) as caught:
        FIRST_ORDER[mode](ReturnsNone.apply)
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert (frames[-1].filename, frames[-1].line) == (__file__, "def vjp(grad):")
    assert len(traceback.format_exception(caught.value)) < 30


def test_a_value_that_went_through_its_bits():
    rule = rule_with(partials=lambda x: (x.view(torch.int64) | 0).view(torch.float64).cos())
    assert_close(backward(rule.apply), X.cos())
    with pytest.raises(RuleError, match="viewed as a dtype"):
        double_backward(rule.apply)


def test_a_mask_made_from_bits_cuts_nothing():
    rule = rule_with(partials=lambda x: x.cos() * (x.view(torch.int64) != 0))
    assert_close(double_backward(rule.apply), -X.sin())


def test_a_jvp_may_be_written_with_torchs_own():
    rule = rule_with(jvp=lambda tangent, x: 2 * func.jvp(torch.sin, (x,), (tangent,))[1])
    for run in FIRST_ORDER.values():
        assert_close(run(rule.apply), 2 * X.cos())
    for run in SECOND_ORDER.values():
        assert_close(run(rule.apply), -2 * X.sin())


def test_a_jvp_that_takes_its_tangent_for_the_point_is_not_transposed():
    with pytest.raises(RuleError, match="must be linear"):
        backward(rule_with(jvp=lambda tangent, x: func.jvp(torch.sin, (tangent * x,), (x,))[1]).apply)


def by_the_engine(grad, a, b):
    with torch.enable_grad():
        return torch.autograd.grad(a * b.sin(), [a, b], 2 * grad, create_graph=True)


@torch.enable_grad()
def decorated(grad, a, b):
    return torch.autograd.grad(a * b.sin(), [a, b], 2 * grad, create_graph=True)


@pytest.mark.parametrize("vjp", [by_the_engine, decorated, lambda grad, a, b: by_the_engine(grad, a, b)])
@pytest.mark.parametrize("second", [lambda x: x, lambda x: 2 * x], ids=["the same", "computed from it"])
def test_autograd_inside_a_derivative_sees_independent_inputs(vjp, second):
    rule = rule_with(lambda a, b: a * b.sin(), vjp=vjp)
    for run in (backward, backward, double_backward, lambda f: func.grad(lambda x: f(x).sum())(X)):
        assert_close(run(lambda x: rule.apply(x, second(x))), run(lambda x: 2 * x * second(x).sin()))


def test_backward_inside_a_derivative_leaves_the_callers_gradients_alone():
    def vjp(grad, x):
        with torch.enable_grad():
            x.sin().backward(2 * grad)
        return x.grad

    x = X.clone().requires_grad_()
    rule_with(vjp=vjp).apply(x).sum().backward()
    assert_close(x.grad, 2 * X.cos())


def test_autograd_inside_a_derivative_of_a_tied_structure():
    rule = rule_with(lambda pair: pair[0] * pair[1].sin(), vjp=lambda grad, pair: by_the_engine(grad, *pair))
    assert_close(backward(lambda x: rule.apply((x, x + 0))), backward(lambda x: 2 * x * x.sin()))
    with pytest.raises(RuleError, match=r"belong to one tensor(.|\n)*torchrules.vjp"):
        backward(lambda x: rule.apply((x, x)))


@pytest.mark.parametrize("derivative", [{"partials": lambda x: x}, {"vjp": lambda grad, x: grad * x}])
def test_forward_mode_of_inference_tensors(derivative):
    with torch.inference_mode():
        x = X.clone()
        _, expected = func.jvp(lambda x: x * x / 2, (x,), (x,))  # Zeros in torch 2.10, for any function.
        assert_close(func.jvp(rule_with(**derivative).apply, (x,), (x,))[1], expected)


def keeps_numbers(x):
    return keep(x.sin(), c=x.cos().tolist())


def from_c(grad, c):
    return grad * grad.new_tensor(c)


@pytest.mark.parametrize(
    "rule",
    [
        rule_with(keeps_numbers, vjp=from_c),
        rule_with(keeps_numbers, vjp=from_c, recompute=True),
        rule_with(opaque(lambda x: keep(x.sin(), c=np.cos(x.numpy()))), vjp=from_c),
        rule_with(lambda x: (x.sin(), x.cos().tolist()), vjp=lambda grad, out: from_c(grad[0], out[1])),
    ],
    ids=["numbers", "recomputed", "array", "output"],
)
def test_values_that_left_torch_in_forward(rule):
    def f(x):
        out = rule.apply(x)
        return out[0] if isinstance(out, tuple) else out

    for _ in range(2):
        assert_close(backward(f), X.cos())
        assert_close(forward_mode(f), X.cos())
        for mode in ("double backward", "hessian", "jacfwd(jacfwd)"):
            with pytest.raises(RuleError, match=r"Mine.vjp cannot be differentiated.*Python or NumPy value"):
                SECOND_ORDER[mode](f)


def test_a_kept_number_that_no_tensor_gave_is_a_constant():
    rule = rule_with(lambda x: keep(x.sin(), k=len(x) / 2), vjp=lambda grad, x, k: grad * k * x.cos())
    for _ in range(3):
        assert_close(double_backward(rule.apply), -1.5 * X.sin())


def test_a_kept_pullback():
    def forward(x):
        out, pullback = func.vjp(torch.sin, x)
        return keep(out, pullback=pullback)

    with pytest.raises(RuleError, match=r"Mine.forward keeps `pullback`(.|\n)*Call vjp in the derivative"):
        backward(rule_with(forward, vjp=lambda grad, pullback: pullback(grad)[0]).apply)


def test_a_jvp_that_multiplies_the_tangent_of_a_number():
    rule = rule_with(lambda x, y: x * y, jvp=lambda tangent, x, y: tangent[0] * y + x * tangent[1])
    with pytest.raises(RuleError, match="the tangent that it gets for `y`"):
        backward(lambda x: rule.apply(x, 2.0))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_compressed_sparse_matrix_in_a_transposed_derivative():
    rule = rule_with(lambda x, *, a: a @ x, jvp=lambda tangent, a: a @ tangent)
    with pytest.raises(RuleError, match=r"(?s)CSR.*write both"):
        backward(lambda x: rule.apply(x, a=torch.eye(3).to_sparse_csr()), torch.ones(3, 3))
    found = backward(lambda x: rule.apply(x, a=2 * torch.eye(3).to_sparse()), torch.ones(3, 3))
    assert found.eq(2).all()


# Torch 2.10 leaves a checkpoint's hooks in place after an exception.
@pytest.mark.parametrize("mode", [mode for mode in helpers.MODES if mode != "checkpoint"])
@pytest.mark.parametrize("forward", [lambda x: x > 0, lambda x: x.round().long()])
def test_an_output_that_can_have_no_gradient(forward, mode):
    rule = helpers.rule_with(forward, partials=lambda: 1)
    with pytest.raises(RuntimeError, match="so no derivative would run"):
        helpers.MODES[mode](lambda x: rule.apply(x) * x)
    assert_close(rule.apply(helpers.X), forward(helpers.X))


def test_an_output_that_is_declared_to_have_none():
    rule = helpers.rule_with(lambda x: x > 0, vjp=lambda grad: 0, nondifferentiable=("out",))
    assert helpers.backward(lambda x: rule.apply(x) * x).tolist() == [1, 0, 1]


def test_any_failure_under_a_transform_names_the_rule_and_a_way_out():
    def vjp(grad, x):
        return torch.mul(grad, x.cos(), out=torch.empty_like(grad))

    with pytest.raises(RuleError, match=r"(?s)Mine.vjp failed under a transform.*out=.*opaque"):
        helpers.forward_mode(helpers.rule_with(vjp=vjp).apply)
    assert_close(helpers.forward_mode(helpers.rule_with(vjp=torchrules.opaque(vjp)).apply), helpers.X.cos())


def test_a_cotangent_that_is_passed_as_a_number():
    rule = rule_with(lambda x: x.sum(), vjp=lambda grad, x: torch.full_like(x, grad))
    with pytest.raises(RuleError, match="passes a tensor as a number"):
        torch.func.jvp(rule.apply, (X,), (X,))
