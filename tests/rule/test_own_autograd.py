"""Derivatives that differentiate code by themselves, which must see what `forward` saw."""

import collections
import contextlib
import functools
import re
import types
from dataclasses import dataclass

import pytest
import torch
from torch import func, nn
from torch.distributions import Bernoulli, Categorical, Normal
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchrules
from tests.rule.helpers import MODES, SECOND_ORDER, UNPROVABLE, X, backward, recomputed, rule_with
from torchrules import RuleError


@dataclass
class Gauss:
    log_std: torch.Tensor

    @functools.cached_property
    def std(self):
        return self.log_std.exp()


class Lazy(nn.Module):
    """Caches `make(weight, table)` in an attribute or a buffer, and multiplies its weight by that."""

    def __init__(self, weight, make, as_buffer=False):
        super().__init__()
        self.weight, self.make = weight, make
        self.register_buffer("table", X.flip(0))
        if as_buffer:
            self.register_buffer("cache", None)
        else:
            self.cache = None

    def forward(self):
        if self.cache is None:
            self.cache = self.make(self.weight, self.table)
        return self.weight * self.cache


def recomputing(f, direction):
    if direction == "vjp":
        return rule_with(lambda p: f(p), vjp=lambda grad, p: torchrules.vjp(f, p)[1](grad)[0])
    return rule_with(lambda p: f(p), jvp=lambda tangent, p: torchrules.jvp(f, (p,), (tangent,))[1])


def filled_through_a_view(weight, table):
    cache = torch.zeros_like(table)
    cache[1:].copy_(weight[1:])
    return cache


CACHING = {
    "cached_property": (Gauss, lambda p: p.std * p.log_std),
    "Bernoulli": (lambda x: Bernoulli(logits=x, validate_args=False), lambda p: p.entropy()),
    "Categorical": (lambda x: Categorical(logits=x, validate_args=False), lambda p: p.entropy()),
    "attribute": (lambda x: Lazy(x, lambda w, t: w.exp() + t), lambda m: m()),
    "buffer": (lambda x: Lazy(x, lambda w, t: w.exp(), as_buffer=True), lambda m: m()),
    "view": (lambda x: Lazy(x, lambda w, t: w.view(3)), lambda m: m()),
    "written": (lambda x: Lazy(x, filled_through_a_view), lambda m: m()),
    "dict": (lambda x: {"x": x}, lambda d: d["x"] * d.setdefault("cache", d["x"].sin())),
}


@pytest.mark.parametrize("direction", ["vjp", "jvp"])
@pytest.mark.parametrize("mode", ["backward", "forward_ad", "func.grad", "jacfwd", "checkpoint", "fullgraph"])
@pytest.mark.parametrize("kind", CACHING)
def test_a_cache_that_forward_fills_never_counts_as_a_constant(kind, mode, direction):
    pack, f = CACHING[kind]
    rule = recomputing(f, direction)
    try:
        found = MODES[mode](lambda x: rule.apply(pack(x)).expand(3))
    except RuntimeError as error:
        assert mode == "fullgraph" or "and cached, so it would count as a constant" in str(error)
    else:
        plain = backward if mode == "fullgraph" else MODES[mode]
        assert_close(found, plain(lambda x: f(pack(x)).expand(3)))


def test_the_cache_is_named_and_filling_it_first_is_a_fix():
    rule = recomputing(lambda m: m(), "vjp")
    with pytest.raises(RuleError, match=r"reads `p\.cache`"):
        backward(lambda x: rule.apply(Lazy(x, lambda w, t: w.exp())))
    found = backward(lambda x: rule.apply(((m := Lazy(x, lambda w, t: w.exp()))(), m)[1]))
    assert_close(found, (1 + X) * X.exp())


@pytest.mark.parametrize("direction", ["vjp", "jvp"])
@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "lowered"])
@pytest.mark.parametrize("kind", ["cached_property", "Bernoulli"])
def test_a_cached_property_is_computed_again_with_its_history(kind, mode, direction):
    pack, f = CACHING[kind]
    rule = recomputing(f, direction)
    assert_close(MODES[mode](lambda x: rule.apply(pack(x))), backward(lambda x: f(pack(x))))


