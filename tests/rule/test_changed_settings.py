"""A setting that both `forward` and a derivative read may not change between them."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import gc
import itertools
import logging
import os
import queue
import sys
import types
import warnings
import weakref

import numpy as np
import pytest
import scipy.sparse.linalg
import torch
from torch import func, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchrules
from tests.rule.helpers import FIRST_ORDER, X, backward, compiled, recomputed, rule_with
from torchrules import Rule, RuleError, keep, opaque
from torchrules._rule.reading.places import Entries
from torchrules._rule.reading.settings import Settings


@dataclasses.dataclass
class Config:
    gain: float


HERE = sys.modules[__name__]
GAIN, CONFIG, CURRENT, TENSOR, SCALE = 1.0, Config(1.0), None, torch.tensor(1.0), abs
TABLE, LIST, STACK, ARRAY = {"gain": 1.0}, [1.0], [], np.ones(1)
VARIABLE = contextvars.ContextVar("gain", default=1.0)
KEY, NESTED, PARTIAL = "gain", {"inner": {"gain": 1.0}}, functools.partial(lambda gain: gain, gain=1.0)
MATRIX, POLYNOMIAL = scipy.sparse.eye(1, format="csr"), np.polynomial.Polynomial([1.0])


@functools.cache
def factorised(value):
    return scipy.sparse.linalg.splu(value * scipy.sparse.eye(1, format="csc"))


ROWS, LU, MAPPING = scipy.sparse.eye(1, format="lil"), factorised(1.0), collections.ChainMap({"gain": 1.0})


class Holder:
    gain = 1.0


def assigning(owner, name, make=lambda value: value):
    return lambda value: setattr(owner, name, make(value))


#: How the code reads a number, and how the caller sets it. It is 1 unless it is set.
SETTINGS = {
    "global": (lambda: GAIN, assigning(HERE, "GAIN")),
    "class": (lambda: Holder.gain, assigning(Holder, "gain")),
    "field": (lambda: CONFIG.gain, lambda value: setattr(CONFIG, "gain", value)),
    "new object": (lambda: CONFIG.gain, assigning(HERE, "CONFIG", Config)),
    "context": (
        lambda: CURRENT.gain if CURRENT else 1.0,
        assigning(HERE, "CURRENT", lambda value: Config(value) if value != 1 else None),
    ),
    "key": (lambda: TABLE["gain"], lambda value: TABLE.update(gain=value)),
    "keywords": (lambda: Config(**TABLE).gain, lambda value: TABLE.update(gain=value)),
    "values": (lambda: sum(TABLE.values()), lambda value: TABLE.update(gain=value)),
    "computed key": (lambda: TABLE[KEY], lambda value: TABLE.update(gain=value)),
    "inner table": (lambda: max(NESTED["inner"].values()), lambda value: NESTED["inner"].update(gain=value)),
    "partial": (lambda: PARTIAL(), lambda value: PARTIAL.keywords.update(gain=value)),
    "sparse matrix": (lambda: float(MATRIX.sum()), lambda value: MATRIX.data.fill(value)),
    "polynomial": (lambda: float(POLYNOMIAL(0)), lambda value: POLYNOMIAL.coef.fill(value)),
    "new data": (lambda: float(MATRIX.sum()), assigning(MATRIX, "data", lambda value: np.full(1, value))),
    "rows": (lambda: float(ROWS.sum()), lambda value: ROWS.setdiag([value])),
    "factorisation": (lambda: 1 / float(LU.solve(np.ones(1))[0]), assigning(HERE, "LU", factorised)),
    "mapping": (lambda: MAPPING["gain"], lambda value: MAPPING.update(gain=value)),
    "item": (lambda: LIST[0], lambda value: LIST.__setitem__(0, value)),
    "stack": (
        lambda: STACK[-1] if STACK else 1.0,
        lambda value: STACK.append(value) if value != 1 else STACK.clear(),
    ),
    "context variable": (lambda: VARIABLE.get(), VARIABLE.set),
    "new tensor": (lambda: TENSOR, assigning(HERE, "TENSOR", torch.tensor)),
    "array": (lambda: float(ARRAY[0]), lambda value: ARRAY.fill(value)),
    "environment": (
        lambda: float(os.environ.get("TEST_GAIN", 1)),
        lambda v: os.environ.update(TEST_GAIN=str(v)),
    ),
    "getenv": (lambda: float(os.getenv("TEST_GAIN", 1)), lambda v: os.environ.update(TEST_GAIN=str(v))),
    "function": (lambda: SCALE(1), assigning(HERE, "SCALE", lambda v: abs if v == 1 else lambda _: v)),
}
CHANGED = "from outside, which has changed since its own forward ran"


@pytest.fixture(params=SETTINGS)
def setting(request):
    read, write = SETTINGS[request.param]
    yield read, write
    write(1.0)


def set_during(write, f):
    def run(*args):
        write(2.0)
        out = f(*args)
        write(1.0)
        return out

    return run


DERIVATIVES = {
    "partials": lambda read: {"partials": lambda x: read() * x.cos()},
    "vjp": lambda read: {"vjp": lambda grad, x: grad * read() * x.cos()},
    "jvp": lambda read: {"jvp": lambda tangent, x: tangent * read() * x.cos()},
    "opaque": lambda read: {"vjp": opaque(lambda grad, x: grad * read() * x.cos())},
}
MODES = {
    "backward": backward,
    "func": lambda f: func.grad(lambda x: f(x).sum())(X),
    "vmap": lambda f: backward(torch.vmap(f)),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_a_setting_that_changes_before_backward(setting, derivative, mode):
    read, write = setting
    mark = opaque if derivative == "opaque" else lambda f: f
    rule = rule_with(mark(lambda x: read() * x.sin()), **DERIVATIVES[derivative](read))
    for value in (1.0, 3.0):
        write(value)
        assert_close(MODES[mode](rule.apply), value * X.cos())
        with pytest.raises(RuleError, match=CHANGED):
            MODES[mode](set_during(write, rule.apply))


def test_compiled_code_keeps_the_setting_or_refuses(setting):
    read, write = setting
    rule = rule_with(lambda x: read() * x.sin(), **DERIVATIVES["vjp"](read))
    with contextlib.suppress(RuleError):
        assert_close(backward(set_during(write, compiled(rule.apply, fullgraph=False))), 2 * X.cos())


def test_a_setting_that_is_put_back_in_time(setting):
    read, write = setting
    rule = rule_with(lambda x: read() * x.sin(), **DERIVATIVES["vjp"](read))
    assert_close(backward(lambda x: rule.apply(x) + set_during(write, rule.apply)(x.detach())), X.cos())


def test_a_setting_that_only_the_derivative_reads_is_read_when_it_runs(setting):
    read, write = setting
    rule = rule_with(lambda x: x.sin(), **DERIVATIVES["vjp"](read))
    assert_close(backward(lambda x: (rule.apply(x), write(2.0))[0]), 2 * X.cos())


class Tally:
    calls = 0


def count():
    Tally.calls += 1


HISTORY, BY_NUMBER, OUTBOX, LOGGER = [], {}, queue.Queue(), logging.getLogger(__name__)
ASIDES = {
    "print": lambda: print("ran"),
    "logger": lambda: LOGGER.warning("ran"),
    "count": count,
    "list": lambda: HISTORY.append(1.0),
    "table": lambda: BY_NUMBER.setdefault(len(BY_NUMBER), 1.0),
    "queue": lambda: OUTBOX.put(1),
}


@pytest.mark.parametrize("where", ["forward", "vjp", "both"])
@pytest.mark.parametrize("aside", ASIDES.values(), ids=ASIDES)
def test_a_setting_that_changes_under_a_rule_with_side_effects(setting, aside, where):
    read, write = setting
    first, second = (aside if where in (name, "both") else float for name in ("forward", "vjp"))
    rule = rule_with(
        lambda x: (first(), read() * x.sin())[1], vjp=lambda grad, x: (second(), grad * read() * x.cos())[1]
    )
    for _ in range(2):
        assert_close(backward(lambda x: rule.apply(x) + rule.apply(x)), 2 * X.cos())
        with pytest.raises(RuleError, match=CHANGED):
            backward(set_during(write, rule.apply))


# The other two were objects that the graph does not keep, so the derivative cannot be tried with them.
@pytest.mark.parametrize("setting", sorted(SETTINGS.keys() - {"context", "function"}), indirect=True)
def test_a_setting_that_the_derivative_only_logs(setting):
    (read, write), log = setting, []
    rule = rule_with(
        lambda x: read() * x.sin(), vjp=lambda grad, x: (log.append(read()), 2 * grad * x.cos())[1]
    )
    assert_close(backward(set_during(write, rule.apply)), 2 * X.cos())
    assert log == [1.0]


@pytest.mark.parametrize("setting", ["context", "function"], indirect=True)
def test_a_logged_setting_whose_old_object_is_gone_is_refused(setting):
    (read, write), log = setting, []
    rule = rule_with(lambda x: read() * x.sin(), vjp=lambda grad: (log.append(read()), grad)[1])
    with pytest.raises(RuleError, match=CHANGED):
        backward(set_during(write, rule.apply))
    assert log == [1.0]


def test_a_setting_that_forward_only_logs_is_refused():
    schedule, log = types.SimpleNamespace(weight=1.0), []
    rule = rule_with(
        lambda x: (log.append(schedule.weight), x + 0)[1], vjp=lambda grad: -schedule.weight * grad
    )
    with pytest.raises(RuleError, match=CHANGED):
        backward(lambda x: (rule.apply(x), setattr(schedule, "weight", 2.0))[0])


def test_a_setting_that_an_arguments_code_reads(setting):
    read, write = setting

    class Layer(nn.Linear):
        def forward(self, x):
            return read() * super().forward(x)

    rule = rule_with(lambda m, x: m(x), vjp=lambda grad, m, x: torchrules.vjp(Layer.__call__, m, x)[1](grad))
    layer = Layer(3, 3).double()
    assert_close(backward(lambda x: rule.apply(layer, x)), backward(layer))
    with pytest.raises(RuleError, match=CHANGED):
        backward(set_during(write, lambda x: rule.apply(layer, x)))


class Stashing(Rule):
    @classmethod
    def forward(cls, x):
        cls.peak = float(x.abs().max())
        return x / cls.peak

    @classmethod
    def vjp(cls, grad):
        return grad / cls.peak


def fills(x):
    ARRAY[0] = x.numpy().max()
    return x / ARRAY[0]


def uses_up(grad):
    ARRAY[0] = 1 / ARRAY[0]
    return grad * ARRAY[0]


SOLVER = types.SimpleNamespace(peak=None)


def refactors(x):
    SOLVER.peak = float(x.max())
    return keep(x / SOLVER.peak, solver=SOLVER)


@pytest.mark.parametrize(
    "rule",
    [
        Stashing,
        rule_with(opaque(fills), vjp=opaque(lambda grad: grad / ARRAY[0])),
        rule_with(opaque(fills), vjp=opaque(uses_up)),
        rule_with(opaque(refactors), vjp=opaque(lambda grad, solver: grad / solver.peak)),
    ],
    ids=["number", "buffer", "used up", "residual"],
)
def test_what_the_next_call_has_overwritten(rule, request):
    request.addfinalizer(lambda: ARRAY.fill(1))
    expected = torch.ones_like(X) / (X.abs() + 1).max()
    assert_close(backward(lambda x: rule.apply(x + (X.abs() + 1 - X))), expected)
    assert_close(
        backward(lambda x: checkpoint(rule.apply, x + (X.abs() + 1 - X), use_reentrant=False)), expected
    )
    with pytest.raises(RuleError, match=CHANGED):
        backward(lambda x: rule.apply(x + 9) + rule.apply(x + 20))


class DeviceArray:
    """As much of CuPy's array as shows it for one."""

    __cuda_array_interface__ = None

    def __init__(self, values):
        self.__dlpack__ = lambda **options: values.__dlpack__(**options)

    def __dlpack__(self):
        raise NotImplementedError

    def __dlpack_device__(self):
        return 1, 0


