"""A write takes effect once for each call or is refused, wherever it goes and whoever makes it."""

import collections
import functools
import types

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.conftest import IS_OLDEST_TORCH
from tests.rule.helpers import FIRST_ORDER, UNPROVABLE, X, backward, compiled, rule_with
from torchrules import Rule, RuleError, from_function, keep, opaque

STATE = types.SimpleNamespace()
COUNT = 0

IN_PLACE = {
    "add_": lambda t: t.add_(1),
    "operator": lambda t: t.__iadd__(1),
    "data": lambda t: t.data.add_(1),
    "view": lambda t: t[:].add_(1),
    "view of data": lambda t: t.data[:].add_(1),
    "copy_": lambda t: t.copy_(t + 1),
    "out": lambda t: torch.add(t, 1, out=t),
    "foreach": lambda t: torch._foreach_add_([t], 1),
}
WRITES = pytest.mark.parametrize("write", IN_PLACE.values(), ids=IN_PLACE)


def counting(write, count):
    def forward(x):
        write(count)
        return keep(x * count, scale=count.clone())

    return rule_with(forward, vjp=lambda grad, scale: grad * scale)


@pytest.mark.parametrize("fullgraph", [False, True])
@WRITES
def test_compiling_does_not_repeat_a_write_to_a_captured_tensor(write, fullgraph):
    count = torch.zeros(1)
    f = compiled(counting(write, count).apply, fullgraph=fullgraph)
    assert [backward(f)[0].item() for _ in range(3)] == [1, 2, 3]
    assert count == 3


def bump_global():
    global COUNT
    COUNT += 1


SHARED = {
    "tensor": (lambda: STATE.tensor.add_(1), lambda: STATE.tensor),
    "view of data": (lambda: STATE.tensor.data[:].add_(1), lambda: STATE.tensor),
    "attribute": (lambda: setattr(STATE, "number", STATE.number + 1), lambda: STATE.number),
    "item": (lambda: STATE.table.update(n=STATE.table["n"] + 1), lambda: STATE.table["n"]),
    "length": (lambda: STATE.log.append(None), lambda: len(STATE.log)),
    "global": (bump_global, lambda: COUNT),
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", SHARED)
def test_compiled_code_never_reads_what_a_rule_has_yet_to_write(name, backend, monkeypatch):
    vars(STATE).update(tensor=torch.zeros(1), number=0, table={"n": 0}, log=[], other=2)
    monkeypatch.setitem(globals(), "COUNT", 0)
    write, read = SHARED[name]
    rule = rule_with(lambda x: (write(), x * STATE.other / 2)[1], partials=lambda: 1)
    f = compiled(lambda x: rule.apply(x) * read(), backend, fullgraph=False)
    assert [backward(f)[0].item() for _ in range(3)] == [1, 2, 3]
    assert backward(compiled(lambda x: rule.apply(x) * STATE.other, backend))[0] == 2
    assert read() == 4
    with pytest.raises(RuleError, match="this compiled function uses too"):
        backward(compiled(lambda x: rule.apply(x) * read(), backend))


def test_an_opaque_forward_that_starts_to_write_what_compiled_code_reads():
    calls, scale = [], 1

    @opaque
    def forward(x):
        nonlocal scale
        calls.append(None)
        scale += len(calls) > 2
        return x * 1

    rule = rule_with(forward, partials=lambda: 1)
    f = torch.compile(lambda x: rule.apply(x) * scale, backend="aot_eager")
    assert [backward(f)[0].item() for _ in range(2)] == [1, 1]
    with pytest.raises(RuleError, match="this compiled function uses too"):
        backward(f)


def labelling(x, w):
    w.label = 7.0
    return x * w


@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["traceable", "opaque"])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_an_attribute_that_a_compiled_forward_gives_a_tensor(fullgraph, mark):
    rule = rule_with(mark(lambda x, w: labelling(x, w)), partials=lambda x, w: (w, x))
    weight = nn.Parameter(X.clone())
    f = compiled(lambda x: rule.apply(x, weight), fullgraph=fullgraph)
    if fullgraph or mark is opaque:
        with pytest.raises(RuleError, match=r"`w\.label`.*would be lost"):
            backward(f)
    else:
        assert_close((backward(f), weight.label), (X, 7.0))