@pytest.mark.parametrize("forward", [lambda p: p.std, lambda p: p.log_std.exp()])
def test_the_caller_never_finds_a_cached_property_without_history(forward):
    rule = rule_with(forward, vjp=lambda grad, p: Gauss(grad * p.std))
    x = X.clone().requires_grad_()
    p = Gauss(x)
    rule.apply(p).sum().backward()
    p.std.sum().backward()
    assert_close(x.grad, 2 * X.exp())


def test_a_cached_property_that_is_constant_or_random_is_kept():
    @dataclass
    class Noisy:
        x: torch.Tensor
        table = functools.cached_property(lambda self: torch.arange(3).to(self.x))
        noise = functools.cached_property(lambda self: self.x + torch.randn_like(self.x))

    rule = rule_with(lambda p: p.x * p.table + p.noise, vjp=lambda grad, p: Noisy(grad * (p.table + 1)))
    rule.apply(p := Noisy(X.clone().requires_grad_())).sum().backward()
    assert {"table", "noise"} <= vars(p).keys()


def by_autograd(f, x, grad):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(f(x), x, grad)[0]


@pytest.mark.parametrize("pull", [by_autograd, lambda f, x, grad: func.vjp(f, x)[1](grad)[0]])
def test_a_cache_in_a_global(pull):
    cache = {}

    def f(x):
        if not cache:
            cache["exp"] = x.exp()
        return x * cache["exp"]

    with pytest.raises(RuleError, match="count as a constant"):
        backward(rule_with(f, vjp=lambda grad, x: pull(f, x, grad)).apply)


@pytest.mark.parametrize("direction", ["vjp", "jvp"])
@pytest.mark.parametrize(
    "make",
    [
        lambda w, t: t.cos() * 2,
        lambda w, t: w.detach().abs().max(),
        lambda w, t: (w > 0).to(w) + t,
        lambda w, t: w.sign(),
        lambda w, t: torch.arange(3).to(w).sin(),
    ],
)
def test_a_cached_constant_is_one(make, direction):
    rule = recomputing(lambda m: m(), direction)
    assert_close(backward(lambda x: rule.apply(Lazy(x, make))), backward(lambda x: Lazy(x, make)()))


@pytest.mark.parametrize("direction", ["vjp", "jvp"])
def test_an_activation_that_is_stored_anew_is_no_cache(direction):
    def f(state):
        state["last"] = state["x"].sin()
        return state["last"] * 2

    assert_close(backward(lambda x: recomputing(f, direction).apply({"x": x})), 2 * X.cos())


@pytest.mark.parametrize(
    "derivative",
    [
        {"vjp": lambda grad, s: {"h": 0, "x": grad * s["h"].cos() * s["h"]}},
        {"vjp": lambda grad, s: {"h": 0, "x": torchrules.vjp(torch.sin, s["h"])[1](grad * s["h"])[0]}},
        {"vjp": lambda grad, s: {"h": 0, "x": by_autograd(torch.sin, s["h"], grad) * s["h"]}},
        {"jvp": lambda t, s: torchrules.jvp(torch.sin, (s["h"],), (t["x"] * s["h"],))[1]},
    ],
)
def test_a_stored_value_may_be_used_by_hand_or_as_the_variable(derivative):
    rule = rule_with(lambda s: s.setdefault("h", s["x"].exp()).sin(), **derivative)
    assert_close(backward(lambda x: rule.apply({"x": x})), X.exp().cos() * X.exp())


class Stateful(nn.Module):
    """Runs `step(self, x)`, which may keep anything in `self.state`."""

    def __init__(self, step, state=None):
        super().__init__()
        self.weight, self.step, self.state = nn.Parameter(X.cos()), step, state

    def forward(self, x):
        return self.step(self, x)