BUFFERS = {
    "op": (lambda t: t, lambda t: t),
    "view": (lambda t: t, lambda t: t[:3]),
    "data": (lambda t: t, lambda t: t.data),
    "array": (lambda t: t, lambda t: torch.from_numpy(t.numpy())),
    "address": (lambda t: t, lambda t: torch.empty(0).double().set_(t.untyped_storage())),
    "device array": (lambda t: DeviceArray(np.zeros(3)), torch.from_dlpack),
}


@pytest.mark.parametrize("mark", [opaque, lambda f: f], ids=["opaque", "watched"])
@pytest.mark.parametrize("way", BUFFERS)
def test_a_buffer_that_the_next_call_has_filled(way, mark):
    make, opened = BUFFERS[way]
    buffer = make(torch.zeros_like(X))

    def rule_that(vjp):
        return rule_with(mark(lambda x: (opened(buffer).copy_(x.cos()), x.sin())[1]), vjp=mark(vjp)).apply

    reads = rule_that(lambda grad: grad * opened(buffer))
    assert_close(backward(reads), X.cos())
    assert_close(backward(lambda x: checkpoint(reads, x, use_reentrant=False)), X.cos())
    with pytest.raises(RuleError, match=CHANGED):
        backward(lambda x: reads(reads(x)))
    refills = rule_that(lambda grad, x: grad * opened(buffer).copy_(x.cos()))
    ignores = rule_that(lambda grad, x: grad * x.cos())
    for f in (refills, ignores):
        assert_close(backward(lambda x, f=f: f(f(x))), backward(lambda x: x.sin().sin()))


