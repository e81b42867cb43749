"""Each route that a call can take gives the same result, and the fast path keeps every check."""

import gc
import importlib.util
import linecache
import math
import sys
import uuid

import numpy as np
import pytest
import torch
from torch import func
from torch.testing import assert_close

from tests.rule.helpers import X, backward, compiled
from tests.rule.zoo import CASES, gradients, inputs_of, scalar
from torchrules import Rule, RuleError, keep, opaque
from torchrules._rule import runner
from torchrules._rule.call import Call
from torchrules._rule.reading import proof
from torchrules.testing import assert_fires

SHIFT = 0.25
WEIGHT = torch.ones(3, dtype=torch.float64)


def double_backward(loss, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    first = torch.autograd.grad(loss(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)


def watched(monkeypatch):
    """Every proof fails, so that no method is closed or pure."""
    monkeypatch.setattr(proof.Proof, "_function", lambda *_: proof.Does.ANYTHING)


def general(monkeypatch):
    monkeypatch.setattr(runner, "fast_path", lambda *_: None)


ROUTES = {
    "as chosen": [],
    "watched": [watched],
    "general": [general],
    "general and watched": [general, watched],
}


def never_applied(name, monkeypatch):
    fresh = f"zoo_{uuid.uuid4().hex}"  # Dynamo remembers each module by its name.
    spec = importlib.util.spec_from_file_location(fresh, sys.modules["tests.rule.zoo"].__file__)
    monkeypatch.setitem(sys.modules, spec.name, zoo := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(zoo)
    return zoo.CASES[name]


def under_autocast(loss, inputs):
    with torch.autocast("cpu"):
        return gradients(loss, [x.float() for x in inputs])


RUNS = {
    "backward": gradients,
    "no gradient": lambda loss, inputs: loss(*inputs),
    "autocast": under_autocast,
    "double backward": double_backward,
    "grad(grad)": lambda loss, inputs: func.grad(lambda *x: func.grad(loss)(*x).square().sum())(*inputs),
    "jacfwd": lambda loss, inputs: func.jacfwd(loss)(*inputs),
    "compiled": lambda loss, inputs: gradients(compiled(loss), inputs),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", CASES)
def test_every_route_gives_the_reference_on_first_and_later_calls(name, route, monkeypatch):
    for force in ROUTES[route]:
        force(monkeypatch)
    case = never_applied(name, monkeypatch)
    inputs = inputs_of(case)
    for mode, run in RUNS.items():
        is_compiled = mode == "compiled"
        if is_compiled and general in ROUTES[route]:
            continue
        expected = (gradients if is_compiled else run)(scalar(case.reference), inputs)
        loose = {"rtol": 0.05, "atol": 0.05} if mode == "autocast" else {}
        for _ in range(1 if is_compiled else 2):
            assert_close(run(scalar(case.rule), inputs), expected, **loose, msg=mode)


@pytest.mark.parametrize("route", ["as chosen", "watched"])
@pytest.mark.parametrize(
    "name", ["partials", "from-out", "broadcast", "vjp", "identity", "opaque", "recompute"]
)
def test_common_calls_do_without_the_general_path(name, route, monkeypatch):
    for force in ROUTES[route]:
        force(monkeypatch)
    case = never_applied(name, monkeypatch)
    inputs = inputs_of(case)
    monkeypatch.setattr(Call, "run", lambda *_: pytest.fail("took the general path"))
    assert_close(gradients(scalar(case.rule), inputs), gradients(scalar(case.reference), inputs))


@pytest.fixture(params=ROUTES)
def route(request, monkeypatch):
    """Each test that uses this runs once for each route."""
    for force in ROUTES[request.param]:
        force(monkeypatch)
    for rule in (Changeable, Shifted):
        rule.surrogate = rule.surrogate  # Assigning a declaration makes a rule forget its proofs and routes.


def test_a_dead_rule_leaves_no_source_behind():
    backward(type("Passing", (Shifted,), {}).apply)
    gc.collect()
    assert not [name for name in linecache.cache if "Passing" in name]


def test_runs_are_counted_once_each():
    owner = type("Counted", (Rule,), {"forward": lambda x: x.sin(), "partials": lambda x: x.cos()})
    with assert_fires(owner, mode="forward", times=6), assert_fires(owner, mode="vjp", times=6):
        for _ in range(3):
            backward(owner.apply)
            func.grad(lambda x: owner.apply(x).sum())(X)


class Changeable(Rule):
    """The same types of argument, and so the same generated code, whatever it is asked to do."""

    def forward(x, *, does=""):
        slope = x.cos()
        if does == "changes its input":
            x.add_(1)
        if does == "keeps nothing":
            return x.sin(), x.cos()
        if does == "shadows":
            return keep((x.sin(), x.cos()), slope=slope, x=x)
        if does == "keeps a captured tensor":
            slope = slope * WEIGHT
        if does == "keeps a number":
            slope = 0.5
        if does == "keeps its input":
            slope = x[:]
        out = x.sin()
        outputs = {"repeats": (out, out), "returns three": (out, x.cos(), x), "returns its input": (out, x)}
        return keep(outputs.get(does, (out, x.cos())), slope=slope)

    def vjp(grad, slope, does):
        if does == "changes a cotangent":
            grad[1].add_(1)
        if does == "changes a residual":
            slope.add_(1)
        return None if does == "returns None" else grad[0] * slope + 10 * grad[1]


def first_output(does):
    for _ in range(2):
        backward(lambda x: Changeable.apply(x)[0])
    return lambda x: Changeable.apply(x, does=does)[0] * 1


@pytest.mark.parametrize(
    ("does", "message"),
    [
        ("changes its input", "forward changed `x` in place"),
        ("keeps nothing", "asks for `slope`"),
        ("shadows", "keeps a residual `x`"),
        ("changes a cotangent", "vjp changed `grad` in place"),
        ("changes a residual", "vjp changed `slope` in place"),
        ("returns None", "returned None for `x`"),
    ],
)
@pytest.mark.usefixtures("route")
def test_mistakes_that_start_later(does, message):
    with pytest.raises(RuleError, match=message):
        backward(first_output(does))


@pytest.mark.usefixtures("route")
def test_a_residual_that_starts_to_need_a_gradient(monkeypatch):
    f = first_output("keeps a captured tensor")
    assert_close(backward(f), X.cos())
    monkeypatch.setitem(globals(), "WEIGHT", WEIGHT.clone().requires_grad_())
    with pytest.raises(RuleError, match="captured tensor `WEIGHT`"):
        backward(f)


@pytest.mark.parametrize(
    ("does", "slope"), [("keeps a number", torch.full_like(X, 0.5)), ("returns three", X.cos())]
)
@pytest.mark.usefixtures("route")
def test_results_of_another_form(does, slope):
    assert_close(backward(first_output(does)), slope)


@pytest.mark.usefixtures("route")
def test_a_residual_that_is_a_view_of_an_input_notices_a_change():
    f, x = first_output("keeps its input"), X.clone().requires_grad_() * 1
    out = f(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("does", ["repeats", "returns its input"])
@pytest.mark.usefixtures("route")
def test_outputs_share_no_memory(does):
    first_output(does)
    x = X.clone().requires_grad_()
    first, second = Changeable.apply(x, does=does)
    second.mul_(2)
    assert_close((x, first), (X, X.sin()))
    assert_close(torch.autograd.grad((first + second).sum(), x)[0], X.cos() + 20)


@pytest.mark.usefixtures("route")
def test_a_higher_derivative_through_a_residual_is_still_refused():
    f = first_output("")
    with pytest.raises(RuleError, match="through the residual `slope`"):
        double_backward(lambda x: f(x).sum(), [X])


@pytest.mark.usefixtures("route")
def test_an_absent_cotangent_meets_no_partial():
    class Drop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    rule = type("Root", (Rule,), {"forward": lambda x: x.sqrt(), "partials": lambda out: 0.5 / out})
    for _ in range(3):
        assert backward(lambda x: Drop.apply(rule.apply(x)) + x, torch.zeros(2)).tolist() == [1, 1]


@pytest.mark.usefixtures("route")
def test_an_opaque_forward_cannot_change_or_misread_its_input():
    @opaque
    def forward(x):
        values = x.numpy()
        return torch.as_tensor(np.multiply(values, 2, out=values))

    rule = type("Careless", (Rule,), {"forward": forward, "partials": lambda: 2})
    x = torch.tensor([1 + 2j]).requires_grad_()
    for _ in range(3):
        assert rule.apply(x.conj()).tolist() == [2 - 4j]
        assert rule.apply(x).tolist() == [2 + 4j]
    assert rule.apply(x.to("meta")).is_meta


def shifted(x):
    return x + SHIFT


def slope_at(x):
    return shifted(x).cos()


class Shifted(Rule):
    def forward(x):
        return shifted(x).sin()

    def partials(x):
        return slope_at(x)


@pytest.mark.usefixtures("route")
def test_a_constant_that_becomes_a_tensor_is_caught(monkeypatch):
    for _ in range(3):
        assert_close(func.grad(Shifted.apply)(X[0]), (X[0] + SHIFT).cos())

    def loss(shift):
        monkeypatch.setitem(globals(), "SHIFT", shift)
        return Shifted.apply(X[0])

    with pytest.raises(RuleError, match="captured tensor"):
        func.grad(loss)(X[1])


@pytest.mark.parametrize("cutting", [lambda x: x.detach().cos(), lambda x: x * 0 + math.cos(x)])
@pytest.mark.parametrize("how", ["name", "code"])
@pytest.mark.usefixtures("route")
def test_a_helper_that_starts_to_cut_is_caught(cutting, how, monkeypatch):
    for _ in range(3):
        assert_close(double_backward(Shifted.apply, [X[0]])[0], -(2 * (X[0] + SHIFT)).sin())
    if how == "name":
        monkeypatch.setitem(globals(), "slope_at", cutting)
    else:
        monkeypatch.setattr(slope_at, "__code__", cutting.__code__)
    with pytest.raises(RuleError, match="cannot be differentiated"):
        double_backward(Shifted.apply, [X[0]])


def detached_cosine(x):
    return x.detach().cos()


@pytest.mark.usefixtures("route")
def test_a_cut_inside_a_helper_is_seen():
    rule = type("Cut", (Rule,), {"forward": lambda x: x.sin(), "partials": lambda x: detached_cosine(x)})
    for _ in range(3):
        assert_close(func.grad(rule.apply)(X[0]), X[0].cos())
        with pytest.raises(RuleError, match="detached by `detach`"):
            func.grad(func.grad(rule.apply))(X[0])


@pytest.mark.usefixtures("route")
def test_a_constant_input_stays_constant_at_every_level():
    members = {"nondifferentiable": ("k",), "forward": lambda x, k: x * k, "partials": lambda k: (k, None)}
    rule = type("Scale", (Rule,), members)
    for _ in range(3):
        assert func.grad(lambda x: rule.apply(x, x))(X[0]) == X[0]
        assert func.grad(func.grad(lambda x: rule.apply(x, x)))(X[0]) == 0


GRID = torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64)


@pytest.mark.parametrize("forward", [lambda x: GRID, lambda x: (GRID, x * 2)])
@pytest.mark.usefixtures("route")
def test_a_constant_that_is_returned_is_given_no_history(forward):
    rule = type("Borrow", (Rule,), {"forward": forward, "vjp": lambda grad, x: x * 0 + 1})
    for _ in range(4):
        assert backward(lambda x: rule.apply(x)[0]).tolist() == [1, 1, 1]
        assert not GRID.requires_grad


@pytest.mark.usefixtures("route")
def test_forward_cannot_make_its_callers_tensor_require_grad():
    rule = type(
        "Flip", (Rule,), {"forward": lambda x: x.requires_grad_().detach() * 2, "partials": lambda: 2}
    )
    for _ in range(3):
        x = X.clone()
        rule.apply(x)
        assert not x.requires_grad


@pytest.mark.parametrize(
    ("wrap", "use"),
    [
        (lambda w: (w,), lambda option, z: z * option[0]),
        (lambda w: ((1, w),), lambda option, z: z * option[0][1]),
        (lambda w: lambda z, w=w: z * w, lambda option, z: option(z)),
        (lambda w: w.mul, lambda option, z: option(z)),
    ],
)
@pytest.mark.usefixtures("route")
def test_a_tensor_inside_an_option_that_is_changed_later_is_noticed(wrap, use):
    members = {"forward": lambda x, *, k: use(k, x), "vjp": lambda grad, k: use(k, grad)}
    rule = type("Scale", (Rule,), members)
    for _ in range(3):
        weight = torch.tensor(3.0)
        out = rule.apply(X.clone().requires_grad_(), k=wrap(weight))
        weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def read_weight():
    return WEIGHT[0].item()


@pytest.mark.parametrize(
    ("forward", "option"),
    [(lambda x, *, k: x * k[0][0].item(), lambda: (WEIGHT,)), (lambda x, *, k: x * k(), lambda: read_weight)],
)
@pytest.mark.usefixtures("route")
def test_an_opaque_forward_is_watched_when_an_option_may_lead_to_a_tensor(forward, option, monkeypatch):
    rule = type("Scale", (Rule,), {"forward": opaque(forward), "partials": lambda: 1})
    for _ in range(3):
        backward(lambda x: rule.apply(x, k=option()))
    monkeypatch.setitem(globals(), "WEIGHT", WEIGHT.clone().requires_grad_())
    with pytest.raises(RuleError, match="does not take it as an input"):
        backward(lambda x: rule.apply(x, k=option()))


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize(
    "copy",
    [
        lambda x: x.view(torch.int).view(torch.float),
        lambda x: x.view(torch.uint8).view(torch.float),
        lambda x: x.view(x.dtype),
        lambda x: torch.Tensor([x[0]]),
        lambda x: x.new([x[0]]),
        lambda x: torch.full_like(x, x[0]),
    ],
)
@pytest.mark.usefixtures("route")
def test_ways_to_copy_a_value_without_its_history(copy):
    rule = type("Cube", (Rule,), {"forward": lambda x: x**3, "partials": copy})
    x = torch.tensor([2.0])
    for _ in range(3):
        assert func.jvp(rule.apply, (x,), (x,))[1].tolist() == [4]
        with pytest.raises(RuleError, match="cannot be differentiated"):
            func.jacfwd(func.jacfwd(rule.apply))(x)


@pytest.mark.parametrize(
    "copy",
    [lambda x: torch.linspace(x[0], x[0], 1), lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x))],
)
@pytest.mark.usefixtures("route")
def test_ways_to_copy_a_value_that_only_plain_autograd_allows(copy):
    rule = type("Cube", (Rule,), {"forward": lambda x: x**3, "partials": copy})
    for _ in range(3):
        with pytest.raises(RuleError, match="cannot be differentiated"):
            double_backward(lambda x: rule.apply(x).sum(), [torch.tensor([2.0])])