def test_an_attribute_that_a_compiled_derivative_gives_a_tensor():
    rule = rule_with(lambda x, w: x * w, vjp=lambda grad, x, w: (labelling(grad, w), grad * x))
    weight = nn.Parameter(X.clone())
    with pytest.raises(RuleError, match=r"`w\.label`.*would be lost"):
        backward(compiled(lambda x: rule.apply(x, weight)))


def test_backward_inside_a_derivative_may_not_drop_what_it_accumulates():
    def vjp(grad, layer, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            layer(x).backward(grad)
        return 0, x.grad

    rule, layer = rule_with(lambda layer, x: layer(x), vjp=vjp), nn.Linear(3, 3).double()
    with pytest.raises(RuleError, match=r"`layer\.weight\.grad`.*would be lost"):
        rule.apply(layer, X.clone().requires_grad_()).sum().backward()
    assert layer.weight.grad is None


def test_backward_inside_a_derivative_that_returns_what_it_accumulates():
    def vjp(grad, x, w):
        with torch.enable_grad():
            (x * w).backward(grad)
        return x.grad, w.grad

    weight, x = nn.Parameter(X + 1), X.clone().requires_grad_()
    rule_with(lambda x, w: x * w, vjp=vjp).apply(x, weight).sum().backward()
    assert_close((x.grad, weight.grad), (X + 1, X))


def function_with(forward, backward):
    return type("Mine", (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)})


KEEPING = {
    "attribute": (lambda ctx, t: setattr(ctx, "held", t), lambda ctx: ctx.held),
    "saved": (lambda ctx, t: ctx.save_for_backward(t), lambda ctx: ctx.saved_tensors[0]),
    "view": (lambda ctx, t: setattr(ctx, "held", t[:]), lambda ctx: ctx.held),
    "tuple": (lambda ctx, t: setattr(ctx, "held", (1, [t])), lambda ctx: ctx.held[1][0]),
}


def writing_in_backward(keeping, write=lambda t, grad: t.data.add_(grad)):
    put, get = KEEPING[keeping]

    def forward(ctx, x, held=None):
        put(ctx, STATE.tensor if held is None else held)
        return x * 2

    def backward(ctx, grad):
        write(get(ctx), grad)
        return grad * 2, None

    return function_with(forward, backward)


@pytest.mark.parametrize("held", ["buffer", "parameter", "global"])
@pytest.mark.parametrize("keeping", KEEPING)
def test_a_converted_backward_writes_to_the_callers_tensor(keeping, held):
    def after(apply):
        STATE.tensor = torch.zeros_like(X).requires_grad_(held == "parameter")
        out = apply(X.clone().requires_grad_(), None if held == "global" else STATE.tensor)
        for _ in range(2):
            out.backward(X, retain_graph=True)
        return STATE.tensor

    function = writing_in_backward(keeping)
    assert_close((after(from_function(function).apply), after(function.apply)), (2 * X, 2 * X))


@pytest.mark.parametrize("mode", ["forward_ad", "jacfwd"])
def test_deriving_forward_mode_writes_nothing_to_the_callers_tensor(mode):
    buffer, rule = torch.zeros_like(X), from_function(writing_in_backward("attribute"))
    assert FIRST_ORDER[mode](lambda x: rule.apply(x, buffer)).tolist() == [2, 2, 2]
    assert not buffer.any()


@pytest.mark.parametrize("write", [lambda t, grad: t.copy_(grad), lambda t, grad: t.data.copy_(grad)])
def test_a_converted_backward_that_writes_in_compiled_code_is_refused(write):
    buffer, rule = torch.zeros_like(X), from_function(writing_in_backward("attribute", write))
    with pytest.raises(RuleError, match="works in place"):
        backward(compiled(lambda x: rule.apply(x, buffer)))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("needs_gradient", [False, True])
@WRITES
def test_a_converted_forward_writes_to_the_callers_tensor(write, needs_gradient, is_compiled):
    def forward(ctx, x, w):
        write(w)
        ctx.scale = w.clone()
        return x * w

    rule = from_function(function_with(forward, lambda ctx, grad: (grad * ctx.scale, None)))
    weight = torch.zeros(1).requires_grad_(needs_gradient)
    f = (lambda f: compiled(f, fullgraph=False) if is_compiled else f)(lambda x: rule.apply(x, weight))
    assert [backward(f)[0].item() for _ in range(3)] == [1, 2, 3]
    assert weight == 3