def with_autograd(grad, m, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        slopes = torch.autograd.grad(m(x), [x, *m.parameters()], grad, materialize_grads=True)
    return dict(zip(dict(m.named_parameters()), slopes[1:])), slopes[0]


def with_functional_call(grad, m, x):
    return func.vjp(lambda p, x: func.functional_call(m, p, (x,)), dict(m.named_parameters()), x)[1](grad)


def call(m, x):
    return m(x)


STYLES = {
    "vjp": {"vjp": lambda grad, m, x: torchrules.vjp(call, m, x)[1](grad)},
    "jvp": {"jvp": lambda tangent, m, x: torchrules.jvp(call, (m, x), tangent)[1]},
    "autograd": {"vjp": with_autograd},
    "functional_call": {"vjp": with_functional_call},
}


def gradients(apply, m):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(apply(m, x).sin().sum(), [x, *m.parameters()])


def warm_start(m, x):
    out = (m.weight * x + (0 if m.state is None else m.state)).tanh()
    m.state = out.detach()
    return out


def growing_list(m, x):
    out = m.weight * x * (1 + sum(m.state))
    m.state.append(x.detach())
    return out


def running_scale(m, x):
    out = m.weight * x / (1 + m.state)
    m.state = (m.state + out.detach().abs().max().item()) / 2
    return out


def cached_view(m, x):
    m.state = m.weight.view(3) if m.state is None else m.state
    return m.state * x


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("step", "state", "words"),
    [
        (warm_start, lambda: None, "uses and updates `m.state`"),
        (growing_list, list, r"uses and updates `m.state\[0\]`"),
        (running_scale, lambda: 1.0, "uses and updates `m.state`"),
        (cached_view, lambda: None, "reads `m.state`"),
    ],
)
def test_state_that_would_differ_the_second_time_is_refused(step, state, words, style):
    with pytest.raises(RuleError, match=words):
        gradients(rule_with(call, **STYLES[style]).apply, Stateful(step, state()))


def warm_up(m, x):
    m.state += 1
    return m.weight * x * min(m.state / 2, 1)


def alternates(m, x):
    m.state += 1
    return (m.weight * x).sin() if m.state % 2 else (m.weight * x).cos()


def first_call(m, x):
    out = m.weight * x * x if m.state else m.weight * x
    m.state = False
    return out


def deepens(m, x):
    m.state.append("layer")
    for _ in m.state:
        x = (m.weight * x).sin()
    return x


def takes_turns(m, x):
    m.state["turn"] = 1 - m.state["turn"]
    return [torch.sin, torch.cos][m.state["turn"]](m.weight * x)


def appears(m, x):
    out = m.weight * x * (1 + hasattr(m, "seen"))
    m.seen = "yes"
    return out


def by_computed_name(m, x):
    m.state += 1
    return m.weight * x * vars(m)["STATE".lower()]


ADVANCING = [
    (warm_up, lambda: 0),
    (alternates, lambda: 0),
    (first_call, lambda: True),
    (deepens, list),
    (takes_turns, lambda: {"turn": 0}),
    (appears, lambda: None),
    (by_computed_name, lambda: 0),
]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("step", "state"), ADVANCING)
def test_a_count_or_a_flag_that_decides_the_result_is_refused(step, state, style):
    with pytest.raises(RuleError, match=r"uses and updates `m\.(state|seen)"):
        gradients(rule_with(call, **STYLES[style]).apply, Stateful(step, state()))


@pytest.mark.parametrize("style", ["vjp", "jvp"])
@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "vmap(grad)"])
def test_a_count_in_every_mode(mode, style):
    rule = rule_with(call, **STYLES[style])
    m, twin = Stateful(alternates, 0), Stateful(alternates, 0)
    try:
        found = MODES[mode](lambda x: rule.apply(m, x))
    except RuntimeError as error:
        assert re.search(
            "uses and updates|ran it again|write would be lost|cannot be traced|graph", str(error)
        )
    else:
        assert_close(found, MODES[mode](lambda x: twin(x)))


@pytest.mark.parametrize("pull", [by_autograd, lambda f, x, grad: func.vjp(f, x)[1](grad)[0]])
def test_a_count_in_a_variable(pull):
    power = 1

    def f(x):
        nonlocal power
        power += 1
        return x**power

    with pytest.raises(RuleError, match="uses and updates `power`"):
        backward(rule_with(f, vjp=lambda grad, x: pull(f, x, grad)).apply)


def test_a_count_under_recompute():
    state = types.SimpleNamespace(power=1)

    def forward(x):
        state.power += 1
        return torchrules.keep(x**state.power, slope=state.power * x ** (state.power - 1))

    rule = rule_with(forward, vjp=lambda grad, slope: grad * slope, recompute=True)
    assert_close(backward(rule.apply), 2 * X)
    for mode in SECOND_ORDER.values():
        with pytest.raises(RuleError, match="gave other residuals"):
            mode(rule.apply)


def test_a_value_that_forward_leaves_for_the_derivative_is_read_as_it_was_left():
    def unrolled(m, x):
        for _ in range(m.depth):
            x = (m.weight * x).sin()
        return x

    def forward(m, x):
        m.depth = 3
        return unrolled(m, x)

    rule = rule_with(forward, vjp=lambda grad, m, x: torchrules.vjp(unrolled, m, x)[1](grad))
    for before in ({}, {"depth": 1}):
        vars(m := Stateful(None)).update(before)
        assert_close(gradients(rule.apply, m), gradients(forward, Stateful(None)))


