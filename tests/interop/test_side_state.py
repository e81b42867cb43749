"""Under vmap, a Function that leaves things for its backward outside `ctx` is right for each example."""

import threading
import types

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import Function
from torch.testing import assert_close

from tests.interop.agreement import assert_agrees
from torchrules import from_function


class Slots:
    __slots__ = ("slope",)


SLOPE = None
SLOTS, LONG, ARRAY = Slots(), [None] * 1000, np.zeros(3)
TABLE, SPACE, LOCAL = {"inner": {}}, types.SimpleNamespace(), threading.local()
STACK, BUFFER = [], torch.zeros(3, dtype=torch.float64)


def sine(store, load):
    """Its derivative is false, and reaches backward only through `store` and `load`."""

    class Sine(Function):
        @staticmethod
        def forward(ctx, x):
            store(Sine, 2 * x.detach().cos())
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * load(Sine)

    return Sine


def set_global(_, slope):
    global SLOPE
    SLOPE = slope


def in_a_cell():
    kept = None

    def store(_, slope):
        nonlocal kept
        kept = slope

    return store, lambda _: kept


ASSIGNED = {
    "class": (lambda cls, slope: setattr(cls, "slope", slope), lambda cls: cls.slope),
    "number": (lambda cls, slope: setattr(cls, "top", int(slope.argmax())), lambda cls: cls.top),
    "global": (set_global, lambda _: SLOPE),
    "dict": (lambda _, slope: TABLE["inner"].update(slope=slope), lambda _: TABLE["inner"]["slope"]),
    "object": (lambda _, slope: setattr(SPACE, "slope", slope), lambda _: SPACE.slope),
    "thread": (lambda _, slope: setattr(LOCAL, "slope", slope), lambda _: LOCAL.slope),
    "cell": in_a_cell(),
    "slots": (lambda _, slope: setattr(SLOTS, "slope", slope), lambda _: SLOTS.slope),
    "computed name": (
        lambda _, slope: setattr(SPACE, "a".upper(), slope),
        lambda _: getattr(SPACE, "a".upper()),
    ),
    "long list": (lambda _, slope: LONG.__setitem__(900, slope), lambda _: LONG[900]),
    "array": (lambda _, slope: np.copyto(ARRAY, slope.numpy()), lambda _: torch.tensor(ARRAY)),
    "data": (lambda _, slope: BUFFER.data.copy_(slope), lambda _: BUFFER),
}


def gradients(function, batch, *args):
    return func.vmap(func.grad(lambda x: from_function(function).apply(x, *args).sum()))(batch)


@pytest.fixture
def batch():
    return torch.randn(4, 3, dtype=torch.float64)


@pytest.mark.parametrize("where", ASSIGNED)
def test_each_example_finds_what_its_own_forward_assigned(where, batch):
    function = sine(*ASSIGNED[where])
    assert_agrees(function.apply, from_function(function).apply, batch)


def test_what_the_last_example_left_is_there_afterwards(batch):
    function = sine(*ASSIGNED["class"])
    func.vmap(func.vmap(func.grad(from_function(function).apply)))(batch)
    assert_close(function.slope, 2 * batch[-1, -1].cos())


def test_what_only_a_later_example_assigns_does_not_reach_an_earlier_one():
    function = sine(
        lambda cls, slope: slope < 0 and setattr(cls, "factor", 5), lambda cls: getattr(cls, "factor", 1)
    )
    assert gradients(function, torch.tensor([0.0, 3.0])).tolist() == [1, 5]


def test_a_backward_may_take_away_what_it_was_left(batch):
    function = sine(lambda _, slope: TABLE.update(taken=slope), lambda _: TABLE.pop("taken"))
    assert_close(gradients(function, batch), 2 * batch.cos())
    assert "taken" not in TABLE


def test_state_in_an_argument(batch):
    class Sine(Function):
        @staticmethod
        def forward(ctx, x, state):
            ctx.state, state["slope"] = state, 2 * x.detach().cos()
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.state["slope"], None

    assert_close(gradients(Sine, batch, {}), 2 * batch.cos())
    jacobians = func.vmap(func.jacrev(lambda x: from_function(Sine).apply(x, {})))(batch)
    assert_close(jacobians, torch.diag_embed(2 * batch.cos()))


@pytest.mark.parametrize(
    ("store", "load", "left"),
    [
        (lambda _, slope: STACK.append(slope), lambda _: STACK.pop(), 0),
        (lambda _, slope: STACK.append(slope), lambda _: STACK.pop(0), 0),
        (lambda _, slope: STACK.append(slope), lambda _: STACK[-1], 4),
        (lambda _, slope: STACK.clear() or STACK.append(slope * 1), lambda _: STACK[0], 1),
        (lambda _, slope: BUFFER.copy_(slope), lambda _: BUFFER, 0),
        (lambda _, slope: BUFFER.copy_(slope / 2), lambda _: BUFFER.mul_(2), 0),
    ],
)
def test_each_example_finds_what_its_own_forward_changed_in_place(store, load, left, batch):
    STACK.clear()
    assert_close(gradients(sine(store, load), batch), 2 * batch.cos())
    assert len(STACK) == left


def test_two_applications_may_share_a_stack(batch):
    STACK.clear()
    rule = from_function(sine(lambda _, slope: STACK.append(slope), lambda _: STACK.pop()))
    found = func.vmap(func.grad(lambda x: rule.apply(rule.apply(x)).sum()))(batch)
    assert_close(found, 4 * batch.cos() * batch.sin().cos())
    assert STACK == []


def test_a_backward_may_return_its_scratch_tensor(batch):
    class Square(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return BUFFER.copy_(x) * x

        @staticmethod
        def backward(ctx, grad):
            return torch.mul(2 * grad, *ctx.saved_tensors, out=BUFFER)

    assert_close(gradients(Square, batch), 2 * batch)


def test_logs_counters_and_settings_are_left_alone(batch):
    log, calls = [], {"forward": 0, "backward": 0}

    class Logged(Function):
        factor = 1

        @staticmethod
        def forward(ctx, x):
            log.append("forward")
            calls["forward"] += 1
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            log.append("backward")
            calls["backward"] += 1
            return Logged.factor * grad

    out = func.vmap(from_function(Logged).apply)(batch.requires_grad_())
    Logged.factor = 3
    out.sum().backward()
    assert_close(batch.grad, torch.full_like(batch, 3))
    assert log == 4 * ["forward"] + 4 * ["backward"] and calls == {"forward": 4, "backward": 4}
