"""Which calls an override replaces, and with what arguments."""

import gc
import operator
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.interop.stand_ins import RoundSTE, TwiceRound, marked, slope
from torchrules import Rule, RuleError, override


def recorder(signature):
    """A rule with this signature, and the arguments of its calls."""
    calls, namespace = [], {}
    exec(
        f"def forward({signature}):\n    calls.append(dict(locals()))\n    return x * 1",
        {"calls": calls},
        namespace,
    )
    return type(Rule)("Recorder", (Rule,), {**namespace, "derivative": "autograd"}), calls


ROUNDS = [
    torch.round,
    torch.round_,
    torch.special.round,
    torch.ops.aten.round,
    torch.ops.aten.round.default,
    lambda x: x.round(),
    lambda x: x.round_(),
    lambda x: (x.round_(), x)[1],
    lambda x: torch.round(input=x),
]


@pytest.mark.parametrize("named_by", [torch.round, torch.Tensor.round, torch.ops.aten.round])
@pytest.mark.parametrize("spelling", ROUNDS)
def test_every_spelling(named_by, spelling):
    with override(named_by, RoundSTE):
        assert slope(spelling) == [1, 1]
    assert slope(spelling) == [0, 0]


@pytest.mark.parametrize(
    ("op", "spellings"),
    [
        (F.relu, [torch.relu, F.relu_, nn.ReLU(), nn.ReLU(inplace=True), torch.Tensor.relu]),
        (torch.sigmoid, [F.sigmoid, torch.special.expit, nn.Sigmoid(), torch.Tensor.sigmoid_]),
        (torch.abs, [abs, torch.absolute]),
        (operator.neg, [operator.neg, torch.negative]),
        (F.gelu, [nn.GELU()]),
        (F.silu, [nn.SiLU(), nn.SiLU(inplace=True)]),
        (F.logsigmoid, [nn.LogSigmoid()]),
        (F.normalize, [F.normalize]),
    ],
)
def test_synonyms_operators_and_modules(op, spellings):
    with override(op, marked(5)):
        assert [slope(spelling) for spelling in spellings] == [[5, 5]] * len(spellings)


@pytest.mark.parametrize(
    ("op", "symbol"),
    [(torch.sub, "-"), (torch.div, "/"), (torch.pow, "**"), (torch.mul, "*"), (torch.remainder, "%")],
)
def test_operators_keep_the_order_of_their_operands(op, symbol):
    class Same(Rule):
        surrogate = True

        def forward(a, b):
            return op(*(torch.as_tensor(value) for value in (a, b)))

        def partials():
            return 5, 7

    x = torch.tensor([0.7, 1.2])
    forms = [eval(f"lambda x: {text}") for text in (f"x {symbol} 2.0", f"2.0 {symbol} x")]
    expected = [form(x) for form in forms]
    leaf = x.clone().requires_grad_()
    with override(op, Same):
        outputs = [form(leaf) for form in forms]
        scope = {"y": leaf.clone()}
        exec(f"y {symbol}= 2.0", scope)
    assert_close(outputs, expected)
    slopes = [torch.autograd.grad(out.sum(), leaf)[0][0] for out in (*outputs, scope["y"])]
    assert slopes == [5, 5 if symbol == "*" else 7, 5]  # Torch itself turns `2 * x` into `x * 2`.


X, Y = torch.ones(2, 3), torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("op", "signature", "call", "expected"),
    [
        (torch.transpose, "x, *, dim0, dim1", lambda: X.swapaxes(axis0=1, axis1=0), {"dim0": 1, "dim1": 0}),
        (torch.transpose, "x, i, j", lambda: X.transpose(0, dim1=1), {"i": 0, "j": 1}),
        (torch.clamp, "x, *, min=-9, max=9", lambda: X.clip(max=2), {"min": -9, "max": 2}),
        (torch.clamp, "x, lo, hi", lambda: torch.clamp(X, 1), {"lo": 1, "hi": None}),
        (F.softmax, "x, *, dim", lambda: nn.Softmax(1)(X), {"dim": 1}),
        (F.softmax, "x, *, dim", lambda: X.softmax(axis=0), {"dim": 0}),
        (F.leaky_relu, "x, *, negative_slope", lambda: F.leaky_relu(X), {"negative_slope": 0.01}),
        (F.gelu, "x, beta=2", lambda: F.gelu(X), {"beta": 2}),
        (F.linear, "x, weight, bias", lambda: F.linear(X, Y), {"weight": Y, "bias": None}),
        (torch.permute, "x, *, dims", lambda: X.permute(1, 0), {"dims": (1, 0)}),
        (torch.round, "x, *, decimals=0", lambda: X.round(decimals=2), {"decimals": 2}),
        (torch.max, "x, *, dim", lambda: X.max(1), {"dim": 1}),
        (torch.add, "x, y, **more", lambda: X.add(Y, alpha=2), {"y": Y, "more": {"alpha": 2}}),
        (torch.where, "mask, x, y", lambda: X.where(Y.bool(), Y), {"mask": Y.bool(), "y": Y}),
        (F.embedding, "ids, x", lambda: torch.embedding(X, Y.long()), {"ids": Y.long()}),
    ],
)
def test_binding(op, signature, call, expected):
    rule, calls = recorder(signature)
    with override(op, rule):
        call()
    assert_close(calls[0].pop("x"), X)
    assert_close(
        *({name: [] if value is None else value for name, value in d.items()} for d in (calls[0], expected))
    )


