"""A module that a derivative differentiates must give what it gave `forward`."""

import contextlib
import gc
import random
import weakref
from unittest import mock

import pytest
import torch
from torch import func, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint

import torchrules
from tests.rule.helpers import by_autograd, compiled, offloaded, recomputed, rule_with
from torchrules import RuleError

DIFFERS = "differentiates a .* that gives other results than it gave forward"
DERIVATIVES = pytest.mark.parametrize("vjp", [recomputed, by_autograd])


def seeded(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(len(shape)))


def net(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.GELU(), nn.Linear(4, 4)).double()


def again(vjp=recomputed, **members):
    return rule_with(lambda f, x: f(x), vjp=vjp, **members)


def gradient(f, x, around=contextlib.nullcontext, between=lambda: None):
    x = x.clone().requires_grad_()
    with around():
        out = f(x)
    between()
    return torch.autograd.grad(out.sin().sum(), x)[0]


class ByGradMode(nn.Module):
    def forward(self, x):
        return x.tanh() if torch.is_grad_enabled() else x.sign()


class ByHistory(nn.Module):
    def forward(self, x):
        return x * (2 if (x * 1).requires_grad else 1)


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return 2 * result if op is nn.functional.gelu else result


@DERIVATIVES
@pytest.mark.parametrize("part", [ByGradMode, ByHistory])
def test_a_module_that_depends_on_grad_mode_is_refused(vjp, part):
    model, rule = net(part()), again(vjp)
    with pytest.raises(RuleError, match=DIFFERS):
        gradient(lambda x: rule.apply(model, x), seeded(5, 4))


MODES = {
    "func.grad": lambda f, x: func.grad(lambda x: f(x).sin().sum())(x),
    "vmap(grad)": lambda f, x: func.vmap(func.grad(lambda x: f(x).sin().sum()))(x),
    "vmap over columns": lambda f, x: gradient(func.vmap(f, 1, 1), x.T),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "hessian": lambda f, x: func.hessian(lambda x: f(x).sin().sum())(x),
    "checkpoint": lambda f, x: gradient(lambda x: checkpoint(f, x, use_reentrant=False), x),
    "compile": lambda f, x: gradient(compiled(f), x),
    "offloaded": lambda f, x: gradient(offloaded(f), x),
}


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_every_mode_refuses_it_and_takes_a_module_that_agrees(mode):
    rule, sound, unsound = again(), net(), net(ByGradMode())
    torch.testing.assert_close(mode(lambda x: rule.apply(sound, x), seeded(5, 4)), mode(sound, seeded(5, 4)))
    with pytest.raises(RuleError, match=DIFFERS):
        mode(lambda x: rule.apply(unsound, x), seeded(5, 4))


@DERIVATIVES
@pytest.mark.parametrize(
    "around",
    [
        lambda: register_module_forward_hook(lambda module, args, out: 2 * out),
        lambda: mock.patch("torch.nn.functional.gelu", lambda x, approximate: x.relu()),
        Doubling,
    ],
    ids=["global hook", "patch", "mode"],
)
def test_what_surrounded_forward_alone_is_refused(vjp, around):
    model, rule = net(), again(vjp)
    with pytest.raises(RuleError, match=DIFFERS):
        gradient(lambda x: rule.apply(model, x), seeded(5, 4), around)


@DERIVATIVES
def test_a_hook_that_only_looks_may_surround_forward_alone(vjp):
    model, rule, seen = net(), again(vjp), []

    def around():
        return register_module_forward_hook(lambda module, args, out: seen.append(type(module)))

    found = gradient(lambda x: rule.apply(model, x), seeded(5, 4), around)
    assert seen == [nn.Linear, nn.GELU, nn.Linear, nn.Sequential]
    torch.testing.assert_close(found, gradient(model, seeded(5, 4)))


def train_once(model):
    model.train()(3 * seeded(9, 4))
    model.eval()


