"""Opaque methods keep the examples of a vmap apart, and their results out of memory that is used again."""

import types

import numpy as np
import pytest
import scipy.linalg
import torch
from torch import func
from torch.testing import assert_close

from tests.rule.helpers import FIRST_ORDER, X, backward, compiled, double_backward, forward_mode, rule_with
from torchrules import Rule, RuleError, keep, opaque

BATCH = torch.stack([X, 100 * X.flip(0)])


def relative(x):
    return torch.as_tensor(x.numpy() / np.abs(x.numpy()).max())


def per_example(f):
    return func.vmap(func.grad(lambda x: f(x).sum()))


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_each_example_is_given_alone(wrap):
    rule = rule_with(opaque(lambda x: relative(x)), partials=opaque(lambda x: relative(x)))
    expected = BATCH / BATCH.abs().amax(1, keepdim=True)
    assert_close(wrap(func.vmap(rule.apply))(BATCH), expected)
    assert_close(wrap(per_example(rule.apply))(BATCH), expected)


@pytest.mark.parametrize("name", ["partials", "vjp", "jvp"])
def test_an_elementwise_method_gets_the_whole_batch(name):
    calls = []

    def counted(value):
        calls.append(name)
        return value

    derivatives = {
        "partials": lambda x, k, c: counted((k * c, x.sin())),
        "vjp": lambda grad, x, k, c: counted((grad * k * c, grad * x.sin())),
        "jvp": lambda tangent, x, k, c: counted(tangent[0] * k * c + tangent[1] * x.sin()),
    }
    mark = opaque(elementwise=True)
    rule = rule_with(
        mark(lambda x, k: counted(keep(k * x.sin(), c=x.cos()))), **{name: mark(derivatives[name])}
    )
    k = torch.tensor(2.0, dtype=X.dtype)

    def both(f):
        if name == "jvp":
            return func.vmap(lambda x: func.jvp(f, (x, k), (x, k)))(BATCH)
        return func.vmap(func.grad(lambda x, k: f(x, k).sum(), (0, 1)), (0, None))(BATCH, k)

    assert_close(both(rule.apply), both(lambda x, k: k * x.sin()))
    assert len(calls) == 2


def test_a_method_that_is_not_elementwise_after_all():
    rule = rule_with(opaque(elementwise=True)(lambda x: x.sum()), vjp=lambda grad, x: grad.expand_as(x))
    with pytest.raises(RuleError, match="is declared elementwise"):
        func.vmap(rule.apply)(BATCH)
    with pytest.raises(RuleError, match=r"opaque\(elementwise=True\)"):
        opaque(True)


def buffers():
    array, tensor, lazy = np.zeros(3), torch.zeros_like(X), {}
    return {
        "array": lambda x: torch.from_numpy(np.multiply(x.numpy(), 2, out=array)),
        "tensor": lambda x: torch.mul(x, 2, out=tensor),
        "view": lambda x: tensor.copy_(2 * x)[:],
        "made on first use": lambda x: lazy.setdefault("buffer", torch.empty_like(x)).copy_(2 * x),
    }


@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["unmarked", "opaque"])
@pytest.mark.parametrize("how", buffers())
def test_a_buffer_may_be_used_again(how, mark):
    doubled = buffers()[how]
    rule = rule_with(mark(lambda x: doubled(x)), vjp=mark(lambda grad: doubled(grad)))
    assert_close([rule.apply(X), rule.apply(-X)], [2 * X, -2 * X])
    assert_close(backward(lambda x: rule.apply(x) + 5 * rule.apply(x)), torch.full_like(X, 12))
    if mark is opaque:
        assert_close(func.vmap(rule.apply)(BATCH), 2 * BATCH)
        assert_close(func.jacrev(rule.apply)(X), 2 * torch.eye(3, dtype=X.dtype))