TOTAL = torch.zeros(())


def test_the_second_run_leaves_nothing_behind():
    log = []
    TOTAL.zero_()

    def step(m, x):
        m.state = m.state + 1
        log.append("ran")
        TOTAL.add_(1)
        return m.weight * x * (m.state < 100)

    m = Stateful(step, 0)
    found = gradients(rule_with(call, **STYLES["autograd"]).apply, m)
    assert (m.state, log, TOTAL) == (2, ["ran"] * 2, 2)
    assert_close(found, gradients(call, Stateful(step, 0)))


def test_the_second_run_adds_to_no_gradient():
    def step(m, x):
        m.state = m.state + 1
        return m.weight * x

    def vjp(grad, m, x):
        slopes, dx = with_autograd(grad, m, x)
        m.weight.grad += slopes["weight"]
        return 0, dx

    m = Stateful(step, 0)
    m.weight.grad = torch.zeros_like(X)
    rule_with(call, vjp=vjp).apply(m, X).sum().backward()
    assert_close(m.weight.grad, X)


def test_a_count_that_nothing_reads_costs_no_second_run(capsys):
    def step(m, x):
        m.state += 1
        print("ran")
        return m.weight * x

    gradients(rule_with(call, **STYLES["autograd"]).apply, Stateful(step, 0))
    assert capsys.readouterr().out.split() == ["ran"] * 2


def logs(m, x):
    out = m.weight * x * 0.3
    m.total = getattr(m, "total", 0.0) + out.detach().sum().item()
    m.calls, m.last = getattr(m, "calls", 0) + 1, out.detach()
    return out


def fills_once(m, x):
    m.state = x.detach().std() if m.state is None else m.state
    m.last = out = m.weight * x / m.state
    return out


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("step", [logs, fills_once])
def test_state_that_bears_on_no_result_may_change(step, style):
    rule = rule_with(call, **STYLES[style])
    assert_close(gradients(rule.apply, Stateful(step)), gradients(call, Stateful(step)))


@pytest.mark.parametrize("style", ["vjp", "autograd"])
def test_a_buffer_that_is_advanced_in_place(style):
    rule = rule_with(call, mutates=("m",), **STYLES[style])
    with pytest.raises(RuleError, match=r"uses and updates `m\.weight_u`|in place"):
        gradients(rule.apply, nn.utils.spectral_norm(nn.Linear(3, 3).double()))


def test_batch_norm_is_right_though_it_updates_its_buffers():
    rule = rule_with(call, mutates=("m",), **STYLES["vjp"])

    def make():
        return nn.Sequential(nn.Unflatten(0, (3, 1)), nn.BatchNorm1d(1)).double()

    assert_close(gradients(rule.apply, make()), gradients(call, make()))


@pytest.mark.parametrize("style", STYLES)
def test_a_cache_that_torch_keeps(style):
    m = nn.Linear(3, 3).double()
    parametrize.register_parametrization(m, "weight", nn.Tanh())
    with parametrize.cached(), pytest.raises(RuleError, match="count as a constant"):
        gradients(rule_with(call, **STYLES[style]).apply, m)


def cached_parameter(m, x):
    m.state = m.state or Normal(m.weight, m.weight, validate_args=False)
    return m.state.mean * x


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda apply, m: gradients(lambda m, x: checkpoint(apply, m, x, use_reentrant=False), m),
        lambda apply, m: torchrules.grad(lambda m: apply(m, X).sum())(m),
    ],
    ids=["checkpoint", "transform"],
)
def test_a_cache_that_holds_a_parameter_of_which_the_derivative_has_a_copy(differentiate):
    with pytest.raises(RuleError, match="count as a constant"):
        differentiate(rule_with(call, **STYLES["functional_call"]).apply, Stateful(cached_parameter))


def test_a_cache_that_holds_the_parameter_itself():
    found = gradients(rule_with(call, **STYLES["vjp"]).apply, Stateful(cached_parameter))
    assert_close(found, gradients(call, Stateful(cached_parameter)))
    with pytest.raises(RuleError, match="count as a constant"):
        gradients(rule_with(call, **STYLES["functional_call"]).apply, Stateful(cached_parameter))
    with pytest.raises(RuleError, match=r"stores `m\.weight`"):
        gradients(rule_with(call, mutates=("m",), **STYLES["vjp"]).apply, Stateful(cached_parameter))