@pytest.mark.parametrize(
    ("op", "call", "message"),
    [
        (torch.round, lambda: X.round(decimals=2), "does not take its argument `decimals`"),
        (torch.round, lambda: torch.round(X, out=Y.clone()), "out="),
        (F.gelu, lambda: F.gelu(X, approximate="tanh"), "`approximate`"),
        (torch.t, lambda: torch.ones(2, 2).t_(), "in place"),
    ],
)
def test_what_the_rule_cannot_take(op, call, message):
    with override(op, RoundSTE), pytest.raises(RuleError, match=message):
        call()


def test_misuse():
    def generator():
        yield

    for arguments in [(round, RoundSTE), (nn.ReLU, RoundSTE), (slope, RoundSTE), (torch.round, torch.floor)]:
        with pytest.raises(RuleError, match="override"):
            override(*arguments)
    with pytest.raises(RuleError, match="after the call returns"):
        override(torch.round, RoundSTE)(generator)


def test_nests_and_falls_back_to_the_outer_block():
    with override(torch.round, marked(2)), override(torch.floor, marked(7)):
        with override(torch.round, marked(3), when=lambda x: x.dim() == 1):
            assert (slope(torch.round), slope(torch.floor)) == ([3, 3], [7, 7])
            assert slope(torch.round, torch.tensor(0.5)) == 2
        assert slope(torch.round) == [2, 2]


def test_inside_the_rule_the_op_is_built_in():
    x = torch.tensor([1.2])
    with override(torch.round, marked(2)), override(torch.round, TwiceRound):
        assert torch.round(x) == TwiceRound.apply(x) == 2


@pytest.mark.parametrize(
    "when", [lambda x, dim: dim == 1, lambda x, **rest: rest["dim"] == 1, lambda *args: args[1] == 1]
)
def test_when_gets_the_ops_arguments(when):
    rule, calls = recorder("x, dim")
    with override(F.softmax, rule, when=when):
        F.softmax(X, 0), F.softmax(X, 1), X.softmax(dim=1)
    assert [call["dim"] for call in calls] == [1, 1]


def test_is_undone_by_an_error_and_works_as_a_recursive_decorator():
    @override(torch.round, RoundSTE)
    def descend(depth):
        assert slope(torch.round) == [1, 1]
        return descend(depth - 1) if depth else 1 / 0

    with pytest.raises(ZeroDivisionError):
        descend(2)
    assert not torch.overrides.has_torch_function((X,))


def test_a_block_keeps_nothing_alive():
    def use():
        local = torch.ones(1)
        with override(torch.round, RoundSTE):
            local.round()
        return weakref.ref(local)

    gc.disable()
    try:
        assert use()() is None
    finally:
        gc.enable()


def test_other_threads_are_left_alone():
    seen = []
    with override(torch.round, RoundSTE):
        thread = threading.Thread(target=lambda: seen.append(slope(torch.round)))
        thread.start()
        thread.join()
    assert seen == [[0, 0]]


def test_sees_into_torchs_python_composites():
    rule, calls = recorder("x, *, dim")
    with override(torch.softmax, rule):
        nn.MultiheadAttention(3, 1)(X, X, X)
    assert len(calls) == 1


def test_takes_a_plain_function():
    class Through(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad

    with override(torch.round, Through):
        assert slope(torch.round) == [1, 1]
        assert Through.apply(torch.ones(1)) == 2