@DERIVATIVES
@pytest.mark.parametrize(
    "change",
    [
        train_once,
        lambda model: model[0].weight.data.clamp_(-0.1, 0.1),
        lambda model: model[3].weight.detach().numpy().fill(1),
    ],
    ids=["batch norm", "data", "numpy"],
)
def test_a_write_that_torch_does_not_count_is_refused_at_any_step(vjp, change):
    model, rule = net(nn.BatchNorm1d(4)).eval(), again(vjp)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        rule.apply(model, seeded(5, 4)).sum().backward()
        optimizer.step()
    with pytest.raises(RuleError, match=DIFFERS):
        gradient(lambda x: rule.apply(model, x), seeded(5, 4), between=lambda: change(model))


@DERIVATIVES
def test_an_uncounted_write_to_the_input_is_refused(vjp):
    x = seeded(5, 4).requires_grad_()
    out = again(vjp).apply(net(), x)
    x.data.add_(1)
    with pytest.raises(RuleError, match=DIFFERS):
        out.sum().backward()


def test_a_frozen_module_in_a_global_is_held_to_it_too():
    model = net(ByGradMode()).requires_grad_(False)
    rule = rule_with(lambda x: model(x), vjp=lambda grad, x: func.vjp(model, x)[1](grad)[0])
    for _ in range(2):
        with pytest.raises(RuleError, match=DIFFERS):
            gradient(rule.apply, seeded(5, 4))


def test_a_jvp_is_held_to_it():
    def jvp(tangent, f, x):
        return torchrules.jvp(lambda f, x: f(x), (f, x), tangent)[1]

    model, rule = net(), rule_with(lambda f, x: f(x), jvp=jvp)
    with pytest.raises(RuleError, match=DIFFERS):
        gradient(lambda x: rule.apply(model, x), seeded(5, 4), Doubling)


def test_any_call_of_a_loop_counts_with_its_keywords_and_results():
    class Step(nn.Linear):
        def forward(self, *, state, gain):
            return {"next": gain * ByGradMode()(super().forward(state["x"])), "gain": gain}

    def forward(f, x):
        for gain in (0.5, 1.0, 2.0):
            last, x = x, f(state={"x": x}, gain=gain)["next"]
        return torchrules.keep(x, last=last)

    def vjp(grad, f, last):
        return torchrules.vjp(lambda f, x: f(state={"x": x}, gain=2.0)["next"], f, last)[1](grad)

    model, rule = Step(4, 4).double(), rule_with(forward, vjp=vjp)
    with pytest.raises(RuleError, match="differentiates a Step"):
        gradient(lambda x: rule.apply(model, x), seeded(5, 4))


def test_a_surrogate_may_differ():
    model, rule = net(ByGradMode()), again(surrogate=True)
    x = seeded(5, 4).requires_grad_()
    found = torch.autograd.grad(rule.apply(model, x).sum(), x)
    torch.testing.assert_close(found, torch.autograd.grad(model(x).sum(), x))


class Slope(nn.Linear):
    """A shift changes its results, and not their derivative."""

    shift = False

    def forward(self, x, shift=False):
        return super().forward(x) + 10 * (shift or self.shift)


def by_argument(f, x):
    return f(x, shift=True)


def by_attribute(f, x):
    f.shift = True
    try:
        return f(x)
    finally:
        del f.shift


def by_weights(f, x):
    return func.functional_call(f, {"bias": f.bias + 10}, x)


def by_one_element(f, x):
    moved = torch.zeros_like(x)
    moved[3, 1] = 1000
    return f(x + moved)


@pytest.mark.parametrize("other", [by_argument, by_attribute, by_weights, by_one_element])
def test_another_call_of_the_module_may_give_other_results(other):
    model = Slope(4, 4).double()
    rule = again(lambda grad, f, x: torchrules.vjp(other, f, x)[1](grad))
    found = gradient(lambda x: rule.apply(model, x), seeded(4, 4))
    torch.testing.assert_close(found, gradient(model, seeded(4, 4)))