def kernel(x, y):
    return x * y + x.sin() if x is y else x * y


def kernel_vjp(grad, x, y):
    return grad * (y + x.cos() * (x is y)), grad * x


def kernel_jvp(tangent, x, y):
    return tangent[0] * (y + x.cos() * (id(x) == id(y))) + tangent[1] * x


@pytest.mark.parametrize("forward", [kernel, lambda x, y: UNPROVABLE(kernel(x, y))])
@pytest.mark.parametrize("derivative", [{"vjp": kernel_vjp}, {"jvp": kernel_jvp}])
def test_a_tensor_that_is_passed_twice_is_one_in_every_method(forward, derivative):
    rule = rule_with(forward, **derivative)
    for _ in range(2):
        assert_close(backward(lambda x: rule.apply(x, x * 1)), 2 * X)
        assert_close(rule.apply(X, X), kernel(X, X))
        assert_close(backward(lambda x: rule.apply(x, x)), 2 * X + X.cos())
    for name, mode in MODES.items():
        assert_close(mode(lambda x: rule.apply(x, x)), 2 * X + X.cos(), msg=name)
    for name, mode in SECOND_ORDER.items():
        assert_close(mode(lambda x: rule.apply(x, x)), 2 - X.sin(), msg=name)


def test_a_transform_that_would_part_a_compared_pair_is_refused():
    rule = rule_with(kernel, vjp=lambda grad, x, y: torchrules.vjp(kernel, x, y)[1](grad))
    with pytest.raises(RuleError, match="takes `x` and `y` for two tensors"):
        backward(lambda x: rule.apply(x, x))


def by_two_leaves(grad, pair):
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in pair]
        return torch.autograd.grad(kernel(*leaves), leaves, grad)


@pytest.mark.parametrize(
    "derivative",
    [
        {"vjp": lambda grad, pair: func.vjp(kernel, *pair)[1](grad)},
        {"vjp": lambda grad, pair: torchrules.vjp(kernel, *pair)[1](grad)},
        {"vjp": by_two_leaves},
        {"jvp": lambda tangent, pair: func.jvp(kernel, pair, tangent)[1]},
    ],
)
def test_a_pair_in_one_structure_is_not_parted_either(derivative):
    rule = rule_with(lambda pair: kernel(*pair), **derivative)
    with pytest.raises(RuleError, match=r"takes the places of `pair\[0\]` for two"):
        backward(lambda x: rule.apply((x, x)))


@pytest.mark.parametrize("direction", ["vjp", "jvp"])
def test_a_structure_that_is_differentiated_whole_keeps_its_pair(direction):
    rule = recomputing(lambda pair: kernel(*pair), direction)
    assert_close(backward(lambda x: rule.apply((x, x))), 2 * X + X.cos())


def test_code_that_an_argument_brings_sees_one_tensor_too():
    by_option = rule_with(lambda x, y, *, k: k(x, y), vjp=kernel_vjp)
    by_input = rule_with(lambda k, x, y: k(x, y), vjp=lambda grad, x, y: (0, *kernel_vjp(grad, x, y)))
    for f in (lambda x: by_option.apply(x, x, k=kernel), lambda x: by_input.apply(kernel, x, x)):
        assert_close(f(X.clone().requires_grad_()), kernel(X, X))
        assert_close(backward(f), 2 * X + X.cos())


def test_a_comparison_with_a_constant_leaves_a_repeated_tensor_alone():
    def f(x, y):
        return x * y if y is not None and y.dtype is torch.float64 and x.dtype is y.dtype else x

    rule = rule_with(f, vjp=lambda grad, x, y: torchrules.vjp(f, x, y)[1](grad))
    assert_close(backward(lambda x: rule.apply(x, x)), 2 * X)


class Classic(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.parametrize(
    ("f", "words"),
    [
        (lambda x: Classic.apply(x), "from_function"),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=False), "uses a checkpoint"),
    ],
)
def test_what_torch_func_cannot_run_is_explained(f, words):
    with pytest.raises(RuleError, match=f"(?s)Mine.vjp .*{words}"):
        backward(recomputing(f, "vjp").apply)


