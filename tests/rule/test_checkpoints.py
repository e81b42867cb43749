"""What a checkpoint cannot recompute: a `forward` whose state, options or saved tensors have changed."""

import contextlib
import functools
import itertools
import random
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import (
    checkpoint,
    create_selective_checkpoint_contexts,
)

from tests.rule.helpers import UNPROVABLE, X, backward, compiled, recomputed, rule_with
from torchrules import RuleError, keep, opaque

SHELF = types.SimpleNamespace()


def declared(is_read):
    def forward(x, *, peak):
        peak.lerp_(x.abs().max(), 0.5)
        scale = peak.clone() if is_read else torch.ones_like(peak)
        return keep(x / scale, scale=scale)

    rule = rule_with(forward, vjp=lambda grad, scale: grad / scale, mutates=("peak",))
    peak = torch.tensor(10.0).double()
    return lambda x: rule.apply(x, peak=peak)


def observing(place, mark=lambda f: f):
    def make(is_read):
        def forward(x, *, state):
            state = state or SHELF
            state.peak = (state.peak + x.abs().max()) / 2
            scale = state.peak.clone() if is_read else torch.ones_like(state.peak)
            return keep(x / scale, scale=scale)

        rule, state = rule_with(mark(forward), vjp=lambda grad, scale: grad / scale), place()
        (state or SHELF).peak = torch.tensor(10.0).double()
        return lambda x: rule.apply(x, state=state)

    return make


def captured(is_read):
    peak = torch.tensor(10.0).double()

    def forward(x):
        scale = peak.mul_(0.5).clone() if is_read else torch.ones_like(peak.mul_(0.5))
        return keep(x / scale, scale=scale)

    return rule_with(forward, vjp=lambda grad, scale: grad / scale).apply


STATES = {
    "mutates": declared,
    "global": observing(lambda: None),
    "module": observing(nn.Module),
    "opaque": observing(nn.Module, opaque),
    "captured": captured,
}


def gradient(f, reentrant):
    x = X.clone().requires_grad_()
    checkpoint(lambda x: f(f(x).sin()).sin() + f(x).sin(), x, use_reentrant=reentrant).sum().backward()
    return x.grad


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("state", STATES)
def test_state_that_the_results_depend_on(state, reentrant):
    with pytest.raises(RuleError, match="other results when a checkpoint ran it again"):
        gradient(STATES[state](True), reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("state", STATES)
def test_statistics_that_are_only_kept(state, reentrant):
    assert_close(gradient(STATES[state](False), reentrant), gradient(lambda x: x, reentrant))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_count_beside_a_draw(reentrant):
    calls = []

    def forward(x):
        calls.append(1)
        return keep(x * (mask := torch.rand_like(x)), mask=mask)

    rule = rule_with(forward, vjp=lambda grad, mask: grad * mask, random=True)
    torch.manual_seed(0)
    found = gradient(rule.apply, reentrant)
    torch.manual_seed(0)
    assert_close(found, gradient(lambda x: x * torch.rand_like(x), reentrant))


def changing_the_output(f):
    return lambda x: f(x).mul_(3).sin()


def changing_the_input(f):
    def run(x):
        hidden = x * 1
        out = f(hidden)
        hidden[1:].mul_(3)
        return out.sin() + f(hidden)

    return run


@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["closed", "opaque"])
@pytest.mark.parametrize(
    "convert", [lambda f: f, lambda f: lambda x: torch.vmap(f)(x)], ids=["plain", "vmap"]
)
@pytest.mark.parametrize("program", [changing_the_output, changing_the_input])
def test_a_saved_tensor_that_is_changed_later_in_the_checkpoint(program, mark, convert):
    by_output = rule_with(mark(lambda x: x.exp()), partials=lambda out: out)
    by_input = rule_with(mark(lambda x: x.exp()), vjp=lambda grad, x: grad * x.exp())
    rule, other = (by_output, by_input) if program is changing_the_output else (by_input, by_output)
    expected = backward(program(lambda x: x.clone().exp().clone()))
    assert_close(
        backward(lambda x: checkpoint(program(convert(other.apply)), x, use_reentrant=False)), expected
    )
    with pytest.raises(RuleError, match="later in the same checkpoint"):
        backward(lambda x: checkpoint(program(convert(rule.apply)), x, use_reentrant=False))