def test_a_converted_function_that_marks_its_input_dirty_breaks_the_graph():
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    rule = from_function(function_with(forward, lambda ctx, grad: grad * 10))

    def f(x):
        y = x * 1
        rule.apply(y)
        return y

    assert_close(
        (compiled(f, fullgraph=False)(X), backward(compiled(f, fullgraph=False))), (2 * X, X * 0 + 10)
    )
    with pytest.raises(RuleError, match="works in place"):
        compiled(f)(X)


class Cached(Rule):
    @staticmethod
    def forward(x, *, cache):
        if "scale" not in cache:
            cache["scale"] = torch.full((3,), 2.0)
        return x * cache["scale"]

    @staticmethod
    def vjp(grad, cache):
        return grad * cache["scale"]


class CachedAndKept(Cached):
    @staticmethod
    def forward(x, *, cache):
        scale = cache.setdefault("scale", torch.full((3,), 2.0))
        return keep(x * scale, scale=scale)

    @staticmethod
    def vjp(grad, scale):
        return grad * scale


class Weighted(Rule):
    @staticmethod
    def forward(x, layer):
        return x * layer.weight

    @staticmethod
    def vjp(grad, x, layer):
        return grad * layer.weight, {"weight": grad * x}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("cached", [Cached, CachedAndKept])
def test_a_cache_that_forward_fills_inside_a_checkpoint(cached, reentrant):
    x, cache = torch.tensor([0.1, 0.2, 0.3], requires_grad=True), {}
    checkpoint(lambda x: cached.apply(x, cache=cache).sin(), x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, 2 * (2 * x.detach()).cos())


@pytest.mark.parametrize("keep_as", [torch.Tensor.detach, torch.Tensor.clone])
def test_a_module_that_gains_a_tensor_inside_a_checkpoint(keep_as):
    x, layer = torch.tensor([0.1, 0.2, 0.3], requires_grad=True), torch.nn.Module()
    layer.weight = torch.nn.Parameter(torch.full((3,), 2.0))

    def block(x):
        out = Weighted.apply(x, layer)
        layer.last = keep_as(out)
        return out.sin()

    checkpoint(block, x, use_reentrant=False).sum().backward()
    assert_close(x.grad, 2 * (2 * x.detach()).cos())
    assert_close(layer.weight.grad, (x * (2 * x).cos()).detach())


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "write", [lambda to, x: to.lerp_(x, 0.1), lambda to, x: to.add_(x), lambda to, x: to.copy_(x)]
)
@pytest.mark.parametrize("shape", [(), (3,)])
def test_batched_values_written_to_shared_state_are_refused_by_name(write, shape):
    class Tracks(Rule):
        mutates = ("state",)

        @staticmethod
        def forward(x, *, state):
            write(state, x)
            return 2 * x

        @staticmethod
        def vjp(grad):
            return 2 * grad

    with pytest.raises(RuleError, match=r"Tracks.forward .* the same for"):
        torch.vmap(lambda x: Tracks.apply(x, state=torch.zeros(shape)))(torch.ones(2, *shape))


ACCUMULATE = {
    "new key": (dict, lambda d, g: d.update(total=d.get("total", 0) + g), lambda d: d["total"]),
    "nested": (
        dict,
        lambda d, g: (e := d.setdefault("a", {})).update(n=e.get("n", 0) + g),
        lambda d: d["a"]["n"],
    ),
    "lists": (
        lambda: collections.defaultdict(list),
        lambda d, g: d["all"].append(g),
        lambda d: sum(d["all"]),
    ),
    "attribute": (nn.Module, lambda m, g: setattr(m, "n", getattr(m, "n", 0) + g), lambda m: m.n),
}


@pytest.mark.parametrize("how", ACCUMULATE)
def test_what_several_derivatives_accumulate_in_an_option(how):
    make, accumulate, total = ACCUMULATE[how]
    state = make()
    rule = rule_with(lambda x, *, state: x + 0, vjp=lambda grad, state: (accumulate(state, grad), grad)[1])
    for step in (1, 2):
        backward(lambda x: rule.apply(rule.apply(rule.apply(x, state=state), state=state), state=state))
        assert_close(total(state), torch.full_like(X, 3 * step))


def test_what_one_rules_derivative_leaves_for_anothers():
    def sends(grad, box):
        box["norm"] = grad.max().item()
        return grad

    box = {"norm": 1.0}
    early = rule_with(lambda x, *, box: x + 0, vjp=lambda grad, box: grad / box["norm"])
    late = rule_with(lambda x, *, box: x + 0, vjp=sends)
    for size in (4, 5):
        assert (
            backward(lambda x, size=size: size * late.apply(early.apply(x, box=box), box=box)).tolist()
            == [1] * 3
        )


