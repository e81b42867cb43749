"""A method that knows an input by its identity, or reads what only the caller's tensor has, is right or refused."""

import weakref

import numpy as np
import pytest
import torch
from torch import func, nn
from torch.autograd import Variable
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

import torchrules
from tests.rule.helpers import SECOND_ORDER, X, backward, compiled, offloaded, rule_with
from torchrules import RuleError, keep, opaque

MASK = torch.tensor([1.0, 0.0, 1.0], dtype=X.dtype)


def by_key(w):
    table = {w: MASK}
    return lambda t: table.get(t, 1.0)


def by_id(w):
    table = {id(w): MASK}
    return lambda t: table.get(id(t), 1.0)


def by_pair(w):
    table = {("mask", id(w)): MASK}
    return lambda t: table.get(("mask", id(t)), 1.0)


def by_weak_key(w):
    table = WeakIdKeyDictionary({w: MASK})
    return lambda t: table.get(t, 1.0)


def by_set(w):
    pruned = {w}
    return lambda t: MASK if t in pruned else 1.0


def by_is(w):
    return lambda t: MASK if t is w else 1.0


def by_class(w):
    return lambda t: MASK if isinstance(t, nn.Parameter) else 1.0


WRAPS = {
    "plain": lambda f: f,
    "checkpoint": lambda f: lambda *args: checkpoint(f, *args, use_reentrant=False),
    "offloaded": offloaded,
    "compiled": lambda f: compiled(lambda *args: f(*args), fullgraph=False),
    "vmap": lambda f: lambda x, w: torch.vmap(f, (0, None))(x[None], w)[0],
}


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["watched", "opaque"])
@pytest.mark.parametrize("table", [by_key, by_id, by_pair, by_weak_key, by_set, by_is, by_class])
def test_a_parameter_that_is_looked_up(table, mark, wrap):
    w = nn.Parameter(X.cos())
    mask = table(w)
    both = rule_with(
        mark(lambda x, w: x * w * mask(w)),
        vjp=mark(lambda grad, x, w: (grad * w * mask(w), grad * x * mask(w))),
    )
    only_backward = rule_with(lambda x, w: x * w, vjp=both.vjp)
    for rule, expected in ((both, X * w * MASK), (only_backward, X * w)):
        for create_graph in (False, wrap != "compiled"):
            out = WRAPS[wrap](rule.apply)(X, w)
            assert_close(out, expected)
            assert_close(torch.autograd.grad(out.sum(), w, create_graph=create_graph)[0], X * MASK)


def test_a_table_that_is_filled_after_compiling():
    w, table = nn.Parameter(X.cos()), {}
    rule = rule_with(lambda w: 2 * w, vjp=lambda grad, w: 2 * grad * table.get(w, 1.0))
    run = WRAPS["compiled"](rule.apply)
    assert_close(torch.autograd.grad(run(w).sum(), w)[0], torch.full_like(X, 2))
    table[w] = MASK
    assert_close(torch.autograd.grad(run(w).sum(), w)[0], 2 * MASK)
    torch.compiler.reset()
    with pytest.raises(RuleError, match="by its identity"):
        compiled(lambda w: rule.apply(w))(w)


def test_a_table_that_forward_fills():
    table, w = {}, nn.Parameter(X.clone())

    def forward(w):
        table[id(w)] = MASK
        return w * MASK

    rule = rule_with(forward, vjp=opaque(lambda grad, w: grad * table.get(id(w), 1.0)))
    assert_close(torch.autograd.grad(rule.apply(w).sum(), w)[0], MASK)
    table.clear()
    with pytest.raises(RuleError, match="only a stand-in"):
        rule_with(opaque(forward), vjp=rule.vjp).apply(w)


def test_a_known_parameter_is_not_overwritten_through_numpy():
    w = nn.Parameter(X.clone())
    known = {w}

    def forward(w):
        w.numpy()[:] *= 1 + (w in known)
        return w.clone()

    with pytest.raises(RuleError, match="changed `w` in place"):
        rule_with(opaque(forward), partials=lambda: 2).apply(w)
    assert_close(w, X)


def test_a_graph_does_not_hold_an_input_that_is_not_asked_for():
    x = X.clone().requires_grad_() * 1
    table, reference = WeakIdKeyDictionary({x: 2.0}), weakref.ref(x)
    out = rule_with(lambda x: x * table[x], partials=lambda: 2).apply(x)
    del x
    assert reference() is None and out.requires_grad


def test_the_gradient_of_a_parameter_is_read_unless_that_is_only_a_copy():
    w = nn.Parameter(X.clone())
    w.grad = MASK.clone()
    rule = rule_with(lambda w: w + 0, vjp=lambda grad, w: grad * (1 if w.grad is None else w.grad))
    for wrap in ("plain", "checkpoint", "offloaded"):
        assert_close(torch.autograd.grad(WRAPS[wrap](rule.apply)(w).sum(), w)[0], MASK)
    with pytest.raises(RuleError, match=r"reads `w\.grad`"):
        torch.autograd.grad(WRAPS["compiled"](rule.apply)(w).sum(), w)


