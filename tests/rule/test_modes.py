"""Each kind of rule against plain torch, in eager modes and in drawn stacks of transforms."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.rule.zoo import CASES, gradients, inputs_of, scalar
from torchrules import Rule


def direction(x, salt=0):
    steps = torch.arange(x.numel(), device=x.device).reshape(x.shape) + salt
    return (steps.cos() + 1j * steps.sin() if x.is_complex() else steps.cos()).to(x.dtype)


def repeated_backward(loss, inputs, order):
    leaves = [x.clone().requires_grad_() for x in inputs]
    value = loss(*leaves)
    for _ in range(order):
        found = torch.autograd.grad(value, leaves, create_graph=True)
        value = sum((g * direction(g)).real.sum() for g in found)
    return found


def dual(loss, inputs, then_backward=False, over_backward=False):
    leaves = [x.clone().requires_grad_() for x in inputs]
    with forward_ad.dual_level():
        value = loss(*(forward_ad.make_dual(x, direction(x)) for x in leaves))
        if over_backward:
            return [forward_ad.unpack_dual(g).tangent for g in torch.autograd.grad(value, leaves)]
        tangent = forward_ad.unpack_dual(value).tangent
    return torch.autograd.grad(tangent, leaves) if then_backward else tangent


def checkpointed(loss, inputs, reentrant):
    leaves = [x.clone().requires_grad_() for x in inputs]
    checkpoint(loss, *leaves, use_reentrant=reentrant).backward()
    return [leaf.grad for leaf in leaves]


MODES = {
    "backward": gradients,
    "third order": lambda loss, inputs: repeated_backward(loss, inputs, 3),
    "forward_ad": dual,
    "backward of forward_ad": lambda loss, inputs: dual(loss, inputs, then_backward=True),
    "forward_ad of backward": lambda loss, inputs: dual(loss, inputs, over_backward=True),
    "checkpoint": lambda loss, inputs: checkpointed(loss, inputs, False),
    "reentrant checkpoint": lambda loss, inputs: checkpointed(loss, inputs, True),
    "backward of func.grad": lambda loss, inputs: gradients(
        lambda *x: func.grad(loss)(*x).abs().sum(), inputs
    ),
    "late pullback": lambda loss, inputs: func.vjp(loss, *inputs)[1](inputs[0].real.new_ones(())),
}


def device_for(name, device):
    if device.type != "cpu" and ("opaque" in name or name == "nested"):
        pytest.skip("NumPy needs the CPU")
    return device


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("name", CASES)
def test_eager_modes(name, dtype, device):
    case = CASES[name]
    inputs = inputs_of(case, dtype=dtype, device=device_for(name, device))
    for mode, run in MODES.items():
        expected = run(scalar(case.reference), inputs)
        assert_close(run(scalar(case.rule), inputs), expected, msg=lambda text, mode=mode: f"{mode}: {text}")


def reverse(f):
    def pulled(*inputs):
        out, pull = func.vjp(f, *inputs)
        return torch.cat([g.flatten() for g in pull(direction(out))])

    return pulled


def forward(f):
    return lambda *inputs: func.jvp(f, inputs, tuple(map(direction, inputs)))[1]


def forward_in_first(f):
    return lambda x, *rest: func.jvp(lambda x: f(x, *rest), (x,), (direction(x),))[1]


def batched(choose, dim):
    def transform(f):
        def mapped(*inputs):
            chosen = {at % len(inputs) for at in choose}
            stacked = [torch.stack([x, x.cos()], dim) if at in chosen else x for at, x in enumerate(inputs)]
            return func.vmap(f, tuple(dim if at in chosen else None for at in range(len(inputs))))(*stacked)

        return mapped

    return transform


TRANSFORMS = {
    "vjp": reverse,
    "jvp": forward,
    "jvp in the first": forward_in_first,
    "vmap": batched((0, 1), 0),
    "vmap of the first": batched((0,), -1),
    "vmap of the last": batched((-1,), 0),
}


def stacked(function, names, transforms):
    def result(*inputs):
        return (function(*inputs) + 0.3).sin()

    for name in names:
        result = transforms[name](result)
    return result


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    name=st.sampled_from(list(CASES)),
    stack=st.lists(st.sampled_from(list(TRANSFORMS)), min_size=1, max_size=4),
    rows=st.integers(1, 3),
    columns=st.integers(1, 3),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.complex128]),
    seed=st.integers(0, 99),
)
def test_any_stack_of_transforms(name, stack, rows, columns, dtype, seed):
    torch.manual_seed(seed)
    case = CASES[name]
    inputs = inputs_of(case, rows, columns, dtype)
    expected = stacked(case.reference, stack, TRANSFORMS)(*inputs)
    tolerance = (1e-4 if dtype is torch.float32 else 1e-10) * (1 + expected.abs().max().item())
    assert_close(stacked(case.rule, stack, TRANSFORMS)(*inputs), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("name", ["from-out", "opaque-elementwise", "vjp", "jvp", "recompute"])
def test_every_third_order_jacobian(name):
    case = CASES[name]
    inputs = inputs_of(case, 1, 2)
    transforms = {"jacrev": func.jacrev, "jacfwd": func.jacfwd}
    for stack in itertools.product(transforms, repeat=3):
        expected = stacked(case.reference, stack, transforms)(*inputs)
        assert_close(stacked(case.rule, stack, transforms)(*inputs), expected)


@pytest.mark.parametrize("name", CASES)
def test_tensors_are_made_on_the_inputs_device(name):
    case = CASES[name]
    inputs = inputs_of(case, device="meta")
    for stack in (["vjp", "jvp"], ["vmap of the first", "jvp in the first", "vjp"]):
        assert stacked(case.rule, stack, TRANSFORMS)(*inputs).is_meta
    assert all(gradient.is_meta for gradient in gradients(scalar(case.rule), inputs)[1])


@pytest.mark.parametrize("name", ["partials", "broadcast", "opaque-elementwise", "vjp", "jvp", "opaque"])
@pytest.mark.parametrize("layout", ["empty", "strided"])
def test_odd_layouts(name, layout):
    case = CASES[name]
    if layout == "empty":
        inputs = inputs_of(case, rows=0)
    else:
        inputs = [torch.stack([x, x], -1)[..., 0] for x in inputs_of(case)]
    for stack in (["vjp"], ["jvp"], ["vjp", "vmap"]):
        expected = stacked(case.reference, stack, TRANSFORMS)(*inputs)
        assert_close(stacked(case.rule, stack, TRANSFORMS)(*inputs), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["partials", "broadcast", "vjp", "jvp"])
def test_half_precision(name, dtype, device):
    case = CASES[name]
    inputs = inputs_of(case, dtype=dtype, device=device)
    for transform in (reverse, forward):
        found = transform(case.rule)(*inputs)
        assert found.dtype is dtype
        assert_close(
            found.double(), transform(case.reference)(*(x.double() for x in inputs)), rtol=0.05, atol=0.05
        )


class Flat(Rule):
    def forward(x):
        return x * x

    def vjp(grad):
        return 0


@pytest.mark.parametrize(
    "call",
    [
        lambda x: Flat.apply(x[0]) + Flat.apply(x[1]),
        lambda x: sum(map(Flat.apply, x)),
        lambda x: Flat.apply(x[:, None].expand(2, 3)).sum(),
        lambda x: func.vmap(Flat.apply)(x).sum(),
    ],
    ids=["direct", "map", "broadcast", "vmap"],
)
def test_one_rule_however_it_is_called(call):
    x = torch.tensor([2.0, 3.0])
    for found in (gradients(call, [x])[1][0], func.grad(call)(x), func.jacfwd(call)(x)):
        assert_close(found, torch.zeros(2))


def test_an_output_that_is_batched_may_be_changed_in_place_though_its_tangent_is_not():
    class Sum(Rule):
        def forward(a, b):
            return a + b

        def partials():
            return 1, 1

    def pushed(b):
        return func.jvp(lambda a: Sum.apply(a, b).sin_(), (a,), (torch.ones(3),))[1]

    a, batch = torch.tensor([0.1, 0.2, 0.3]), torch.arange(6.0).view(2, 3)
    assert_close(func.vmap(pushed)(batch), (a + batch).cos())


def test_batched_gradients_of_a_real_input_may_be_conjugates():
    class Product(Rule):
        def forward(x, z):
            return x * z

        def vjp(grad, x, z):
            return (grad.conj() * z).conj(), grad * x

    x, z = torch.ones(2, requires_grad=True), torch.tensor([1 + 2j, 3 - 1j])
    rows = torch.tensor([[1j, 2], [3, 1 - 1j]])
    outs = func.vmap(Product.apply)(x, z), x * z
    found, expected = (torch.autograd.grad(out, x, rows, is_grads_batched=True) for out in outs)
    assert_close(found, expected)