def test_two_modules_of_one_class_are_told_apart():
    def vjp(grad, pair, x):
        return torchrules.vjp(lambda pair, x: pair[1](x) + 0 * pair[0](x), pair, x)[1](grad)

    pair = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]).double()
    rule = rule_with(lambda pair, x: pair[1](x), vjp=vjp)
    found = gradient(lambda x: rule.apply(pair, x), seeded(5, 4))
    torch.testing.assert_close(found, gradient(pair[1], seeded(5, 4)))


def test_a_derivative_may_replay_one_draw_of_several():
    def forward(f, x):
        states, outs = zip(*[(torch.get_rng_state(), f(x)) for _ in range(3)])
        return torchrules.keep(outs[1], state=states[1])

    def vjp(grad, f, x, state):
        with torch.random.fork_rng():
            torch.set_rng_state(state)
            return recomputed(grad, f, x)

    model, rule = net(nn.Dropout()), rule_with(forward, vjp=vjp, random=True)
    torch.manual_seed(1)
    found = gradient(lambda x: rule.apply(model, x), seeded(5, 4))
    torch.manual_seed(1)
    torch.testing.assert_close(found, gradient(lambda x: [model(x), model(x)][1], seeded(5, 4)))


class Rounded(nn.Linear):
    """As a module whose kernels round otherwise with grad mode on."""

    def __init__(self, dtype, is_residual):
        super().__init__(4, 4, dtype=torch.float64)
        self.through, self.is_residual = dtype, is_residual

    def forward(self, x):
        exact = super().forward(x)
        rounded = exact.to(self.through).double() if torch.is_grad_enabled() else exact
        return rounded - exact.detach() if self.is_residual else rounded


@pytest.mark.parametrize("is_residual", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_is_no_difference(dtype, is_residual):
    model, rule = Rounded(dtype, is_residual), again()
    found = gradient(lambda x: rule.apply(model, x), seeded(5, 4))
    torch.testing.assert_close(found, gradient(model, seeded(5, 4)), atol=0.02, rtol=0.02)


LAYERS = [
    lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True).eval(),
    lambda: nn.Sequential(nn.Conv1d(6, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.ReLU()),
    lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(6).eval(), nn.LayerNorm(8), nn.Softmax(-1)),
    lambda: nn.LSTM(8, 8, 2, batch_first=True),
    lambda: nn.GRU(8, 8, batch_first=True),
]


@pytest.mark.parametrize("seed", range(20))
def test_torchs_layers_agree_with_themselves(seed):
    choices = random.Random(seed)
    torch.manual_seed(seed)
    model = LAYERS[seed % len(LAYERS)]()
    x = (torch.randn(6, 3, 8) * choices.choice([1e-3, 1, 30])).transpose(0, 1)
    is_half = seed % len(LAYERS) < 3 and choices.random() < 0.5

    def run(f, x):
        return (out[0] if isinstance(out := f(x), tuple) else out).float()

    def vjp(grad, f, x):
        with torch.enable_grad():
            return None, torch.autograd.grad(run(f, x), x, grad)[0]

    def around():
        return torch.autocast("cpu", enabled=is_half)

    rule = rule_with(run, vjp=vjp)
    model.requires_grad_(False)
    found, expected = (
        gradient(f, x, around) for f in (lambda x: rule.apply(model, x), lambda x: run(model, x))
    )
    torch.testing.assert_close(found, expected, atol=0.05 * float(expected.abs().max()), rtol=0)


def test_the_check_leaves_no_hook_and_holds_no_weights():
    hooks = nn.modules.module
    model, rule = net(), again()
    with pytest.raises(RuntimeError, match="shapes"):
        rule.apply(model, seeded(5, 3))
    out = rule.apply(model, seeded(5, 4))
    out.sum().backward()
    assert not hooks._global_forward_hooks and not hooks._global_forward_hooks_with_kwargs
    memory = weakref.ref(model[0].weight.untyped_storage())
    del model, out
    gc.collect()
    assert memory() is None


