"""A value that reaches the derivative in an attribute or in state has no more history than a residual."""

import pytest
import torch
from torch import func, nn
from torch.testing import assert_close

from tests.rule.helpers import FIRST_ORDER, MODES, SECOND_ORDER, X, backward, compiled, rule_with
from torchrules import RuleError, keep, opaque


def marking_the_output(x):
    out = x.sin()
    out.slope = x.cos()
    return out


def marking_a_residual(x):
    code = torch.zeros((), dtype=torch.int8)
    code.slope = x.cos()
    return keep(x.sin(), code=code)


def marking_with_numbers(x):
    out = x.sin()
    out.slope = x.cos().tolist()
    return out


def filling(x, *, slope):
    slope.copy_(x.cos())
    return x.sin()


def filling_a_buffer(x, *, module):
    module.slope.copy_(x.cos())
    return x.sin()


def with_state(forward, **members):
    rule = rule_with(forward, mutates=("slope",), **members)
    return lambda x: rule.apply(x, slope=torch.zeros_like(x))


def with_a_buffer(x):
    module = nn.Module()
    module.register_buffer("slope", torch.zeros_like(x))
    rule = rule_with(filling_a_buffer, mutates=("module",), partials=lambda module: module.slope)
    return rule.apply(x, module=module)


IN_ATTRIBUTES = {
    "output": rule_with(marking_the_output, vjp=lambda grad, out: grad * out.slope).apply,
    "opaque": rule_with(opaque(lambda x: marking_the_output(x)), partials=lambda out: out.slope).apply,
    "residual": rule_with(marking_a_residual, vjp=lambda grad, code: grad * code.slope).apply,
    "numbers": rule_with(marking_with_numbers, partials=lambda out: out.new_tensor(out.slope)).apply,
}
IN_STATE = {
    "asked for": with_state(filling, vjp=lambda grad, slope: grad * slope),
    "kept": with_state(
        lambda x, *, slope: keep(filling(x, slope=slope), kept=slope), partials=lambda kept: kept
    ),
}
HIDDEN = {**IN_ATTRIBUTES, **IN_STATE, "buffer": with_a_buffer}


@pytest.mark.parametrize("mode", ["backward", "forward_ad", "jacrev"])
@pytest.mark.parametrize("way", HIDDEN)
def test_a_first_derivative_may_read_it(way, mode):
    assert_close(FIRST_ORDER[mode](HIDDEN[way]), X.cos())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way", IN_STATE)
def test_state_serves_in_every_first_order_mode(way, mode):
    assert_close(MODES[mode](IN_STATE[way]), X.cos())


@pytest.mark.parametrize("mode", [name for name in SECOND_ORDER if "vmap" not in name])
@pytest.mark.parametrize("way", HIDDEN)
def test_no_higher_derivative_passes_through_it(way, mode):
    with pytest.raises(RuleError, match="cannot be differentiated"):
        SECOND_ORDER[mode](HIDDEN[way])


@pytest.mark.parametrize("way", ["residual", *IN_STATE])
def test_nor_does_a_compiled_one(way):
    with pytest.raises(RuleError, match="cannot be differentiated"):
        compiled(func.hessian(lambda x: HIDDEN[way](x).sum()))(X)


@pytest.mark.parametrize("mode", SECOND_ORDER)
def test_state_that_only_chooses_a_mask_is_no_obstacle(mode):
    masked = with_state(filling, partials=lambda x, slope: x.cos() * (slope < 2))
    assert_close(SECOND_ORDER[mode](masked), -X.sin())


@pytest.mark.parametrize("mode", SECOND_ORDER)
@pytest.mark.parametrize(
    "update",
    [lambda x, slope: None, lambda x, slope: slope.mul_(3), lambda x, slope: slope.add_(0 * x.detach())],
    ids=["untouched", "decayed", "detached"],
)
def test_state_that_does_not_vary_with_the_inputs_is_a_constant(update, mode):
    def forward(x, *, slope):
        update(x, slope)
        return x.sin()

    assert_close(SECOND_ORDER[mode](with_state(forward, partials=lambda x, slope: x.cos() + slope)), -X.sin())


def test_an_opaque_forward_fills_state_in_a_compiled_hessian():
    told = with_state(
        opaque(lambda x, *, slope: filling(x, slope=slope)),
        output_like=lambda x, *, slope: torch.empty_like(x),
        partials=lambda slope: slope,
    )
    with pytest.raises(RuleError, match="cannot be differentiated"):
        compiled(func.hessian(lambda x: told(x).sum()))(X)


def test_an_option_may_be_an_attribute_of_the_output():
    def forward(x, *, rate):
        out = (rate * x).exp()
        out.rate = rate
        return out

    rule = rule_with(forward, partials=lambda out: out * out.rate)
    found = SECOND_ORDER["double backward"](lambda x: rule.apply(x, rate=torch.tensor(0.5)))
    assert_close(found, (X / 2).exp() / 4)


def scaled_down(grad):
    smaller = grad / 4
    smaller.scale = 4
    return smaller


def test_an_attribute_of_a_gradient_is_kept_or_refused():
    writer = rule_with(lambda x: x * 1, vjp=scaled_down)
    reader = rule_with(lambda x: x * 2, vjp=lambda grad: 2 * grad * getattr(grad, "scale", 1))

    def both(x):
        return writer.apply(reader.apply(x))

    assert_close(backward(both), torch.full_like(X, 2))
    for mode in ("fullgraph", "jacfwd"):
        with pytest.raises(RuleError, match="sets the attribute `scale` of its result"):
            MODES[mode](both)


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tagged):
            result.unit = "metre"
        return result


def test_a_subclass_may_pass_its_attributes_on_to_a_gradient():
    rule = rule_with(lambda x, *, w: x * w, vjp=lambda grad, w: grad * w)
    assert MODES["forward_ad"](lambda x: rule.apply(x, w=X.as_subclass(Tagged))).tolist() == X.tolist()