def test_a_checkpoints_result_may_be_changed_after_it():
    rule = rule_with(lambda x: x.exp(), partials=lambda out: out)
    assert_close(backward(lambda x: checkpoint(rule.apply, x, use_reentrant=False).mul_(3)), 3 * X.exp())


def test_a_buffer_that_each_checkpoint_fills_again():
    rule, gain = (
        rule_with(lambda x, gain: x * gain, vjp=lambda grad, gain: (grad * gain, 0)),
        torch.ones_like(X),
    )

    def twice(x):
        for _ in range(2):
            x = checkpoint(lambda x: rule.apply(x, gain.fill_(2)).sin(), x, use_reentrant=False)
        return x

    assert_close(backward(twice), backward(lambda x: (2 * (2 * x).sin()).sin()))


def by_option(mark):
    rule = rule_with(
        mark(lambda x, *, gain: (x * gain).tanh()), partials=lambda out, gain: gain * (1 - out**2)
    )
    return lambda x, config: rule.apply(x, gain=config.gain)


def by_input(mark):
    rule = rule_with(mark(lambda x, gain: (x * gain).tanh()), vjp=lambda grad, out: (grad * (1 - out**2), 0))
    return lambda x, config: rule.apply(x, config.gain)


def in_a_dict(mark):
    rule = rule_with(mark(lambda x, *, own: (x * own["gain"]).tanh()), partials=lambda out: 1 - out**2)
    return lambda x, config: rule.apply(x, own={"gain": config.gain})


def in_an_object(mark):
    rule = rule_with(mark(lambda x, *, config: (x * config.gain).tanh()), partials=lambda out: 1 - out**2)
    return lambda x, config: rule.apply(x, config=config)


def in_a_closure(mark):
    rule = rule_with(mark(lambda x, *, f: f(x).tanh()), partials=lambda out: 1 - out**2)
    return lambda x, config: rule.apply(x, f=lambda x, gain=config.gain: x * gain)


def in_a_global(mark):
    rule = rule_with(mark(lambda x: (x * SHELF.gain).tanh()), partials=lambda out: 1 - out**2)
    return lambda x, config: rule.apply(x)


def watched(forward):
    return functools.wraps(forward)(lambda *args, **kwargs: UNPROVABLE(forward(*args, **kwargs)))


def changed_before_backward(f, reentrant, gain):
    vars(SHELF).clear()
    x, SHELF.gain = X.clone().requires_grad_(), 2.0
    out = checkpoint(lambda x: f(x, SHELF).sin(), x, use_reentrant=reentrant)
    SHELF.gain = gain
    out.sum().backward()
    return x.grad


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mark", [lambda f: f, watched, opaque], ids=["closed", "watched", "opaque"])
@pytest.mark.parametrize("way", [by_option, by_input, in_a_dict, in_an_object, in_a_closure, in_a_global])
def test_a_value_that_changes_before_the_recomputation(way, mark, reentrant):
    f = way(mark)
    unchanged = changed_before_backward(f, reentrant, float("2"))
    assert_close(unchanged, backward(lambda x: f(x, SHELF).sin()))
    with pytest.raises(RuleError, match="between a checkpoint's first run and its recomputation"):
        changed_before_backward(f, reentrant, 3.0)