def test_a_weight_that_has_changed_is_the_copy_that_a_hook_made():
    x, w = X.clone().requires_grad_(), nn.Parameter(X.cos())
    out = offloaded(rule_with(lambda x, w: x * w, partials=lambda x, w: (w, x)).apply)(x, w)
    with torch.no_grad():
        w.zero_()
    assert_close(torch.autograd.grad(out.sum(), x)[0], X.cos())


def halves(x, *, scale):
    scale.data.mul_(0.5)
    return keep(x * scale, used=scale.clone())


def clamps(x, *, scale):
    (data := x.data).clamp_(-1, 1)
    return keep(data * scale, used=scale.clone())


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_write_through_data(wrap):
    scale = torch.tensor(4.0)
    for forward in (halves, clamps):
        rule = rule_with(forward, vjp=lambda grad, used: grad * used)
        with pytest.raises(RuleError, match="in place"):
            wrap(lambda x, rule=rule: rule.apply(x, scale=scale))(nn.Parameter(3 * X))
    declared = rule_with(halves, vjp=rule.vjp, mutates=("scale",))
    assert_close(backward(wrap(lambda x: declared.apply(x, scale=scale))), torch.full_like(X, 2))
    assert scale == 2


@pytest.mark.parametrize("order", [1, -1])
def test_a_residual_that_is_the_outputs_data(order):
    def forward(x):
        out, slope = (y := x.exp(), y.data)[::order]
        return keep(out, slope=slope)

    rule = rule_with(forward, vjp=lambda grad, slope: grad * slope)
    assert_close(backward(lambda x: rule.apply(x).mul_(2)), 2 * X.exp())


def through_data(value):
    (copy := torch.empty_like(value)).data.copy_(value)
    return copy


@pytest.mark.parametrize("cut", [Variable, through_data])
def test_an_alias_without_history(cut):
    rule = rule_with(vjp=lambda grad, x: cut(grad) * x.cos())
    assert_close(backward(rule.apply), X.cos())
    with pytest.raises(RuleError, match="must be linear"):
        func.jvp(rule.apply, (X,), (X,))
    for mode in SECOND_ORDER.values():
        with pytest.raises(RuleError):
            mode(rule_with(vjp=lambda grad, x: grad * cut(x.cos())).apply)


@pytest.mark.parametrize("key", [lambda w: w, id], ids=["tensor", "id"])
def test_a_table_that_is_an_option(key):
    def files(grad, w, table):
        table[key(w)] = MASK
        return grad

    w = nn.Parameter(X.clone())
    reading = rule_with(lambda w, *, table: w + 0, vjp=lambda grad, w, table: grad * table.get(key(w), 1.0))
    out = WRAPS["checkpoint"](lambda w: reading.apply(w, table={key(w): MASK}))(w)
    assert_close(torch.autograd.grad(out.sum(), w)[0], MASK)
    filing, table = rule_with(reading.forward, vjp=files), {}
    WRAPS["checkpoint"](lambda w: filing.apply(w, table=table))(w).sum().backward()
    assert table[key(w)] is MASK
    with pytest.raises(RuleError, match="only a stand-in"):
        rule_with(reading.forward, vjp=opaque(files)).apply(w, table={}).sum().backward()


CHOSEN, GAINS, LAYERS = None, {}, []
RECOMPUTE = rule_with(
    lambda f, x: f(x), vjp=lambda grad, f, x: torchrules.vjp(lambda f, x: f(x), f, x)[1](grad)
)
#: How a hook knows its module, and how the module is made known.
LOOKUPS = {
    "key": (lambda module: module in GAINS, lambda module: GAINS.update({module: 3})),
    "id": (lambda module: id(module) in GAINS, lambda module: GAINS.update({id(module): 3})),
    "list": (lambda module: module in LAYERS, LAYERS.append),
    "mixed list": (lambda module: module in LAYERS, lambda module: LAYERS.extend(["first", module])),
    "is": (lambda module: module is CHOSEN, lambda module: globals().update(CHOSEN=module)),
}


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_module_that_is_looked_up_is_not_taken_for_its_copy(lookup):
    is_known, make_known = LOOKUPS[lookup]
    known, other = (nn.Sequential(nn.PReLU(dtype=X.dtype)) for _ in range(2))
    for model in (known, other):
        model[0].register_forward_hook(lambda module, args, out: 3 * out if is_known(module) else out)
    make_known(known[0])
    assert_close(backward(lambda x: RECOMPUTE.apply(other, x)), backward(other))
    with pytest.raises(RuleError, match=r"`f.0` up by its identity"):
        backward(lambda x: RECOMPUTE.apply(known, x))
    if lookup != "id":
        with pytest.raises(RuleError, match="by its identity"):
            backward(compiled(lambda x: RECOMPUTE.apply(known, x), fullgraph=False))


