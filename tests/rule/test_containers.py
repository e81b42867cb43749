"""Containers and records as arguments give the same on generated code as on the general path."""

import collections
import dataclasses
import gc
import itertools
import types
import weakref
from typing import NamedTuple

import pytest
import torch
from torch import func
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.rule import helpers
from tests.rule.helpers import X, rule_with
from torchrules import Rule, RuleError, keep, opaque
from torchrules._rule import runner
from torchrules._rule.call import Call


@dataclasses.dataclass
class Pair:
    a: torch.Tensor
    b: torch.Tensor
    scale: float = 1.0


class Named(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor


#: For each container: how to make it, and how to get its two tensors.
CONTAINERS = {
    "dataclass": (Pair, lambda p: (p.a, p.b)),
    "named tuple": (Named, lambda p: (p.a, p.b)),
    "tuple": (lambda a, b: (a, b), lambda p: p),
    "list": (lambda a, b: [a, b], lambda p: p),
    "dict": (lambda a, b: {"b": b, "a": a}, lambda p: (p["a"], p["b"])),
    "nested": (lambda a, b: {"a": [a], "b": (1, Named(None, b))}, lambda p: (p["a"][0], p["b"][1].b)),
}


@pytest.fixture(params=["as chosen", "general"])
def route(request, monkeypatch):
    if request.param == "general":
        monkeypatch.setattr(runner, "fast_path", lambda *_: None)
    return request.param


def rule_of(**members):
    return type("Product", (Rule,), members)


def product_of(kind):
    """Its derivative is false, so that autograd's cannot pass for it."""
    make, parts = CONTAINERS[kind]

    def forward(pair):
        a, b = parts(pair)
        return a * b

    def vjp(grad, pair):
        a, b = parts(pair)
        return make(2 * grad * b, 3 * grad * a)

    return rule_of(forward=forward, vjp=vjp)


def leaves():
    return torch.tensor([1.0, 2.0], requires_grad=True), torch.tensor([5.0, 7.0], requires_grad=True)


@pytest.mark.parametrize("kind", CONTAINERS)
def test_first_and_second_derivatives(kind, route):
    rule, make, (a, b) = product_of(kind), CONTAINERS[kind][0], leaves()
    for _ in range(2):
        assert_close(torch.autograd.grad(rule.apply(make(a, b)).sum(), (a, b)), (2 * b, 3 * a))
        assert_close(torch.autograd.grad(rule.apply(make(a, b.detach())).sum(), a)[0], 2 * b)
        assert_close(torch.autograd.grad(rule.apply(make(a, a)).sum(), a)[0], 5 * a)
        assert_close(torch.autograd.grad(rule.apply(make(a, b[0])).sum(), b)[0], torch.tensor([9.0, 0.0]))
        (first,) = torch.autograd.grad(rule.apply(make(a, b)).sum(), a, create_graph=True)
        assert torch.autograd.grad(first.sum(), b)[0].tolist() == [2, 2]
        out = checkpoint(lambda a, b: rule.apply(make(a, b)), a, b, use_reentrant=False)
        assert_close(torch.autograd.grad(out.sum(), a)[0], 2 * b)


@pytest.mark.parametrize("kind", CONTAINERS)
def test_closed_rules_do_without_the_general_path(kind, monkeypatch):
    monkeypatch.setattr(Call, "run", lambda *_: pytest.fail("took the general path"))
    a, b = leaves()
    out = product_of(kind).apply(CONTAINERS[kind][0](a, b))
    assert_close(torch.autograd.grad(out.sum(), (a, b)), (2 * b, 3 * a))


def test_the_derivative_sees_the_container_as_it_was_given(route):
    rule = rule_of(forward=lambda p: p.a * p.b, vjp=lambda grad, p: Pair(grad * p.b * p.scale, 0))
    a, b = leaves()
    for scale in (2.0, 3.0):
        out = rule.apply(pair := Pair(a, b, scale))
        pair.b, pair.scale = a, 100.0
        assert_close(torch.autograd.grad(out.sum(), (a, b)), (scale * b, torch.zeros(2)))


def test_packed_arguments_tuple_options_residuals_and_needs(route):
    def forward(first, *rest, dims, **more):
        return keep((first + sum(rest)).sum(dims) * more["k"], twice=2 * first)

    def vjp(grad, needs, *rest, twice, dims, **more):
        each = grad * more["k"] * len(dims)
        return (each * twice if needs.first else None), [each * other for other in rest]

    rule, (a, b) = rule_of(forward=forward, vjp=vjp), leaves()
    for count, k in ((1, 2), (2, 3), (20, 1), (1, 4)):
        found = torch.autograd.grad(rule.apply(a, *[b] * count, dims=(0,), k=k), (a, b))
        assert_close(found, (2 * k * a, count * k * b))


def test_partials_and_constant_inputs(route):
    rule = rule_of(
        nondifferentiable=("fixed",),
        forward=lambda p, fixed: p[0] * p[1] * fixed[0],
        partials=lambda p, fixed: ((fixed[0], 4), None),
    )
    a, b = leaves()
    assert_close(torch.autograd.grad(rule.apply((a, b), [b]).sum(), (a, b)), (b, torch.full((2,), 4.0)))


@pytest.mark.parametrize(
    ("forward", "vjp", "message"),
    [
        (lambda p: p.a.add_(1) * 2, lambda grad: 0, r"forward changed `p\.a` in place"),
        (lambda p: p.a * p.b, lambda grad, p: Pair(p.b.mul_(2), 0), r"vjp changed `p\.b` in place"),
        (lambda p: p.a * p.b, lambda grad: Pair(grad, None), r"returned None for `p\.b`"),
        (lambda p: p.a * p.b, lambda grad: (grad, grad), "returned the wrong structure"),
        (lambda p: p.a * p.b, lambda grad: Pair(grad, grad.repeat(2)), r"shape \(4,\) for `p\.b`"),
    ],
)
def test_mistakes_are_named_by_their_paths(forward, vjp, message, route):
    a, b = leaves()
    with pytest.raises(RuleError, match=message):
        rule_of(forward=forward, vjp=vjp).apply(Pair(a * 1, b * 1)).sum().backward()


def test_a_write_to_a_copy_of_a_container_is_not_lost_in_silence(route):
    def vjp(grad, p):
        p["runs"] += 1
        return {"x": grad}

    out = rule_of(forward=lambda p: p["x"] * 2, vjp=vjp).apply({"x": leaves()[0], "runs": 0})
    with pytest.raises(RuleError, match="the write would be lost"):
        out.sum().backward()


def test_the_graph_keeps_no_tensor_that_the_derivative_does_not_ask_for(route):
    rule = rule_of(forward=lambda p: p.x + 1, vjp=lambda grad: types.SimpleNamespace(x=grad))
    x = leaves()[0] + 1
    out, alive = rule.apply(types.SimpleNamespace(x=x)), weakref.ref(x)
    del x
    gc.collect()
    assert out.requires_grad and alive() is None


def reading(kind):
    return lambda option: CONTAINERS[kind][1](option)[1]


MODES = {**helpers.MODES, "compile": helpers.REVERSE["compile"]}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_tensor_inside_an_option_that_needs_a_gradient_is_refused(kind):
    make, read = CONTAINERS[kind][0], reading(kind)
    rule = rule_of(forward=lambda x, *, k: x * read(k), vjp=lambda grad, k: 2 * grad * read(k))
    x = torch.tensor(3.0)

    def loss(weight):
        return rule.apply(x.clone().requires_grad_(), k=make(x, weight))

    with pytest.raises(RuleError, match="part of an option"):
        loss(torch.tensor(5.0, requires_grad=True))
    loss = lambda weight: rule.apply(x, k=make(x, weight))  # noqa: E731
    for run in MODES.values() if kind == "dict" else helpers.FIRST_ORDER.values():
        with pytest.raises(RuleError, match="part of an option"):
            run(loss)
        gc.collect()  # In torch 2.10, a checkpoint that raised keeps its hooks on until then.


@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["closed", "opaque"])
@pytest.mark.parametrize("slope", [lambda k: k["w"], lambda k: k["w"] * 1])
def test_a_derivative_that_may_be_differentiated_cannot_use_such_a_tensor(slope, mark):
    rule = rule_of(forward=lambda x, **k: x * 1, partials=mark(lambda **k: slope(k)))
    x, w = leaves()
    assert_close(torch.autograd.grad(rule.apply(x, w=w).sum(), x)[0], w)
    for run in (
        lambda: torch.autograd.grad(rule.apply(x, w=w).sum(), x, create_graph=True),
        lambda: func.jacfwd(lambda w: func.grad(lambda x: rule.apply(x, w=w).sum())(x))(w),
        lambda: func.jacrev(lambda w: func.jvp(lambda x: rule.apply(x, w=w), (x,), (x,))[1])(w),
    ):
        with pytest.raises(RuleError, match="part of an option"):
            run()