def test_an_option_that_only_the_derivative_reads():
    rule = rule_with(lambda x, *, gain: x.clone(), partials=lambda gain: -gain)

    def reverse(x, config):
        return rule.apply(x, gain=config.gain)

    assert_close(changed_before_backward(reverse, False, 3.0), -2 * X.cos())
    with pytest.raises(RuleError, match="depends on `gain`"):
        changed_before_backward(reverse, True, 3.0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_options_that_differ_and_change_no_result(reentrant, capsys):
    def forward(x, *, step, saves):
        print("step", step)
        mask = torch.rand_like(x)
        return keep(x * mask, mask=mask if saves else None)

    rule, steps = rule_with(forward, vjp=lambda grad, mask: grad * mask, random=True), itertools.count()
    torch.manual_seed(0)
    found = gradient(lambda x: rule.apply(x, step=next(steps), saves=torch.is_grad_enabled()), reentrant)
    torch.manual_seed(0)
    assert_close(found, gradient(lambda x: x * torch.rand_like(x), reentrant))
    assert capsys.readouterr().out.split()[1::2] == list("012345")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_value_that_the_checkpoint_is_given_may_change(reentrant):
    f, x = by_option(lambda f: f), X.clone().requires_grad_()

    def block(x, gain):
        return f(f(x, types.SimpleNamespace(gain=gain)), types.SimpleNamespace(gain=gain + 1))

    sum(checkpoint(block, x, gain, use_reentrant=reentrant) for gain in (1.0, 2.0)).sum().backward()
    assert_close(x.grad, backward(lambda x: (2 * x.tanh()).tanh() + (3 * (2 * x).tanh()).tanh()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_lambda_that_each_run_makes_anew_costs_no_further_run(reentrant):
    rule = rule_with(lambda x, *, f: f(x), partials=lambda out: out)
    with torch.profiler.profile() as profile:
        gradient(lambda x: rule.apply(x, f=lambda x: x.exp()), reentrant)
    assert sum(event.name == "aten::exp" for event in profile.events()) == 6


def test_another_backward_pass_in_between_hides_no_change():
    rule = rule_with(lambda x: x.exp(), partials=lambda out: out)

    def another_pass(grad):
        with torch.enable_grad():
            backward(lambda x: checkpoint(lambda x: rule.apply(x).sin(), x, use_reentrant=False))

    def block(x):
        out = rule.apply(x).mul_(3)
        out.register_hook(another_pass)
        return out.sin()

    with pytest.raises(RuleError, match="later in the same checkpoint"):
        backward(lambda x: checkpoint(block, x, use_reentrant=False))


def selectively(f):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mul.Tensor])
    return lambda x: checkpoint(f, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("state", ["mutates", "global", "module", "opaque"])
def test_a_selective_checkpoint_sees_no_op_of_the_comparison(state):
    f = STATES[state](False)
    assert_close(backward(selectively(lambda x: (f(x) * x).sin())), backward(lambda x: (x * x).sin()))


def test_a_selective_checkpoint_sees_no_op_of_a_trial():
    rule, steps = rule_with(lambda x, *, step: x * x, partials=lambda x: 2 * x), itertools.count()
    found = backward(selectively(lambda x: (rule.apply(x, step=next(steps)) * x).sin()))
    assert_close(found, backward(lambda x: (x**3).sin()))


def test_a_field_that_only_the_derivative_reads():
    rule = rule_with(lambda x, *, config: x.clone(), partials=lambda config: -config.gain)
    unread = rule_with(lambda x, *, config: x.clone(), partials=lambda config: -config.other)

    def reverse(x, config):
        return rule.apply(x, config=config)

    assert_close(changed_before_backward(reverse, False, 3.0), -2 * X.cos())
    with pytest.raises(RuleError, match="depends on `config`"):
        changed_before_backward(reverse, True, 3.0)
    found = changed_before_backward(
        lambda x, config: unread.apply(x, config=types.SimpleNamespace(gain=config.gain, other=5.0)),
        True,
        3.0,
    )
    assert_close(found, -5 * X.cos())


def test_state_that_only_the_derivative_reads():
    def forward(x, *, peak):
        peak.lerp_(x.abs().max(), 0.5)
        return x.sin()

    rule = rule_with(forward, vjp=lambda grad, peak: grad * peak, mutates=("peak",))

    def run(wrap):
        x, peak = X.clone().requires_grad_(), torch.tensor(10.0).double()
        wrap(lambda x: rule.apply(x, peak=peak).exp(), x).sum().backward()
        return x.grad

    assert_close(run(functools.partial(checkpoint, use_reentrant=False)), run(lambda f, x: f(x)))
    with pytest.raises(RuleError, match="other results when a checkpoint ran it again"):
        run(functools.partial(checkpoint, use_reentrant=True))


def test_a_setting_that_changes_before_compiled_code_is_recomputed():
    f = in_a_global(watched)
    run = compiled(lambda x: f(x, None))
    changed_before_backward(lambda x, config: run(x), False, 2.0)
    with pytest.raises(RuleError, match="depends on `gain`"):
        changed_before_backward(lambda x, config: run(x), False, 3.0)


GENERATOR = torch.Generator()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("seeds_itself", [False, True])
def test_code_after_a_rule_draws_on_from_the_same_generator(reentrant, seeds_itself):
    def noise():
        return torch.rand(3, generator=GENERATOR, dtype=X.dtype)

    rule = rule_with(
        lambda x: keep(x * (mask := noise()), mask=mask), partials=lambda mask: mask, random=True
    )

    def block(x):
        if seeds_itself:
            GENERATOR.manual_seed(5)
        return rule.apply(x) * noise()

    GENERATOR.manual_seed(5)
    expected, following = noise() * noise(), noise()
    GENERATOR.manual_seed(5)
    x = X.clone().requires_grad_()
    checkpoint(block, x, use_reentrant=reentrant).sum().backward()
    assert_close((x.grad, noise()), (expected, following))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_option", [False, True])
def test_a_generators_state_that_is_kept_before_a_draw(reentrant, is_option):
    def noise(generator):
        return torch.rand(3, generator=generator, dtype=X.dtype)

    def forward(x, *, own):
        state = (own or GENERATOR).get_state()
        return keep(x * noise(own or GENERATOR), state=state)

    rule = rule_with(forward, partials=lambda state: noise(torch.Generator().set_state(state)), random=True)
    x, own = X.clone().requires_grad_(), torch.Generator() if is_option else None
    out = checkpoint(lambda x: rule.apply(x, own=own), x, use_reentrant=reentrant)
    out.sum().backward()
    assert_close(x.grad, out / X)


def test_a_compiled_checkpoint_needs_no_replay_of_a_generator_that_forward_makes():
    def noise(seed):
        return torch.rand(3, generator=torch.Generator().manual_seed(seed), dtype=X.dtype)

    rule = rule_with(lambda x, *, seed: x * noise(seed), partials=lambda seed: noise(seed))
    run = compiled(lambda x: checkpoint(lambda x: rule.apply(x, seed=5).sin(), x, use_reentrant=False))
    assert_close(backward(run), backward(lambda x: (x * noise(5)).sin()))


@functools.cache
def cached_generator():
    return random.Random(0)


SEEDS = itertools.count()
OUT_OF_SIGHT = {
    "made anew": lambda seeds: random.Random().random(),
    "cached": lambda seeds: cached_generator().random(),
    "seeded by the system": lambda seeds: torch.Generator().seed() % 1000 / 1000,
    "seeded by a count": lambda seeds: random.Random(next(seeds)).random(),
}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", OUT_OF_SIGHT)
def test_a_draw_that_cannot_be_replayed(kind, reentrant):
    def forward(x, *, seeds):
        gain = torch.tensor([OUT_OF_SIGHT[kind](seeds) for _ in x], dtype=x.dtype)
        return keep(x * gain, gain=gain)

    rule = rule_with(forward, partials=lambda gain: gain, random=True)
    with pytest.raises(RuleError, match="draws what cannot be replayed"):
        gradient(lambda x: rule.apply(x, seeds=SEEDS), reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_changed_option_of_a_rule_that_counts(reentrant):
    calls = []

    def forward(x, *, gain):
        calls.append(1)
        return (x * gain).tanh()

    rule = rule_with(forward, partials=lambda out: 1 - out**2)
    with pytest.raises(RuleError, match="depends on `gain`"):
        changed_before_backward(lambda x, config: rule.apply(x, gain=config.gain), reentrant, 3.0)
    assert len(calls) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_state_in_compiled_code_that_a_checkpoint_runs_again(reentrant):
    for is_read in (False, True):
        run = compiled(declared(is_read))
        backward(run)
        with pytest.raises(RuleError, match="ran it again") if is_read else contextlib.nullcontext():
            assert_close(gradient(run, reentrant), gradient(lambda x: x, reentrant))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_checkpoint_recomputes_from_the_state_that_it_found(backend):
    f, plain = declared(True), declared(True)
    run = compiled(lambda x: checkpoint(lambda x: f(x).sin(), x, use_reentrant=False), backend)
    for _ in range(2):
        assert_close(backward(run), backward(lambda x: plain(x).sin()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_rule_that_autograd_differentiates_has_its_generator_replayed(reentrant):
    rule = rule_with(
        lambda x, *, own: x * torch.rand(3, generator=own, dtype=x.dtype), derivative="autograd", random=True
    )
    x, own = X.clone().requires_grad_(), torch.Generator()
    out = checkpoint(lambda x: rule.apply(x, own=own), x, use_reentrant=reentrant)
    out.sum().backward()
    assert_close(x.grad, out / X)


@pytest.mark.parametrize(
    "option", [torch.finfo(X.dtype), float("nan"), torch, torch.sin, range(2), (1, (2, 3))]
)
def test_any_constant_may_be_an_option_in_a_checkpoint(option):
    rule = rule_with(lambda x, *, unused: x.exp(), partials=lambda out: out)
    assert_close(gradient(lambda x: rule.apply(x, unused=option), False), gradient(torch.exp, False))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_generator_that_is_made_on_first_use(reentrant):
    made = {}

    def forward(x):
        generator = made.setdefault(x.device, torch.Generator())
        return keep(x * (mask := torch.rand(3, generator=generator, dtype=x.dtype)), mask=mask)

    rule, x = rule_with(forward, partials=lambda mask: mask, random=True), X.clone().requires_grad_()
    out = checkpoint(lambda x: rule.apply(rule.apply(x)), x, use_reentrant=reentrant)
    out.sum().backward()
    assert_close(x.grad, out / X)


def freshly_seeded():
    generator = torch.Generator()
    generator.seed()
    return torch.rand((), generator=generator)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("draw", [lambda: random.SystemRandom().random(), freshly_seeded])
def test_an_undeclared_draw_from_a_new_generator_is_refused(draw, reentrant):
    rule = rule_with(lambda x: x * (1 + draw()), partials=lambda x, out: out / x)
    with pytest.raises(RuleError, match="draws what cannot be replayed"):
        checkpoint(rule.apply, X.clone().requires_grad_(), use_reentrant=reentrant).sum().backward()


def test_what_functional_call_leaves_on_a_recurrent_layer():
    def vjp(grad, layer, x):
        call = lambda weights, x: torch.func.functional_call(layer, weights, x)[0]  # noqa: E731
        return torch.func.vjp(call, dict(layer.named_parameters()), x)[1](grad)

    rule, layer = rule_with(lambda layer, x: layer(x)[0], vjp=vjp), torch.nn.GRU(1, 1)
    for _ in range(3):
        x = torch.randn(2, 1, requires_grad=True)
        checkpoint(rule.apply, layer, x * 1, use_reentrant=False).sum().backward()
        assert_close(x.grad, torch.autograd.grad(layer(x)[0].sum(), x)[0])


def test_a_hook_that_records_inside_a_selective_checkpoint():
    layer, features, x = torch.nn.Linear(2, 1), {}, torch.ones(2)
    layer.register_forward_hook(lambda module, args, out: features.update(out=out))
    rule = rule_with(lambda f, x: f(x) * 2, vjp=lambda grad, f, x: recomputed(2 * grad, f, x))
    contexts = lambda: create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])  # noqa: E731
    checkpoint(
        lambda x: rule.apply(layer, x).exp().log(), x, use_reentrant=False, context_fn=contexts
    ).backward()
    assert_close(layer.bias.grad, torch.tensor([2.0]))


@pytest.mark.parametrize("is_read", [True, False])
@pytest.mark.parametrize(
    "pack", [types.SimpleNamespace, type("Plain", (), {"__init__": lambda s, t: vars(s).update(t=t)})]
)
def test_a_tensor_in_a_structure_that_is_changed_later_in_the_checkpoint(pack, is_read):
    rule = rule_with(lambda x, *, c: x * c.t, vjp=lambda grad, c: grad * (c.t if is_read else 2))

    def block(x):
        gain = torch.full_like(x, 2)
        out = rule.apply(x, c=pack(t=gain))
        gain.mul_(8)
        return out.exp().log()

    with pytest.raises(RuleError, match="changed in place") if is_read else contextlib.nullcontext():
        assert_close(backward(lambda x: checkpoint(block, x, use_reentrant=False)), torch.full_like(X, 2))


@pytest.mark.parametrize("is_changed_later", [True, False])
@pytest.mark.parametrize("is_changed_first", [True, False])
def test_such_a_tensor_that_the_derivative_gets_in_float32(is_changed_first, is_changed_later):
    forward = torch.amp.custom_fwd(lambda x, *, c: x * c.t, device_type="cpu", cast_inputs=torch.float32)
    rule = rule_with(forward, vjp=lambda grad, c: grad * c.t)

    @torch.autocast("cpu")
    def block(x):
        gain = torch.full_like(x, 2, dtype=torch.bfloat16)
        if is_changed_first:
            gain.mul_(1)
        out = rule.apply(x, c=types.SimpleNamespace(t=gain))
        if is_changed_later:
            gain.mul_(8)
        return out.exp().log()

    with pytest.raises(RuleError, match="changed in place") if is_changed_later else contextlib.nullcontext():
        found = backward(lambda x: checkpoint(block, x, use_reentrant=False), torch.ones(2))
        assert_close(found, torch.full((2,), 2.0))