def test_an_input_that_is_compared_with_a_global(monkeypatch):
    monkeypatch.setitem(globals(), "CHOSEN", w := nn.Parameter(X.clone()))
    rule = rule_with(lambda w: 2 * w, vjp=opaque(lambda grad, w: 2 * grad * (MASK if w is CHOSEN else 1)))
    assert_close(torch.autograd.grad(rule.apply(w).sum(), w)[0], 2 * MASK)


class Quantised(nn.Parameter):
    pass


class Scaled(nn.Module):
    """Multiplies by its weight, and by what it can tell of its tensors apart from their values."""

    def __init__(self, cls):
        super().__init__()
        self.weight = cls(X.cos())
        self.register_buffer("table", X.sin())
        self.weight.scale, self.table.scale = 2.0, 3.0

    def forward(self, x):
        scale = getattr(self.weight, "scale", 1.0) * getattr(self.table, "scale", 1.0)
        return (
            x * self.weight.square() * scale * (1 + isinstance(self.weight, Quantised) + self.is_parameter())
        )

    def is_parameter(self):
        return 5 * isinstance(self.weight, nn.Parameter)


@pytest.mark.parametrize("cls", [nn.Parameter, Quantised])
def test_a_transform_shows_a_modules_tensors_with_their_classes_and_attributes(cls):
    module = Scaled(cls)
    loss = lambda module: module(X).sum()  # noqa: E731
    (expected,) = torch.autograd.grad(loss(module), module.weight, create_graph=True)
    (curvature,) = torch.autograd.grad(expected.sum(), module.weight)
    assert_close(torch.autograd.grad(RECOMPUTE.apply(module, X).sum(), module.weight)[0], expected)
    assert_close(torchrules.grad(loss)(module).weight, expected)
    ones = {"weight": torch.ones_like(X)}
    assert_close(torchrules.jvp(loss, (module,), (ones,))[1], expected.sum())
    assert_close(torchrules.jvp(lambda m: torchrules.grad(loss)(m).weight, (module,), (ones,))[1], curvature)
    assert_close(torchrules.jvp(lambda m: RECOMPUTE.apply(m, X).sum(), (module,), (ones,))[1], expected.sum())
    assert type(module.weight) is cls and vars(module.weight) == {"scale": 2.0}


def test_a_compiled_transform_shows_the_attributes_too(monkeypatch):
    monkeypatch.setattr(Scaled, "is_parameter", lambda self: 0)
    module = Scaled(nn.Parameter)
    gradient = compiled(lambda module: torchrules.grad(lambda module: module(X).sum())(module).weight)(module)
    assert_close(gradient, 12 * X * X.cos())


class Keyed(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.weight = nn.Parameter(X.cos())
        self.mask = make(self.weight)

    def forward(self, x):
        return x * self.weight * self.mask(self.weight)


def by_set_of_ids(w):
    pruned = {id(w)}
    return lambda t: MASK if id(t) in pruned else 1.0


def by_global(w):
    GAINS[w] = MASK
    return lambda t: GAINS.get(t, 1.0)


@pytest.mark.parametrize("table", [by_key, by_id, by_pair, by_set_of_ids, by_global])
def test_a_parameter_that_is_looked_up_under_a_transform(table, monkeypatch):
    monkeypatch.setitem(globals(), "GAINS", {})
    module = Keyed(table)
    with pytest.raises(RuleError, match="by its identity"):
        RECOMPUTE.apply(module, X).sum().backward()
    if table is not by_global:
        with pytest.raises(RuleError, match="by its identity"):
            torchrules.grad(lambda module: module(X).sum())(module)


def test_an_attribute_of_one_parameter_that_is_another():
    module = Scaled(nn.Parameter)
    module.weight.scale = module.gain = nn.Parameter(X.exp())
    (expected,) = torch.autograd.grad(module(X).sum(), module.gain)
    assert_close(torch.autograd.grad(RECOMPUTE.apply(module, X).sum(), module.gain)[0], expected)
    assert_close(torchrules.grad(lambda module: module(X).sum())(module).gain, expected)


def test_a_layer_that_is_reached_by_another_way_too():
    def loss(model):
        return model.index[0](X).sum()

    model = nn.Sequential(nn.PReLU(dtype=X.dtype))
    model.index = np.array([model[0]], dtype=object)
    assert_close(torchrules.grad(loss)(model)[0].weight, X[1:2])
    model.index = weakref.WeakValueDictionary({0: model[0]})
    with pytest.raises(RuleError, match="cannot be rebuilt"):
        torchrules.grad(loss)(model)