def chained(forward, vjp):
    rule = rule_with(lambda x, *, i: (forward(x, i), x.sin())[1], vjp=vjp)
    return lambda x: rule.apply(rule.apply(x, i=0), i=1)


@pytest.mark.parametrize("fill", ["view", "item", "out"])
def test_each_layer_has_a_row_of_one_buffer(fill):
    rows = torch.zeros(2, 3).double()
    forward = {
        "view": lambda x, i: rows[i].copy_(x.cos()),
        "item": lambda x, i: rows.__setitem__(i, x.cos()),
        "out": lambda x, i: torch.cos(x, out=rows[i]),
    }[fill]
    assert_close(
        backward(chained(forward, lambda grad, i: grad * rows[i])), backward(lambda x: x.sin().sin())
    )
    with pytest.raises(RuleError, match=CHANGED):
        backward(chained(lambda x, i: forward(x, 0), lambda grad: grad * rows[0]))


def test_a_derivative_that_changes_the_buffer_too():
    work = torch.zeros_like(X)
    with pytest.raises(RuleError, match=CHANGED):
        backward(chained(lambda x, i: work.copy_(x.cos()), lambda grad: work.mul_(grad).clone()))
    counts = chained(lambda x, i: work.add_(1), lambda grad, x: (work.add_(1), grad * x.cos())[1])
    scratch = chained(lambda x, i: work.copy_(x), lambda grad, x: torch.cos(x, out=work).mul_(grad))
    for f in (counts, scratch):
        assert_close(backward(f), backward(lambda x: x.sin().sin()))


