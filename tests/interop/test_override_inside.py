"""An override reaches its op inside torch's C++ composites, as it does in the same steps written out."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.conftest import IS_OLDEST_TORCH
from tests.rule.helpers import backward, compiled, rule_with
from torchrules import override

SOFTMAX = rule_with(lambda x, *, dim: x.softmax(dim), vjp=lambda grad: grad)
SIGMOID = rule_with(lambda x: x.sigmoid(), partials=lambda: 1)
TANH = rule_with(lambda x: x.tanh(), partials=lambda: 1)
LOG_SOFTMAX = rule_with(lambda x, *, dim: x.log_softmax(dim), vjp=lambda grad: grad)
KEYS = torch.linspace(-1, 1, 24).view(1, 2, 3, 4)
CAUSAL = torch.full((3, 3), -torch.inf).triu(1)
LSTM, CELL, GRU, RNN = nn.LSTM(4, 4), nn.LSTMCell(4, 4), nn.GRUCell(4, 4), nn.RNNCell(4, 4)


def gates(weights, x):
    input_weight, _, input_bias, hidden_bias = weights.parameters()
    return x @ input_weight.T + input_bias, hidden_bias


def lstm_step(weights, x):
    i, _, g, o = sum(gates(weights, x)).chunk(4, -1)
    return o.sigmoid() * (i.sigmoid() * g.tanh()).tanh()


def gru_step(x):
    (r, z, n), (hr, hz, hn) = (part.chunk(3, -1) for part in gates(GRU, x))
    return (1 - (z + hz).sigmoid()) * (n + (r + hr).sigmoid() * hn).tanh()


def packed(x):
    return LSTM(nn.utils.rnn.pack_sequence([x[0, 0, :1], x[0, 1, :1]]))[0].data


#: The op and its rule, the composite, and the same written out.
CASES = {
    "attention": (
        torch.softmax,
        SOFTMAX,
        lambda q: F.scaled_dot_product_attention(q, KEYS, KEYS, is_causal=True),
        lambda q: (q @ KEYS.mT / 2 + CAUSAL).softmax(-1) @ KEYS,
    ),
    "lstm cell": (torch.sigmoid, SIGMOID, lambda x: CELL(x[0, 0])[0], lambda x: lstm_step(CELL, x[0, 0])),
    "gru cell": (torch.tanh, TANH, lambda x: GRU(x[0, 0]), lambda x: gru_step(x[0, 0])),
    "rnn cell": (torch.tanh, TANH, lambda x: RNN(x[0, 0]), lambda x: sum(gates(RNN, x[0, 0])).tanh()),
    "lstm": (torch.tanh, TANH, lambda x: LSTM(x[0, :1])[0], lambda x: lstm_step(LSTM, x[0, :1])),
    "packed": (torch.tanh, TANH, packed, lambda x: lstm_step(LSTM, x[0, :, 0])),
    "cross entropy": (
        torch.log_softmax,
        LOG_SOFTMAX,
        lambda x: F.cross_entropy(x[0, 0], torch.tensor([0, 1, 2])),
        lambda x: -x[0, 0].log_softmax(1).diagonal().mean(),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_op_is_reached(name):
    op, rule, composite, written_out = CASES[name]
    x = torch.randn(1, 2, 3, 4)
    overridden = override(op, rule)
    expected = overridden(written_out)(x), backward(overridden(written_out), x)
    assert_close((overridden(composite)(x), backward(overridden(composite), x)), expected)
    assert not torch.allclose(backward(composite, x), expected[1])
    again = overridden(lambda x: checkpoint(composite, x, use_reentrant=False))
    assert_close(backward(again, x), expected[1])


@pytest.mark.parametrize("name", ["attention", "cross entropy"])
def test_under_transforms_and_tracers(name):
    op, rule, composite, written_out = CASES[name]
    x, overridden = torch.randn(1, 2, 3, 4), override(op, rule)(composite)
    expected = backward(override(op, rule)(written_out), x)
    assert_close(func.vmap(func.grad(lambda x: overridden(x).sum()))(x[None])[0], expected)
    assert_close(backward(compiled(overridden), x), expected)
    assert_close(backward(override(op, rule)(compiled(composite)), x), expected)
    model = type("Model", (nn.Module,), {"forward": lambda self, x: overridden(x)})()
    assert_close(backward(torch.export.export(model, (x,)).module(), x), expected)


def test_a_composite_without_the_op_keeps_its_own_kernel():
    x = KEYS.clone().requires_grad_()
    plain = F.scaled_dot_product_attention(x, KEYS, KEYS)
    with override(torch.tanh, TANH):
        assert F.scaled_dot_product_attention(x, KEYS, KEYS).grad_fn.name() == plain.grad_fn.name()


def attend(x):
    return F.scaled_dot_product_attention(x, KEYS, KEYS)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    ("op", "rule", "composite"),
    [
        (torch.softmax, SOFTMAX, attend),
        (torch.sigmoid, SIGMOID, lambda x: CELL(x[0, 0])[0]),
        (torch.tanh, TANH, lambda x: RNN(x[0, 0])),
        (torch.log_softmax, LOG_SOFTMAX, lambda x: F.cross_entropy(x[0, 0].bfloat16(), torch.arange(3))),
    ],
)
def test_a_composite_keeps_the_precision_that_autocast_gives_it(op, rule, composite, is_compiled):
    def plain(x):
        with torch.autocast("cpu"):
            return composite(x)

    overridden = override(op, rule)(plain)
    overridden = compiled(overridden) if is_compiled else overridden
    assert_close(overridden(KEYS), plain(KEYS), rtol=0.02, atol=0.02)
    assert not torch.allclose(backward(overridden, KEYS), backward(plain, KEYS), atol=0.02)


@pytest.mark.parametrize("name", ["lstm cell", "rnn cell", "lstm"])
def test_per_sample_gradients_of_a_recurrent_layer(name):
    op, rule, composite, written_out = CASES[name]
    batch = torch.randn(3, 1, 2, 3, 4)
    expected = torch.stack([backward(override(op, rule)(written_out), x) for x in batch])
    with override(op, rule):
        assert_close(func.vmap(func.grad(lambda x: composite(x).sum()))(batch), expected)


class Thin(torch.Tensor):
    pass


class Quantized(torch.Tensor):
    """A linear layer rounds such a weight first."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            with torch._C.DisableTorchFunctionSubclass():
                return F.linear(args[0], args[1].round())
        return super().__torch_function__(func, types, args, kwargs)


#: With any other, torch itself runs a subclass's handler twice, or fails on the subclass.
BACKEND = "aot_eager" if IS_OLDEST_TORCH else "eager"


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: compiled(f, BACKEND)], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("cls", "op", "f", "slope"),
    [
        (Quantized, torch.round, lambda w: F.linear(torch.ones(2), w), 3),
        (Thin, torch.tanh, F.tanhshrink, -2),
        (Thin, torch.round, lambda w: F.relu(w.round() + 1), 3),
    ],
    ids=["its own op", "a composite", "the op itself"],
)
def test_an_op_is_reached_through_a_tensor_subclass(cls, op, f, slope, wrap):
    weight = torch.tensor([[0.3, 1.6]], requires_grad=True)
    expected = wrap(f)(weight.as_subclass(cls))
    with override(op, rule_with(lambda x: op(x), partials=lambda: 3)):
        out = wrap(f)(weight.as_subclass(cls))
    assert (type(out), out.tolist()) == (type(expected), expected.tolist())
    assert torch.autograd.grad(out.sum(), weight)[0].tolist() == [[slope, slope]]