def side_doors():
    class Slots:
        __slots__ = ("slope",)

    space, slots, array, tensor = types.SimpleNamespace(), Slots(), np.zeros(3), torch.zeros_like(X)
    return {
        "attribute": (lambda v: setattr(space, "slope", v), lambda: space.slope),
        "computed name": (
            lambda v: setattr(space, "slope".upper(), v),
            lambda: getattr(space, "slope".upper()),
        ),
        "slots": (lambda v: setattr(slots, "slope", v), lambda: slots.slope),
        "array": (lambda v: np.copyto(array, v.numpy()), lambda: torch.tensor(array)),
        "data": (lambda v: tensor.data.copy_(v), lambda: tensor),
    }


@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["traceable", "opaque"])
@pytest.mark.parametrize("where", side_doors())
def test_each_example_finds_what_its_own_forward_left(where, mark):
    store, load = side_doors()[where]
    rule = rule_with(opaque(lambda x: (store(x.cos()), x.sin())[1]), vjp=mark(lambda grad: grad * load()))
    assert_close(per_example(rule.apply)(BATCH), BATCH.cos())
    assert_close(backward(func.vmap(rule.apply), BATCH), BATCH.cos())


def test_a_side_door_out_of_a_vectorised_forward_is_refused():
    door = {}
    rule = rule_with(lambda x: (door.update(slope=x.cos()), x.sin())[1], partials=lambda: door["slope"])
    with pytest.raises(RuleError, match="left outside its results under vmap"):
        per_example(rule.apply)(BATCH)


def test_each_example_has_its_own_python_residual():
    def forward(a):
        lu = scipy.linalg.lu_factor(a.numpy())
        return keep(torch.as_tensor(scipy.linalg.lu_solve(lu, X.numpy())), lu=lu)

    def vjp(grad, out, lu):
        return -torch.outer(torch.as_tensor(scipy.linalg.lu_solve(lu, grad.numpy(), trans=1)), out)

    rule, a = rule_with(opaque(forward), vjp=opaque(vjp)), torch.randn(2, 3, 3, dtype=X.dtype)
    assert_close(func.vmap(func.jacrev(rule.apply))(a), func.vmap(func.jacrev(lambda a: a.inverse() @ X))(a))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "change",
    [lambda g: g.clamp(-0.01, 0.01), lambda g: g.clamp(-8, 8), lambda g: g * (g.abs() >= g.abs().median())],
)
def test_a_vjp_that_is_not_linear_is_not_transposed_in_any_precision(change, dtype):
    x = torch.ones(512, dtype=dtype)
    inner = rule_with(opaque(lambda g: change(g)), partials=lambda: 1)
    for vjp in (opaque(lambda grad: change(grad)), lambda grad: inner.apply(grad)):
        with pytest.raises(RuleError, match="must be linear"):
            func.jvp(rule_with(vjp=vjp).apply, (x,), (x,))


def test_the_transpose_of_an_opaque_jvp_is_an_ordinary_tensor():
    rule = rule_with(lambda x: 2 * x, jvp=opaque(lambda tangent: 2 * tangent))
    assert func.jacrev(func.jacfwd(lambda x: (y := rule.apply(x)).mul_(y.clone())))(X)[0, 0, 0] == 8
    assert_close(torch.autograd.functional.jacobian(rule.apply, X, vectorize=True), 2 * torch.eye(3).double())
    assert func.jacrev(rule.apply)(X[:0]).shape == (0, 0)


@pytest.mark.parametrize("other", ["meta", "freed"])
@pytest.mark.parametrize("x", [torch.tensor(0.5), torch.tensor([0.5, 2.0])])
def test_an_argument_that_has_only_a_shape(x, other):
    class Scaled(Rule):
        nondifferentiable = ("like",)

        @opaque
        def forward(x, like):
            return len(like) * x.sin()

        def output_like(x, like):
            return torch.empty_like(x)

        @opaque
        def vjp(grad, x, like):
            return len(like) * grad * x.cos(), 0

    like = torch.empty(3, device="meta" if other == "meta" else "cpu")
    like.untyped_storage().resize_(0)
    x = x.clone().requires_grad_()
    out = Scaled.apply(x, like)
    outs = [out, compiled(Scaled.apply)(x, like)] if other == "meta" else [out]
    for out in outs:
        torch.testing.assert_close((out, *torch.autograd.grad(out.sum(), x)), (3 * x.sin(), 3 * x.cos()))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_cotangent_keeps_the_layout_of_the_input(memory_format):
    class Strides(Rule):
        def forward(x):
            return 2 * x

        @opaque
        def vjp(grad, x):
            assert grad.stride() == x.stride()
            return 2 * grad

    x = torch.randn(2, 3, 4, 5).to(memory_format=memory_format).requires_grad_()
    seed = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert torch.equal(torch.autograd.grad(Strides.apply(x), x, seed)[0], 2 * seed)