SCRATCH_WRITES = {
    "addmv": lambda work, value: work.addmv_(value.diag(), torch.ones_like(value), beta=0),
    "index_copy": lambda work, value: work.index_copy_(0, torch.arange(3), value),
    "scatter": lambda work, value: work.scatter_(0, torch.arange(3), value),
    "data": lambda work, value: work.data.copy_(value),
    "array": lambda work, value: np.copyto(work.numpy(), value.numpy()),
    "freed": lambda work, value: (work.untyped_storage().resize_(24), work.copy_(value)),
}


@pytest.mark.parametrize("mode", ["backward", "jacrev", "jacfwd", "vmap(grad)"])
@pytest.mark.parametrize("way", SCRATCH_WRITES)
def test_scratch_space_that_the_derivative_writes_before_it_reads(way, mode):
    work = torch.zeros_like(X)

    def through(value):
        SCRATCH_WRITES[way](work, value.expand(3))
        result = work[: value.numel()].reshape(value.shape).clone()
        if way == "freed":
            work.untyped_storage().resize_(0)
        return result

    f = rule_with(
        opaque(lambda x: through(x).sin()), vjp=opaque(lambda grad, x: grad * through(x.cos()))
    ).apply
    for _ in range(2):
        assert_close(FIRST_ORDER[mode](lambda x: f(f(x))), backward(lambda x: x.sin().sin()))


@pytest.mark.parametrize("order", list(itertools.permutations([(True, True), (False, False), (True, False)])))
@pytest.mark.parametrize("way", ["op", "array"])
def test_a_workspace_is_checked_whatever_earlier_calls_did_with_it(way, order):
    work = torch.zeros_like(X)

    def vjp(grad, x, reuse):
        held = work if way == "op" else torch.from_numpy(work.numpy())
        return grad * (held if reuse else held.copy_(x.cos()))

    rule = rule_with(opaque(lambda x, *, reuse: (work.copy_(x.cos()), x.sin())[1]), vjp=opaque(vjp))
    for first, second in order:
        out = rule.apply(rule.apply(x := X.clone().requires_grad_(), reuse=first), reuse=second).sum()
        if first:
            with pytest.raises(RuleError, match=CHANGED):
                out.backward()
        else:
            assert_close(torch.autograd.grad(out, x)[0], backward(lambda x: x.sin().sin()))


def test_scratch_space_that_each_layer_fills_with_the_same_zeros():
    work = torch.zeros_like(X)

    def through(value):
        work.numpy()[:] = value.numpy()
        return work.clone()

    f = rule_with(
        opaque(lambda x: through(x).sin()), vjp=opaque(lambda grad, x: through(grad) * x.cos())
    ).apply
    assert not backward(lambda x: 0 * f(f(f(x)))).any()


def test_constants_beside_scratch_space_and_a_table_that_is_resized():
    arena, table = torch.ones(6).double(), torch.ones(1).double()

    def forward(x, i):
        arena[3:].copy_(x)
        table.resize_(2 + i).fill_(1)

    f = chained(forward, lambda grad, x: grad * x.cos() * arena[:3] * table[0])
    assert_close(backward(f), backward(lambda x: x.sin().sin()))


@pytest.mark.parametrize("read", [lambda scale: scale.item(), lambda scale: (2 * scale).item() / 2, float])
def test_a_buffer_that_is_read_as_a_number(read):
    scale = torch.ones(()).double()
    with pytest.raises(RuleError, match=CHANGED):
        backward(chained(lambda x, i: scale.copy_(x.max()), lambda grad: grad * read(scale)))


def test_a_warning_that_both_methods_give_once():
    seen = set()

    def warn_once(key):
        if key not in seen:
            seen.add(key)
            warnings.warn(key, stacklevel=1)

    f = chained(
        lambda x, i: warn_once(f"layer {i}"), lambda grad, x: (warn_once("layer 0"), grad * x.cos())[1]
    )
    with pytest.warns(UserWarning, match="layer") as given:
        assert_close(backward(f), backward(lambda x: x.sin().sin()))
    assert len(given) == 2


@pytest.mark.parametrize("pool", ["lru_cache", "cache", "dict"])
def test_a_buffer_that_the_first_call_allocates(pool):
    def new(size):
        return torch.empty(size, dtype=X.dtype)

    table = {}
    get = getattr(functools, pool)(new) if pool != "dict" else lambda size: table.setdefault(size, new(size))
    f = chained(lambda x, i: get(len(x)).copy_(x.cos()), lambda grad: grad * get(len(grad)))
    for _ in range(2):
        with pytest.raises(RuleError, match=CHANGED):
            backward(f)


def test_a_history_that_later_calls_extend():
    history = []

    def forward(x, i):
        history.append(x.cos())

    expected = backward(lambda x: x.sin().sin())
    assert_close(backward(chained(forward, lambda grad, i: grad * history[i])), expected)
    assert_close(backward(chained(forward, lambda grad: grad * history.pop())), expected)
    with pytest.raises(RuleError, match=CHANGED):
        backward(chained(forward, lambda grad: grad * history[-1]))


def test_a_setting_that_only_a_side_gradient_depends_on(setting):
    (read, write), w = setting, nn.Parameter(X.clone())
    w.main_grad = torch.zeros_like(X)
    rule = rule_with(lambda w: w * read(), vjp=lambda grad, w: (w.main_grad.add_(grad * read()), 0)[1])
    rule.apply(w).sum().backward()
    assert w.main_grad.tolist() == [1, 1, 1]
    with pytest.raises(RuleError, match=CHANGED):
        set_during(write, rule.apply)(w).sum().backward()