def test_such_a_tensor_may_be_detached_or_left_alone():
    rule = rule_of(forward=lambda x, *, k: x * k[0].detach(), partials=lambda k: k[0].detach() * k[2])
    x, w = leaves()
    assert_close(func.grad(lambda x: rule.apply(x, k=(w, w * 2, 3)).sum())(x), 3 * w)


WEIGHT = torch.tensor(2.0, requires_grad=True)


@dataclasses.dataclass
class WithDefault:
    weight: torch.Tensor = WEIGHT


class NamedWithDefault(NamedTuple):
    weight: torch.Tensor = WEIGHT


@pytest.mark.parametrize(
    ("forward", "given"),
    [
        (lambda x, table: x * sum(table), {WEIGHT: 1}),
        (lambda x, table: x * list(table[0])[0][0], [{(WEIGHT,): 1}]),  # noqa: RUF015
        (lambda x, table: x * WithDefault().weight, None),
        (lambda x, table: x * NamedWithDefault().weight, None),
    ],
)
def test_a_tensor_in_a_key_or_a_fields_default_counts_as_captured(forward, given, route):
    rule = rule_of(forward=forward, vjp=lambda grad: (grad, None))
    with pytest.raises(RuleError, match="captured tensor"):
        rule.apply(leaves()[0], given)