@pytest.mark.parametrize("style", ["vjp", "jvp"])
@pytest.mark.parametrize("mode", ["backward", "forward_ad", "func.grad", "jacfwd", "checkpoint"])
def test_a_buffer_that_is_being_differentiated_gets_its_gradient(mode, style):
    def through(apply):
        def f(mask):
            m = Stateful(lambda m, x: m.mask.sin() * x * m.weight)
            m.register_buffer("mask", mask)
            return apply(m, X)

        return f

    assert_close(MODES[mode](through(rule_with(call, **STYLES[style]).apply)), backward(through(call)))


def test_a_recurrent_layer_under_functional_call():
    def f(m, x):
        return m(x)[0]

    rule = rule_with(f, vjp=lambda grad, m, x: torchrules.vjp(f, m, x)[1](grad))
    outer = Stateful(lambda m, x: m.apply_(m.state, x), nn.GRU(1, 2).double())
    found = []
    for outer.apply_ in (rule.apply, f):
        found.append(
            func.grad(lambda p: func.functional_call(outer, p, (X[:, None],)).sum())(
                dict(outer.named_parameters())
            )
        )
    assert_close(*found)


def test_shares_by_name_are_added_even_if_they_are_one_tensor():
    m = nn.Module()
    m.a = m.b = nn.Parameter(X.clone())
    rule = rule_with(lambda m: m.a + m.b, vjp=lambda grad: {"a": grad, "b": grad})
    assert_close(torch.autograd.grad(rule.apply(m).sum(), m.a)[0], torch.full_like(X, 2))


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "checkpoint"])
def test_a_forward_that_takes_a_gradient(mode):
    def forward(x):
        return torchrules.keep(x.sin(), slope=func.grad(lambda x: x.sin().sum())(x))

    assert_close(MODES[mode](rule_with(forward, vjp=lambda grad, slope: grad * slope).apply), X.cos())


FUNCTIONAL = {
    "jacobian": lambda grad, x: (
        grad * torch.autograd.functional.jacobian(lambda x: x.sin().sum(), x, create_graph=True)
    ),
    "vjp": lambda grad, x: torch.autograd.functional.vjp(torch.sin, x, grad, create_graph=True)[1],
    "jvp": lambda grad, x: torch.autograd.functional.jvp(torch.sin, x, grad, create_graph=True)[1],
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("how", FUNCTIONAL)
def test_autograd_that_skips_results_without_a_graph_never_gives_zeros(how, mode):
    rule = rule_with(vjp=torch.enable_grad()(lambda grad, x: FUNCTIONAL[how](grad, x)))
    with contextlib.nullcontext() if mode in ("backward", "checkpoint") else contextlib.suppress(RuleError):
        assert_close(MODES[mode](rule.apply), X.cos())


class Queued:
    def __init__(self, step, count):
        self.weight, self.step = X.clone().requires_grad_(), step
        self.queue = collections.deque(torch.arange(2.0, 2 + count))
        self.front, self.back = torch.tensor(2.0), torch.tensor(3.0)

    def __call__(self, x):
        return self.weight * x * self.step(self, x)


def swapped(m, x):
    m.front, m.back = m.back, m.front
    return m.front


def by_its_weight(grad, f, x):
    gradient = torchrules.vjp(lambda f: f.weight.sum(), f)[1](torch.ones((), dtype=X.dtype))[0]
    with torch.enable_grad():
        (found,) = torch.autograd.grad(f(x), f.weight, grad)
    gradient.weight = found
    return gradient, 0


@pytest.mark.parametrize("vjp", [recomputed, by_its_weight])
@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize(
    "step",
    [lambda m, x: m.queue.popleft(), lambda m, x: m.queue.append(x.detach()) or m.queue.popleft(), swapped],
    ids=["pool", "delay", "swap"],
)
def test_tensors_that_forward_moved_along_are_refused(step, count, vjp):
    out = rule_with(lambda f, x: f(x), vjp=vjp).apply(Queued(step, count), X)
    with pytest.raises(RuleError, match=r"the next step|both used and replaced"):
        out.sum().backward()


@pytest.mark.parametrize("vjp", [recomputed, by_its_weight])
def test_a_log_of_tensors_may_move_along(vjp):
    model = Queued(lambda m, x: m.queue.rotate() or 3, 4)
    rule_with(lambda f, x: f(x), vjp=vjp).apply(model, X).sum().backward()
    assert_close(model.weight.grad, 3 * X)