def test_a_device_array_that_is_a_residual():
    buffer = DeviceArray(np.zeros(3))

    def forward(x):
        torch.from_dlpack(buffer).copy_(x.cos())
        return keep(x.sin(), slope=buffer)

    f = rule_with(opaque(forward), vjp=opaque(lambda grad, slope: grad * torch.from_dlpack(slope))).apply
    assert_close(backward(f), X.cos())
    with pytest.raises(RuleError, match=CHANGED):
        backward(lambda x: f(f(x)))


@pytest.mark.parametrize("make", [float, torch.tensor])
def test_an_attribute_of_a_tensor(make):
    rule, w = rule_with(lambda w: w * w.gain, vjp=lambda grad, w: grad * w.gain), nn.Parameter(X.clone())
    w.gain = make(2.0)
    first, second = rule.apply(w), rule.apply(w)
    assert_close(torch.autograd.grad(first.sum(), w)[0], torch.full_like(X, 2))
    w.gain = make(3.0)
    with pytest.raises(RuleError, match="reads `gain` from outside"):
        second.sum().backward()


def test_an_attribute_that_forward_gives_a_tensor():
    def forward(w, *, gain):
        w.gain = gain
        return w * gain

    rule, w = rule_with(forward, vjp=lambda grad, w: grad * w.gain), nn.Parameter(X.clone())
    first, _ = rule.apply(w, gain=2.0), rule.apply(w, gain=3.0)
    with pytest.raises(RuleError, match="reads `gain` from outside"):
        first.sum().backward()


def test_a_table_that_grows():
    cache = {"table": torch.zeros(0)}

    def table(size):
        if len(cache["table"]) < size:
            cache["table"] = torch.arange(size).double()
        return cache["table"][:size]

    rule = rule_with(lambda x: x * table(len(x)), vjp=lambda grad: grad * table(len(grad)))
    assert backward(lambda x: rule.apply(x[:2]).sum() + rule.apply(x).sum()).tolist() == [0, 2, 2]


def test_a_workspace_that_both_directions_fill():
    work = np.zeros(3)

    def forward(x):
        return torch.tensor(np.sin(x.numpy(), out=work))

    def vjp(grad, x):
        return grad * torch.tensor(np.cos(x.numpy(), out=work))

    rule = rule_with(opaque(forward), vjp=opaque(vjp))
    assert_close(backward(lambda x: rule.apply(rule.apply(x))), backward(lambda x: x.sin().sin()))


def test_noise_in_the_derivative_is_drawn_once():
    generator, step = torch.Generator(), {"step": 0}

    def vjp(grad):
        assert step["step"] >= 0
        return grad * torch.rand(3, generator=generator) * torch.rand(3)

    rule = rule_with(lambda x: x + 0 * step["step"], vjp=vjp)
    found = []
    for increment in (0, 1):
        generator.manual_seed(0), torch.manual_seed(0)
        gradient = backward(lambda x, by=increment: (rule.apply(x), step.update(step=step["step"] + by))[0])
        found.append((gradient, generator.get_state(), torch.get_rng_state()))
    assert_close(*found)


def test_a_graph_does_not_hold_the_object_that_a_setting_was_read_from():
    global CONFIG
    rule = rule_with(lambda x: x * getattr(CONFIG, "gain", 0), vjp=lambda grad: grad * CONFIG.gain)
    old = weakref.ref(CONFIG := Config(1.0))
    out = rule.apply(X.clone().requires_grad_())
    CONFIG = Config(1.0)
    backward(rule.apply)
    gc.collect()
    assert old() is None
    out.sum().backward()


@pytest.mark.parametrize("outlet", ["queue", "print", "logger", "optimizer"])
def test_a_derivative_with_side_effects_has_them_once(outlet, capsys, caplog):
    state, deferred, w = types.SimpleNamespace(step=0), queue.Queue(), nn.Parameter(torch.zeros(()))
    optimizer, w.grad = torch.optim.SGD([w], lr=1), torch.ones(())
    act, count = {
        "queue": (lambda: deferred.put(state.step), deferred.qsize),
        "print": (lambda: print(state.step), lambda: len(capsys.readouterr().out.split())),
        "logger": (lambda: LOGGER.warning(state.step), lambda: len(caplog.records)),
        "optimizer": (lambda: state.step and optimizer.step(), lambda: -w),
    }[outlet]
    rule = rule_with(lambda x: x + 0 * state.step, vjp=lambda grad: (act(), grad)[1])
    can_be_muted = outlet in ("print", "logger")
    with contextlib.nullcontext() if can_be_muted else pytest.raises(RuleError, match=CHANGED):
        backward(lambda x: (rule.apply(x), setattr(state, "step", 1))[0])
    assert count() == 1
    print("heard")
    assert capsys.readouterr().out == "heard\n"