def test_what_a_log_holds_is_not_looked_into():
    class Entry:
        looks = 0

        def __getattribute__(self, name):
            Entry.looks += 1
            return object.__getattribute__(self, name)

    log, history = [Entry()], {"loss": [Entry()]}
    writing = rule_with(lambda x: (log.append(1), history["loss"].append(1), x + 0)[2], partials=lambda: 1)
    backward(writing.apply)
    assert (Entry.looks, len(log), len(history["loss"])) == (0, 2, 2)
    backward(rule_with(lambda x: (log.append(1), x * len(log))[1], partials=lambda: 1).apply)
    assert Entry.looks


def clips(grad, state):
    state.append(grad.max().item())
    return grad / max(state)


def counts_in_a_list(grad, state):
    state[0] += 1
    return grad / state[0]


def files_by_number(grad, state):
    state[grad.max().item() > 1] = grad.max().item()
    return grad / max(state.values())


@pytest.mark.parametrize(
    ("vjp", "state", "expected"),
    [(clips, [], 0.25), (counts_in_a_list, [0], 0.5), (files_by_number, {False: 1.0, True: 1.0}, 0.25)],
)
def test_state_that_forward_never_touches_is_shared_by_derivatives(vjp, state, expected):
    rule = rule_with(lambda x, *, state: x + 0, vjp=vjp)
    found = backward(
        lambda x: rule.apply(x, state=state) + 4 * rule.apply(X.clone().requires_grad_() + 0 * x, state=state)
    )
    assert found.tolist() == [expected] * 3


def test_a_count_in_a_list_that_forward_reads_is_not_lost():
    rule, state = rule_with(lambda x, *, state: x + 0 * state[0], vjp=counts_in_a_list), [0]
    with pytest.raises(RuleError, match="the write would be lost"):
        backward(lambda x: rule.apply(rule.apply(x, state=state), state=state))


def test_a_meter_for_each_direction():
    class Meter:
        total = 0

        def update(self, value):
            self.total += value

    meters = {"out": Meter(), "grad": Meter()}
    rule = rule_with(
        lambda x, *, meters: (meters["out"].update(1), x + 0)[1],
        vjp=lambda grad, meters: (meters["grad"].update(10), grad)[1],
    )
    for step in (1, 2):
        backward(lambda x: rule.apply(rule.apply(x, meters=meters), meters=meters))
        assert (meters["out"].total, meters["grad"].total) == (2 * step, 20 * step)


SEEN = []


def probe(x):
    SEEN.append(x.shape)
    return x * 1


UNUSED = {
    "plainly": lambda f: f,
    "in a checkpoint": lambda f: lambda x: torch.utils.checkpoint.checkpoint(f, x, use_reentrant=False),
    "under vmap(grad)": lambda f: lambda x: torch.vmap(torch.func.grad(lambda x: f(x).sum()))(x[None])[0],
}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["traceable", "opaque"])
@pytest.mark.parametrize("wrap", UNUSED.values(), ids=UNUSED)
def test_a_compiled_call_writes_even_if_its_result_is_unused(wrap, mark, backend):
    if IS_OLDEST_TORCH and wrap is UNUSED["in a checkpoint"]:
        pytest.skip("Its compiler raises for a checkpointed random op that backward does not need.")
    rule = rule_with(mark(lambda x: probe(x)), partials=lambda: 1)

    def logged(x):
        rule.apply(x)
        return x.sin()

    SEEN.clear()
    step = compiled(wrap(logged), backend)
    for _ in range(2):
        step(X.clone().requires_grad_()).sum().backward()
    assert [X.shape] * 2 == SEEN


def fill_grad(grad, layer):
    layer.weight.grad = grad[None].clone()
    return grad


def add_to_grad(grad, layer):
    layer.weight.grad = torch.zeros_like(layer.weight)
    layer.weight.grad.add_(grad)
    return grad


