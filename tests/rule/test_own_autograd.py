"""Derivatives that differentiate code by themselves, which must see what `forward` saw."""

import functools
from dataclasses import dataclass

import pytest
import torch
from torch import func, nn
from torch.distributions import Bernoulli, Categorical, Normal
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchrules
from tests.rule.helpers import MODES, SECOND_ORDER, UNPROVABLE, X, backward, rule_with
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
        assert_close(found, MODES[mode](lambda x: f(pack(x)).expand(3)))


def test_the_cache_is_named_and_filling_it_first_is_a_fix():
    rule = recomputing(lambda p: p.std * 2, "vjp")
    with pytest.raises(RuleError, match=r"reads `p\.std`"):
        backward(lambda x: rule.apply(Gauss(x)))
    assert_close(backward(lambda x: rule.apply(((p := Gauss(x)).std, p)[1])), 2 * X.exp())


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
        (running_scale, lambda: 1.0, "uses and updates a number"),
        (cached_view, lambda: None, "reads `m.state`"),
    ],
)
def test_state_that_would_differ_the_second_time_is_refused(step, state, words, style):
    with pytest.raises(RuleError, match=words):
        gradients(rule_with(call, **STYLES[style]).apply, Stateful(step, state()))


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