def test_a_stash_for_each_microbatch():
    stash, current = {}, types.SimpleNamespace()

    def forward(x):
        stash[current.number] = x.cos()
        return x.sin()

    rule, x = (
        rule_with(forward, vjp=lambda grad: grad * stash.pop(current.number)),
        X.clone().requires_grad_(),
    )
    outs = [rule.apply(x + current.number) for current.number in range(3)]
    for current.number in range(3):
        assert_close(torch.autograd.grad(outs[current.number].sum(), x)[0], (X + current.number).cos())


def test_a_graph_does_not_hold_a_tensor_that_was_a_setting():
    table = {"mask": torch.ones(3)}
    rule = rule_with(lambda x: x * len(table["mask"]), vjp=lambda grad: grad * len(table["mask"]))
    out, old = rule.apply(X.clone().requires_grad_()), weakref.ref(table["mask"])
    table["mask"] = torch.ones(3)
    rule.apply(X)
    assert old() is None and out.requires_grad


def test_a_key_that_only_the_derivative_reads_may_change():
    table = {"inner": {"gain": 2.0, "damping": 1.0}}
    rule = rule_with(
        lambda x: table["inner"]["gain"] * x,
        vjp=lambda grad: grad * table["inner"].get("gain") * table["inner"]["damping"],
    )
    x = X.clone().requires_grad_()
    out = rule.apply(x).sum()
    table["inner"]["damping"] = 0.25
    assert_close(torch.autograd.grad(out, x)[0], torch.full_like(X, 0.5))


def test_an_attribute_that_the_code_does_not_name_may_change():
    w, sent = nn.Parameter(X.clone()), queue.Queue()
    w.gain, w.status = 2.0, "gathered"
    rule = rule_with(lambda w: w.gain * w, vjp=lambda grad, w: sent.put(1) or w.gain * grad)
    out = rule.apply(w).sum()
    w.status = "released"
    assert_close(torch.autograd.grad(out, w)[0], torch.full_like(X, 2))


def test_tables_that_hold_each_other():
    first = {"gain": 1.0}
    first["other"] = {"other": first}
    rule = rule_with(lambda x: first["other"]["other"]["gain"] * x, vjp=lambda grad: first["gain"] * grad)
    x = X.clone().requires_grad_()
    out = rule.apply(x).sum()
    first["unread"] = 2.0
    assert_close(torch.autograd.grad(out, x)[0], torch.ones_like(X))


@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["closed", "opaque"])
@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: {"gain": 2.0}, lambda c: c["gain"], lambda c: c.update(gain=3.0)),
        (lambda: {"own": [2.0]}, lambda c: c["own"][0], lambda c: c["own"].insert(0, 3.0)),
        (lambda: Config(2.0), lambda c: c.gain, lambda c: setattr(c, "gain", 3.0)),
    ],
    ids=["dict", "nested", "object"],
)
def test_an_argument_that_is_kept_by_reference(mark, make, read, change):
    rule = rule_with(
        mark(lambda x, *, config: keep(x * read(config), kept=config)),
        vjp=lambda grad, kept: grad * read(kept),
    )
    x, config = X.clone().requires_grad_(), make()
    out = rule.apply(x, config=config).sum()
    assert_close(torch.autograd.grad(out, x, retain_graph=True)[0], torch.full_like(X, 2))
    change(config)
    with pytest.raises(RuleError, match="has changed since its own forward ran"):
        out.backward()


def test_a_kept_argument_that_the_next_call_assigns_to():
    def forward(x, *, solver):
        solver.slope = 2 * x.numpy()
        return keep(x * x, own=solver)

    rule = rule_with(opaque(forward), vjp=opaque(lambda grad, own: grad * torch.as_tensor(own.slope)))
    solver = types.SimpleNamespace()
    for _ in range(2):
        assert_close(backward(lambda x: rule.apply(x, solver=solver)), 2 * X)
    with pytest.raises(RuleError, match="reads `slope` from outside"):
        backward(lambda x: rule.apply(x, solver=solver) + rule.apply(3 * x, solver=solver))


def test_a_kept_view_of_an_arguments_array():
    rule = rule_with(
        opaque(lambda x, *, matrix: keep(torch.as_tensor(matrix @ x.numpy()), flipped=matrix.T)),
        vjp=opaque(lambda grad, flipped: torch.as_tensor(flipped @ grad.numpy())),
    )
    x, matrix = X.clone().requires_grad_(), scipy.sparse.eye(3, format="csr")
    out = rule.apply(x, matrix=matrix).sum()
    assert_close(torch.autograd.grad(out, x, retain_graph=True)[0], torch.ones_like(X))
    matrix *= 3
    with pytest.raises(RuleError, match="reads an array from outside"):
        out.backward()


class Trainer:
    scale = None


INDIRECT = {
    "weak reference": (weakref.ref, lambda reference: reference().scale),
    "read-only mapping": (lambda each: types.MappingProxyType(vars(each)), lambda table: table["scale"]),
    "view": (lambda each: vars(each).values(), sum),
}


@pytest.mark.parametrize(("refer", "read"), INDIRECT.values(), ids=INDIRECT)
def test_a_setting_behind_a_reference_is_checked(refer, read):
    rule = rule_with(lambda x, *, to: x * read(to), vjp=lambda grad, to: grad * read(to))
    trainer, x = Trainer(), X.clone().requires_grad_()
    trainer.scale = 2.0
    out = rule.apply(x, to=refer(trainer)).sum()
    assert_close(torch.autograd.grad(out, x, retain_graph=True)[0], torch.full_like(X, 2))
    trainer.scale = 3.0
    with pytest.raises(RuleError, match="has changed since its own forward"):
        out.backward()