class Stateful(nn.Module):
    def __init__(self, step, start=0):
        super().__init__()
        self.weight = nn.Parameter(seeded(4))
        self.register_buffer("count", torch.tensor(start))
        self.step, self.scale, self.seen, self.cache = step, None, [], torch.zeros(0)

    def forward(self, x):
        return self.step(self, self.weight * x)


def counted(f, h):
    return h * f.count.add_(1).clone()


def counted_in_python(f, h):
    return h * f.count.add_(1).item()


def warmed_up(f, h):
    return h * (1 if f.count.add_(1) < 2 else 10)


def flagged(f, h):
    was_set = bool(f.count)
    f.count.fill_(1)
    return h * (10 if was_set else 1)


def calibrated(f, h):
    if f.scale is None:
        f.scale = 3 * h.detach().abs().max()
        return h
    return h / f.scale


def by_length(f, h):
    f.seen.append(h.detach())
    return h * len(f.seen)


def by_shape(f, h):
    f.cache = h.new_zeros(f.cache.shape[0] + 1)
    return h * f.cache.shape[0]


@DERIVATIVES
@pytest.mark.parametrize("start", [0, 0.0])
@pytest.mark.parametrize(
    "step", [counted, counted_in_python, warmed_up, flagged, calibrated, by_length, by_shape]
)
def test_state_that_forward_advanced_is_refused_however_it_is_read(step, start, vjp):
    model, rule = Stateful(step, start), again(vjp, mutates=("f",))
    with pytest.raises(RuleError, match=f"{DIFFERS}|the next step"):
        gradient(lambda x: rule.apply(model, x), seeded(5, 4))


@DERIVATIVES
def test_an_integer_that_steers_a_few_elements_is_refused(vjp):
    def without_one_row(f, h):
        return h * (torch.arange(len(h)) != f.count.add_(1))[:, None]

    model, rule = Stateful(without_one_row), again(vjp, mutates=("f",))
    with pytest.raises(RuleError, match=r"`f.count`.*the next step"):
        gradient(lambda x: rule.apply(model, x), seeded(50, 4))


def logged(f, h):
    if f.count.add_(1) % 2:
        f.seen.append(h.detach().mean())
    return h.sin()


def used_at_once(f, h):
    if f.scale is None:
        f.scale = h.detach().abs().max()
    return h / f.scale


@DERIVATIVES
@pytest.mark.parametrize("step", [logged, used_at_once])
def test_state_that_changes_no_result_is_taken(step, vjp):
    model, twin, rule = Stateful(step), Stateful(step), again(vjp, mutates=("f",))
    for _ in range(3):
        found = gradient(lambda x: rule.apply(model, x), seeded(5, 4))
        torch.testing.assert_close(found, gradient(twin, seeded(5, 4)))


def test_layers_that_change_places_are_refused():
    class Turns(nn.ModuleList):
        def forward(self, x):
            self[0], self[1] = self[1], self[0]
            return self[1](self[0](x).tanh())

    model, rule = Turns([nn.Linear(4, 4), nn.Linear(4, 4)]).double(), again()
    with pytest.raises(RuleError, match="the next step"):
        gradient(lambda x: rule.apply(model, x), seeded(5, 4))


def test_the_result_of_another_call_is_no_excuse():
    class Stuck(nn.Linear):
        def forward(self, x):
            return super().forward(x + 1 if torch.is_grad_enabled() else x)

    def forward(f, x):
        return [f(2 * x), f(2 * x + 1)][0]

    model = Stuck(4, 4).double()
    rule = rule_with(forward, vjp=lambda grad, f, x: torchrules.vjp(lambda f, x: f(2 * x), f, x)[1](grad))
    with pytest.raises(RuleError, match=DIFFERS):
        gradient(lambda x: rule.apply(model, x), seeded(5, 4))
