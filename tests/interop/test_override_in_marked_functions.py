"""An override reaches its op inside the functions that the compiler puts in its graph whole."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.interop.stand_ins import TwiceRound
from torchrules import Rule, override


def rounded(x, scale=1.0, *, shift=0.0):
    return (x * scale).round() + shift


@dataclasses.dataclass
class Boxed:
    value: torch.Tensor


torch.utils._pytree.register_dataclass(Boxed)
allowed = torch.compiler.allow_in_graph(lambda *args, **kwargs: rounded(*args, **kwargs))
region = torch.compiler.nested_compile_region(lambda x: rounded(x))
nonstrict = torch._dynamo.nonstrict_trace(lambda box: rounded(box.value, 3.0))


@torch.compiler.allow_in_graph
class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@torch.compiler.allow_in_graph
class Layer(torch.nn.Module):
    def forward(self, x):
        return rounded(x, 3.0)


LAYER = Layer()

#: Each call, with its value and slope at 0.7 under the override.
CALLS = {
    "allowed": (lambda x: allowed(x), 2, 3),
    "with arguments": (lambda x: allowed(x, 3.0, shift=x), 4.7, 10),
    "with a size": (lambda x: allowed(x, x.shape[0]), 4, 9),
    "nonstrict": (lambda x: nonstrict(Boxed(x)), 4, 9),
    "marked in the frame": (lambda x: torch._dynamo.nonstrict_trace(rounded)(x, 3.0), 4, 9),
    "Function": (lambda x: Doubling.apply(x), 2, 2),
    "region": (lambda x: region(x) + region(3 * x), 6, 12),
    "module": (lambda x: LAYER(x), 4, 9),
    "checkpoint": (lambda x: checkpoint(lambda x: allowed(x) ** 2, x, use_reentrant=False), 4, 12),
}


def value_and_slope(f):
    x = torch.full((3,), 0.7, requires_grad=True)
    y = f(x)
    return y[0].item(), torch.autograd.grad(y.sum(), x)[0][0].item()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("is_block_inside", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_the_rule_runs_inside_a_marked_function(name, is_block_inside, backend):
    call, *expected = CALLS[name]
    torch.compiler.reset()
    block, compile = override(torch.round, TwiceRound), torch.compile(backend=backend, fullgraph=True)
    assert value_and_slope(block(call)) == pytest.approx(expected)
    both = compile(block(call)) if is_block_inside else block(compile(call))
    assert value_and_slope(both) == pytest.approx(expected)


def test_a_marked_function_is_left_alone_outside_the_block():
    def both(x):
        with override(torch.round, TwiceRound):
            inside = allowed(x)
        return inside + allowed(x)

    assert value_and_slope(torch.compile(both, backend="aot_eager", fullgraph=True)) == (3, 3)
    alone = torch.compile(lambda x: allowed(x) + x, backend="aot_eager", fullgraph=True)
    found = [value_and_slope(f)[1] for f in (alone, override(torch.round, TwiceRound)(alone), alone)]
    assert found == [1, 4, 1]


def test_when_is_asked_inside_a_marked_function():
    @override(torch.round, TwiceRound, when=lambda x: x.dim() == 2)
    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def f(x):
        return allowed(x) + allowed(x[None], 2.0)[0]

    for size in (3, 5):
        x = torch.full((size,), 0.7, requires_grad=True)
        assert_close(torch.autograd.grad(f(x).sum(), x)[0], torch.full((size,), 6.0))


def test_a_function_that_aot_autograd_traces_in_the_block():
    from functorch.compile import aot_function, nop

    traced = aot_function(lambda x: rounded(x, 3.0), nop)
    for _ in range(2):
        assert value_and_slope(override(torch.round, TwiceRound)(traced)) == (4, 9)


@pytest.mark.parametrize("settings", [{}, {"reduction": "sum", "weight": torch.tensor([2.0, 1.0])}])
def test_a_cross_entropy_loss_that_compiled_code_makes(settings):
    class Tenfold(Rule):
        surrogate = True

        def forward(x, *, dim):
            return x.log_softmax(dim)

        def vjp(grad, out, dim):
            return 10 * (grad - out.exp() * grad.sum(dim, keepdim=True))

    def loss(x):
        return torch.nn.CrossEntropyLoss(**settings)(x, torch.tensor([0, 1]))

    x = torch.tensor([[0.3, 0.9], [1.0, -1.0]], requires_grad=True)
    torch.compiler.reset()
    with override(torch.log_softmax, Tenfold):
        out = torch.compile(loss, backend="aot_eager", fullgraph=True)(x)
    assert_close(torch.autograd.grad(out, x)[0], 10 * torch.autograd.grad(loss(x), x)[0])