def test_an_attribute_of_a_captured_tensor_is_a_setting():
    table = torch.ones_like(X)
    table.scale = 2.0
    rule = rule_with(lambda x: x * table * table.scale, partials=lambda: table * table.scale)
    out = rule.apply(X.clone().requires_grad_()).sum()
    table.scale = 3.0
    with pytest.raises(RuleError, match="`scale` from outside"):
        out.backward()


def test_a_new_object_with_an_old_ones_id_is_not_taken_for_it():
    first, second = {"k": 1.0}, {"k": 2.0}
    settings = Settings([(Entries(each, each), dict(each)) for each in (first, second)], ())
    first["k"], second["k"] = 2.0, 1.0  # As if each had been made anew, at the other's address.
    assert not list(settings.changes([(Entries(each, each), dict(each)) for each in (second, first)]))


@pytest.mark.parametrize("style", ["vjp", "partials", "opaque", "module"])
def test_a_variable_of_the_enclosing_function_is_a_setting(style):
    class Step(nn.Module):
        def forward(self, x):
            return x * dt

    apply = {
        "vjp": rule_with(lambda x: x * dt, vjp=lambda grad: grad * dt).apply,
        "partials": rule_with(lambda x: x * dt, partials=lambda: dt).apply,
        "opaque": rule_with(opaque(lambda x: x * dt), vjp=opaque(lambda grad: grad * dt)).apply,
        "module": functools.partial(rule_with(lambda f, x: f(x), vjp=recomputed).apply, Step()),
    }[style]
    dt = 2.0
    out = apply(x := X.clone().requires_grad_()).sum()
    assert_close(torch.autograd.grad(out, x, retain_graph=True)[0], torch.full_like(X, 2))
    dt = 3.0
    with pytest.raises(RuleError, match="reads `dt` from outside"):
        out.backward()


def test_a_local_variable_of_the_same_name_hides_no_setting():
    config = types.SimpleNamespace(scale=2.0)

    def forward(x):
        scale = config.scale
        return torch.stack(list(map(lambda row: row * scale, x)))  # noqa: C417

    out = rule_with(forward, partials=lambda: config.scale).apply(X.clone().requires_grad_()).sum()
    config.scale = 3.0
    with pytest.raises(RuleError, match="reads `scale` from outside"):
        out.backward()


@pytest.mark.parametrize("make", [torch.rand, torch.ones])
def test_a_cache_that_is_filled_anew_must_give_the_same(make):
    mask = functools.cache(lambda size: make(size, dtype=X.dtype))
    rule = rule_with(lambda x: x * mask(3), vjp=lambda grad: grad * mask(3))
    first = rule.apply(x := X.clone().requires_grad_())
    mask.cache_clear()
    with (
        pytest.raises(RuleError, match="a cached result") if make is torch.rand else contextlib.nullcontext()
    ):
        assert_close(torch.autograd.grad(rule.apply(first).sum(), x)[0], torch.ones_like(X))


Schedule = collections.namedtuple("Schedule", "scale step")
REBOUND = {
    "named tuple": (lambda scale, step: Schedule(scale, step), lambda held: held.scale),
    "tuple of tensors": (lambda scale, step: (SCALES[scale], step), lambda held: held[0]),
    "partial": (lambda scale, step: functools.partial(abs, scale), lambda held: held()),
    "default": (lambda scale, step: lambda k=scale: k + 0 * step, lambda held: held()),
    "frozen set": (lambda scale, step: frozenset([scale]), max),
    "slice": (lambda scale, step: slice(int(scale)), lambda held: len("abc"[held])),
    "tensor's method": (lambda scale, step: SCALES[scale].clone, lambda held: held()),
    "distribution": (lambda scale, step: torch.distributions.Poisson(SCALES[scale]), lambda held: held.mean),
}
SCALES = {2.0: torch.tensor(2.0), 3.0: torch.tensor(3.0)}


@pytest.mark.parametrize(("make", "read"), REBOUND.values(), ids=REBOUND)
def test_a_setting_in_a_value_that_is_made_anew_is_checked(make, read):
    held = make(2.0, 0)
    rule = rule_with(lambda x: x * read(held), vjp=lambda grad: grad * read(held))
    out = rule.apply(x := X.clone().requires_grad_()).sum()
    held = make(2.0, 1)
    assert_close(torch.autograd.grad(out, x, retain_graph=True)[0], torch.full_like(X, 2))
    held = make(3.0, 1)
    with pytest.raises(RuleError, match="has changed since its own forward"):
        out.backward()


def logging_forward(x):
    logging.getLogger("mine").debug("forward")
    return x * CONFIG.gain


def storing_forward(x):
    CONFIG.gain = float(len(x))
    return x * CONFIG.gain