@pytest.mark.parametrize("fill", [fill_grad, add_to_grad])
@pytest.mark.parametrize("how", ["trainable", "opaque", "compiled"])
def test_the_grad_of_a_constants_copy_may_not_be_filled(fill, how):
    layer = nn.Linear(3, 1, dtype=X.dtype).requires_grad_(how == "trainable")
    vjp = lambda grad, layer: fill(grad, layer)  # noqa: E731
    rule = rule_with(lambda x, *, layer: x * 1, vjp=opaque(vjp) if how == "opaque" else vjp)
    apply = lambda x: rule.apply(x, layer=layer)  # noqa: E731
    with pytest.raises(RuleError, match=r"`layer.weight.grad`.*only a copy"):
        backward(compiled(apply) if how == "compiled" else apply)


@pytest.mark.parametrize("is_trainable", [False, True])
def test_the_grad_of_a_constant_input_is_filled_or_refused(is_trainable):
    def vjp(grad, w):
        w.grad = grad.clone()
        return grad, None

    w = X.clone().requires_grad_(is_trainable)
    rule = rule_with(lambda x, w: x + w, vjp=vjp, nondifferentiable=("w",))
    if is_trainable:
        with pytest.raises(RuleError, match="only a copy"):
            backward(lambda x: rule.apply(x, w))
    else:
        backward(lambda x: rule.apply(x, w))
        assert_close(w.grad, torch.ones_like(X))


@pytest.mark.parametrize("table", [dict, collections.OrderedDict])
@pytest.mark.parametrize("where", ["opaque forward", "compiled forward", "vjp"])
def test_a_new_order_of_a_dict_is_a_write(table, where):
    def use(cache):
        cache.move_to_end("a") if table is not dict else cache.update(a=cache.pop("a"))

    def forward(x, *, cache):
        where == "vjp" or use(cache)
        return x * 1

    def vjp(grad, cache):
        where == "vjp" and use(cache)
        return grad

    cache = table(a=X, b=X + 1)
    rule = rule_with(opaque(forward) if where == "opaque forward" else forward, vjp=vjp)
    apply = lambda x: rule.apply(x, cache=cache)  # noqa: E731
    backward(compiled(apply, fullgraph=False) if where == "compiled forward" else apply)
    assert list(cache) == ["b", "a"]


@pytest.mark.parametrize("attributes", [{}, {"calls": 0}])
def test_compiling_leaves_no_count_on_a_captured_tensor(attributes):
    def forward(x):
        scale.calls = getattr(scale, "calls", 0) + 1
        return x * scale

    vars(scale := torch.ones_like(X)).update(attributes)
    backward(compiled(rule_with(forward, partials=lambda: 1).apply, fullgraph=False))
    assert scale.calls == 1


def test_a_write_to_an_argument_through_a_residual_is_refused():
    def vjp(grad, kept):
        kept.adjoint = grad
        return grad

    solver = types.SimpleNamespace(start=X, adjoint=None)
    rule = rule_with(lambda x, *, solver: keep(x * 1, kept=solver), vjp=vjp)
    with pytest.raises(RuleError, match=r"`kept.adjoint`.*would be lost"):
        backward(lambda x: rule.apply(x, solver=solver))


@pytest.mark.parametrize("mode", [backward, lambda f: torch.func.grad(lambda x: f(x).sum())(X)])
def test_a_derivative_writes_to_the_caller_after_forward_has_emptied_its_copy(mode):
    def forward(x, *, state):
        state.last = None
        return x * 1

    def vjp(grad, state):
        state.last = grad if state.last is None else grad + 0.5 * state.last
        return state.last

    state = types.SimpleNamespace(last=None)
    step = functools.partial(rule_with(forward, vjp=vjp).apply, state=state)
    for _ in range(3):
        assert_close(mode(lambda x: step(step(step(x)))), torch.full_like(X, 2.25))


@pytest.mark.parametrize("wrap", [lambda f: f, UNPROVABLE], ids=["fused", "as Python"])
@pytest.mark.parametrize("pack", [lambda log: [log], lambda log: (log, 1)], ids=["list", "tuple"])
def test_a_compiled_derivative_does_not_lose_a_write_through_a_residual(pack, wrap):
    def forward(x, *, log):
        return keep(wrap(x * 2), kept=pack(log))

    reads = rule_with(forward, vjp=lambda grad, kept: grad * kept[0][0])
    writes, log = rule_with(forward, vjp=lambda grad, kept: (kept[0].append(1), grad)[1]), [2.0]
    assert backward(compiled(lambda x: reads.apply(x, log=log))).tolist() == [2, 2, 2]
    with pytest.raises(RuleError, match="assigns to `log`"):
        backward(compiled(lambda x: writes.apply(x, log=log)))