def test_an_elementwise_method_does_not_broadcast_the_batch_against_an_array():
    forward = opaque(elementwise=True)(lambda x, *, gains: torch.as_tensor(x.numpy() * gains))
    rule, gains = rule_with(forward, vjp=lambda grad, gains: grad @ torch.as_tensor(gains)), np.arange(3.0)
    assert_close(torch.vmap(lambda x: rule.apply(x, gains=gains))(X), X.outer(torch.as_tensor(gains)))


def test_the_jacobian_of_an_empty_input():
    rule = rule_with(lambda x: x.sin(), vjp=opaque(lambda grad, x: grad * x.cos()))
    found, _ = torch.func.vjp(torch.func.jacrev(rule.apply), torch.ones(2, 0))
    assert found.shape == (2, 0, 2, 0)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("axis", [0, -1])
def test_an_elementwise_method_that_stacks_its_results(axis, size):
    fast = opaque(elementwise=True)
    rule = rule_with(
        fast(lambda x: torch.stack([x.sin(), x.cos()], axis)),
        vjp=fast(lambda grad, x: grad.select(axis, 0) * x.cos() - grad.select(axis, 1) * x.sin()),
    )
    batch, plain = torch.randn(size, 2).double(), lambda x: torch.stack([x.sin(), x.cos()], axis)
    if axis == 0 and size != 2:
        with pytest.raises(RuleError, match="declared elementwise"):
            func.vmap(rule.apply)(batch)
    else:
        assert_close(func.vmap(func.jacrev(rule.apply))(batch), func.vmap(func.jacrev(plain))(batch))
    assert_close(func.jacrev(rule.apply)(batch[0]), func.jacrev(plain)(batch[0]))


def test_a_sparse_option_in_forward_mode():
    matrix = torch.randn(3, 3).double()
    rule = rule_with(
        lambda x, *, a: (a @ x[:, None])[:, 0], jvp=lambda tangent, a: (a @ tangent[:, None])[:, 0]
    )
    assert_close(forward_mode(lambda x: rule.apply(x, a=matrix.to_sparse())), matrix.sum(1))


def test_an_opaque_forward_is_not_told_to_recompute():
    rule = rule_with(opaque(lambda x: keep(x.sin(), slope=x.cos())), vjp=lambda grad, slope: grad * slope)
    with pytest.raises(RuleError, match="slope") as caught:
        double_backward(rule.apply)
    assert "recompute = True" not in str(caught.value)


@pytest.mark.parametrize("home", ["numpy", "torch"])
@pytest.mark.parametrize("mode", ["backward", "forward_ad", "jacrev", "jacfwd"])
@pytest.mark.parametrize("name", ["vjp", "jvp"])
def test_a_derivative_that_returns_its_buffer_is_transposed(name, mode, home):
    buffer = np.zeros(3) if home == "numpy" else torch.zeros_like(X)

    def into_buffer(seed, x):
        buffer[:] = (seed * x.cos()).numpy() if home == "numpy" else seed * x.cos()
        return torch.as_tensor(buffer)

    methods = {"vjp": lambda grad, x: into_buffer(grad, x), "jvp": lambda tangent, x: into_buffer(tangent, x)}
    assert_close(FIRST_ORDER[mode](rule_with(**{name: opaque(methods[name])}).apply), X.cos())