@pytest.mark.parametrize(
    "members",
    [
        {"forward": logging_forward, "partials": lambda: CONFIG.gain},
        {
            "forward": opaque(lambda x: torch.from_numpy(x.numpy() * CONFIG.gain)),
            "partials": lambda: CONFIG.gain,
        },
        {"forward": lambda x: x * CONFIG.gain, "vjp": opaque(lambda grad: grad * CONFIG.gain)},
        {"forward": lambda x: x * CONFIG.gain, "vjp": lambda grad: logging_forward(grad)},
        {"forward": opaque(storing_forward), "partials": lambda: CONFIG.gain},
    ],
    ids=["forward logs", "opaque forward", "opaque derivative", "derivative logs", "forward stores"],
)
def test_a_compiled_derivative_that_runs_as_python_is_checked(members, monkeypatch):
    monkeypatch.setattr(CONFIG, "gain", 3.0)
    run, x = compiled(rule_with(**members).apply), X.clone().requires_grad_()
    assert backward(run).tolist() == [3] * 3
    out = run(x)
    CONFIG.gain = 5.0
    with pytest.raises(RuleError, match="reads `gain` from outside"):
        out.sum().backward()


def test_a_schedule_is_never_wrong_once_its_rule_stops_fusing(monkeypatch):
    monkeypatch.setattr(CONFIG, "gain", 1.0)
    run = compiled(rule_with(lambda x: x * CONFIG.gain, partials=lambda: CONFIG.gain).apply)
    slopes = []
    with pytest.raises(RuleError, match="reads `gain` from outside"):
        for _ in range(7):
            out = run(x := torch.ones((), requires_grad=True))
            CONFIG.gain += 1
            slopes.append(torch.autograd.grad(out, x)[0].item())
    assert slopes == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "line",
    [
        "import settings_kit.values as values",
        "from settings_kit import values",
        "from . import values",
        "from importlib import import_module; values = import_module('settings_kit.values')",
    ],
)
def test_a_setting_in_a_module_that_a_method_imports(line, monkeypatch):
    names = ("settings_kit", "settings_kit.values", "settings_kit.code")
    kit, values, code = modules = list(map(types.ModuleType, names))
    for module in modules:
        monkeypatch.setitem(sys.modules, module.__name__, module)
    kit.__path__, kit.values, values.gain, code.__package__ = [], values, 2.0, "settings_kit"
    exec(f"def scaled(x):\n    {line}\n    return x * values.gain", vars(code))
    x = X.clone().requires_grad_()
    out = rule_with(code.scaled, vjp=lambda grad: code.scaled(grad)).apply(x)
    values.gain = 5.0
    with pytest.raises(RuleError, match="`gain` from outside"):
        out.sum().backward()


class Preferences:
    pass


class ByNew:
    instance = None

    def __new__(cls):
        cls.instance = cls.instance or super().__new__(cls)
        return cls.instance


class Once(type):
    made = {}

    def __call__(cls):
        return Once.made.setdefault(cls, super().__call__())


class ByMetaclass(metaclass=Once):
    pass


@pytest.mark.parametrize("is_changed", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda: functools.cache(lambda: Preferences()),
        lambda: functools.lru_cache(lambda: Preferences()),
        lambda: functools.lru_cache(lambda: types.SimpleNamespace()),
        lambda: ByNew,
        lambda: ByMetaclass,
    ],
)
def test_a_setting_behind_a_getter(make, is_changed):
    get = make()
    rule = rule_with(lambda x: x * get().gain, vjp=lambda grad: grad * get().gain)
    for _ in range(2):
        get().gain, x = 2.0, X.clone().requires_grad_()
        out = rule.apply(x)
        get().gain = 9.0 if is_changed else 2.0
        if is_changed:
            with pytest.raises(RuleError, match="`gain` from outside"):
                out.sum().backward()
        else:
            assert_close(torch.autograd.grad(out.sum(), x)[0], torch.full_like(X, 2))


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache])
def test_a_setting_in_a_dict_that_forward_was_the_first_to_load(cache):
    load = cache(lambda name: {"gain": 2.0})
    rule = rule_with(lambda x: x * load("a")["gain"], vjp=lambda grad: grad * load("a")["gain"])
    out = rule.apply(X.clone().requires_grad_())
    load("a")["gain"] = 9.0
    with pytest.raises(RuleError, match="`gain` from outside"):
        out.sum().backward()


def test_a_second_run_is_compared_though_its_result_lives_in_a_buffer():
    table, buffer = {"gain": 2.0}, torch.zeros_like(X)
    rule = rule_with(lambda x: x * table["gain"], vjp=lambda grad: torch.mul(grad, table["gain"], out=buffer))
    out = rule.apply(X.clone().requires_grad_())
    table["gain"] = 9.0
    with pytest.raises(RuleError, match="`gain` from outside"):
        out.sum().backward()


def test_a_tensor_in_a_dict_that_a_cache_has_dropped():
    counts = iter([2.0, 3.0, 4.0, 5.0, 6.0])
    load = functools.lru_cache(maxsize=1)(lambda name: {"mask": next(counts) * X})
    rule = rule_with(lambda x: x * load("a")["mask"], vjp=lambda grad: grad * load("a")["mask"])
    load("a")
    out = rule.apply(X.clone().requires_grad_())
    load("b")
    with pytest.raises(RuleError, match="has changed since its own forward ran"):
        out.sum().backward()