@pytest.mark.parametrize(
    "pack", [collections.OrderedDict, lambda **items: collections.defaultdict(int, items)]
)
def test_a_dict_may_be_the_gradient_of_its_kin(pack):
    rule = helpers.rule_with(lambda d: 2 * d["a"], vjp=lambda grad: {"a": 2 * grad})
    assert helpers.backward(lambda x: rule.apply(pack(a=x))).tolist() == [2, 2, 2]


@pytest.mark.parametrize("size", [3, 100])
@pytest.mark.parametrize("kind", [list, lambda values: dict(enumerate(values))])
def test_a_table_of_numbers_of_any_length(kind, size):
    table, x = kind([2.0] * size), X.clone().requires_grad_()
    out = rule_with(lambda x, *, t: x * t[1], vjp=lambda grad, t: grad * t[1]).apply(x, t=table)
    table[1] = 5.0
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [2] * 3

    rule = rule_with(
        lambda x: keep(x.sin(), t=kind(x.cos().tolist() * size)), vjp=lambda grad, t: grad * t[0]
    )
    (first,) = torch.autograd.grad(rule.apply(x).sum(), x, create_graph=True)
    with pytest.raises(RuleError, match="a Python or NumPy value in `t`"):
        torch.autograd.grad(first.sum(), x)


def test_a_container_is_read_the_same_whichever_came_before_it():
    rule = rule_of(
        forward=lambda pair: pair.scale * pair.a * pair.b,
        vjp=lambda grad, pair: Pair(2 * grad * pair.scale * pair.b, 3 * grad * pair.scale * pair.a),
    )
    a, b = leaves()
    frozen, trained = torch.nn.Parameter(b.detach(), requires_grad=False), torch.nn.Parameter(b.detach())
    extended = Pair(a, b)
    extended.note = "more"
    cases = [
        (Pair(a, b), 2 * b),
        (Pair(a, b, 3.0), 6 * b),
        (Pair(a, a), 5 * a),
        (Pair(b, a), 3 * b),
        (Pair(a, frozen), 2 * b),
        (Pair(a, trained), 2 * b),
        (Pair(a, 4.0), torch.full_like(a, 8)),
        (extended, 2 * b),
    ]
    for order in itertools.permutations(cases, 2):
        for pair, expected in order:
            assert_close(torch.autograd.grad(rule.apply(pair).sum(), a)[0], expected)
