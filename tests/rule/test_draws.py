"""A derivative never differentiates another random draw than the one that `forward` made."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchrules
from tests.rule.helpers import SECOND_ORDER, X, backward, compiled, double_backward, rule_with
from torchrules import RuleError, keep, opaque

OWN, NUMPY, PYTHON = torch.Generator(), np.random.default_rng(0), random.Random(0)
NOISES = {
    "rand_like": lambda x: torch.rand_like(x),
    "in place": lambda x: torch.empty_like(x).uniform_(),
    "dropout": lambda x: F.dropout(torch.ones_like(x), 0.5),
    "gumbel": lambda x: F.gumbel_softmax(torch.zeros_like(x), dim=0),
    "distribution": lambda x: torch.distributions.Normal(
        torch.zeros_like(x), 1, validate_args=False
    ).sample(),
    "attention": lambda x: F.scaled_dot_product_attention(*[torch.ones_like(x)[:, None]] * 3, dropout_p=0.5)[
        :, 0
    ],
    "own generator": lambda x: torch.rand(x.shape, generator=OWN),
    "numpy": lambda x: np.random.rand(),
    "own numpy": lambda x: NUMPY.random(),
    "python": lambda x: random.random(),
    "own python": lambda x: PYTHON.uniform(0, 1),
    "nested rule": lambda x: NOISE.apply(x),
}
NOISE = rule_with(lambda x: torch.rand_like(x), partials=lambda: 0)
MODES = {
    "eager": backward,
    "func.grad": lambda f: func.grad(lambda x: f(x).sum())(X),
    "compiled": lambda f: backward(compiled(f, fullgraph=False)),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", NOISES)
def test_a_second_draw_is_refused(name, mode):
    noise = NOISES[name]
    rule = rule_with(lambda x: x * noise(x), partials=lambda x: noise(x))
    with pytest.raises(RuleError, match="draws new random numbers"):
        MODES[mode](rule.apply)


@pytest.mark.parametrize("name", NOISES)
def test_a_draw_that_is_kept_or_is_the_derivatives_alone_is_fine(name):
    noise = NOISES[name]
    kept = rule_with(lambda x: keep(x * (n := x * 0 + noise(x)), n=n), partials=lambda n: n)
    x = X.clone().requires_grad_()
    assert_close(torch.autograd.grad((out := kept.apply(x)).sum(), x)[0] * X, out.detach())
    assert_close(backward(rule_with(partials=lambda x: 1 + 0 * noise(x)).apply), torch.ones_like(X))


class LayerDrop(nn.Module):
    def forward(self, x):
        return x if random.random() < 0.5 else 2 * x


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("module", [nn.Dropout(), nn.RReLU(), LayerDrop()], ids=lambda m: type(m).__name__)
def test_evaluating_a_random_module_again_is_refused(module, mode):
    rule = rule_with(
        lambda f, x: f(x), vjp=lambda grad, f, x: torchrules.vjp(lambda f, x: f(x), f, x)[1](grad)
    )
    with pytest.raises(RuleError, match="draws new random numbers"):
        MODES[mode](lambda x: rule.apply(module, x))


def replayed(x, state):
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(state)
        return torch.rand_like(x)


def seeded(x):
    return torch.rand(x.shape, generator=torch.Generator().manual_seed(3))


@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: compiled(f, fullgraph=False)], ids=["eager", "compiled"]
)
@pytest.mark.parametrize(
    "members",
    [
        {
            "forward": lambda x: (s := torch.get_rng_state(), keep(x * torch.rand_like(x), state=s))[1],
            "partials": replayed,
        },
        {"forward": lambda x: x * seeded(x), "partials": seeded},
    ],
)
def test_a_draw_that_is_repeated_is_right(members, wrap):
    x = X.clone().requires_grad_()
    out = wrap(rule_with(**members).apply)(x)
    assert_close(torch.autograd.grad(out.sum(), x)[0] * X, out.detach())


def test_the_derivative_may_have_noise_of_its_own_beside_forwards():
    rule = rule_with(
        lambda x: x + torch.rand_like(x), partials=lambda x: 1 + torch.rand(x.shape, generator=OWN)
    )
    assert (backward(rule.apply) > 1).all()


def test_recompute_does_not_draw_again():
    rule = rule_with(
        lambda x: keep(x * (s := x * torch.rand_like(x)), s=s), partials=lambda s: 2 * s, recompute=True
    )
    with pytest.raises(RuleError, match="draws new random numbers"):
        double_backward(rule.apply)


@pytest.mark.parametrize(
    ("mark", "randomness", "batched"),
    [(opaque, "same", True), (opaque, "different", False), (lambda f: f, "different", False)],
)
def test_an_undeclared_draw_cannot_follow_vmap(mark, randomness, batched):
    rule = rule_with(mark(lambda x: x * torch.rand(())), partials=lambda: 1)
    with pytest.raises(RuleError, match="Declare `random = True`"):
        func.vmap(lambda x: rule.apply(x if batched else X), randomness=randomness)(X)


def noisy(noise, **members):
    def forward(x):
        factor = torch.as_tensor(noise(x)) + torch.zeros_like(x)
        return keep(x * factor, factor=factor)

    return rule_with(forward, vjp=lambda grad, factor: grad * factor, **members)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("name", NOISES)
def test_a_checkpoint_replays_a_draw_from_any_generator(name, depth, reentrant):
    rule = noisy(NOISES[name], random=True)

    def block(x, depth):
        if depth == 0:
            return rule.apply(x)
        return checkpoint(lambda x: rule.apply(block(rule.apply(x), depth - 1)), x, use_reentrant=reentrant)

    x = torch.ones(3, dtype=torch.float64, requires_grad=True)
    out = block(x, depth)
    states = OWN.get_state(), NUMPY.bit_generator.state, PYTHON.getstate()
    for times in (1, 2):
        out.sum().backward(retain_graph=True)
        assert_close(x.grad, times * out.detach())
    assert torch.equal(OWN.get_state(), states[0])
    assert (NUMPY.bit_generator.state, PYTHON.getstate()) == states[1:]


@pytest.mark.parametrize("name", ["own generator", "own numpy"])
def test_a_compiled_checkpoint_never_differentiates_another_draw(name):
    rule, x = noisy(NOISES[name], random=True), torch.ones(3, dtype=torch.float64, requires_grad=True)
    out = checkpoint(compiled(rule.apply), x, use_reentrant=False)
    assert_close(torch.autograd.grad(out.sum(), x)[0], out.detach())
    out = compiled(lambda x: checkpoint(rule.apply, x, use_reentrant=False))(x)
    try:
        assert_close(torch.autograd.grad(out.sum(), x)[0], out.detach())
    except RuleError as error:
        assert "a compiled checkpoint does not replay" in str(error)


@pytest.mark.parametrize("seeds", [[0, 0], [0, 1]])
def test_a_generator_that_is_made_anew_in_code_that_is_differentiated_again(seeds):
    def noisy(x):
        return x * torch.rand(3, generator=torch.Generator().manual_seed(seeds[torch.is_grad_enabled()]))

    def vjp(grad, x):
        with torch.enable_grad():
            return torch.autograd.grad(noisy(x), x, grad)[0]

    rule = rule_with(noisy, vjp=vjp)
    if seeds[0] == seeds[1]:
        assert_close(backward(rule.apply), torch.rand(3, generator=torch.Generator().manual_seed(0)).double())
    else:
        with pytest.raises(RuleError, match="draws new random numbers"):
            backward(rule.apply)


FACTORS = {
    "a mask": lambda x: torch.empty_like(x).bernoulli_(0.5) * 2,
    "dropout": lambda x: torch.nn.functional.dropout(torch.ones_like(x)),
    "a factor": lambda x: torch.randn(x.shape, dtype=x.dtype).exp(),
}


def keeping(noise, **members):
    def forward(x):
        factor = noise(x)
        return keep(x.sin() * factor, factor=factor)

    return rule_with(forward, vjp=lambda grad, x, factor: grad * x.cos() * factor, **members)


@pytest.mark.parametrize("mode", ["double backward", "dual backward", "jacrev(jacrev)"])
@pytest.mark.parametrize("noise", FACTORS.values(), ids=FACTORS)
def test_kept_noise_is_a_constant_at_every_order(noise, mode):
    torch.manual_seed(1)
    found = SECOND_ORDER[mode](keeping(noise, random=True).apply)
    torch.manual_seed(1)
    assert_close(found, -X.sin() * noise(X))


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: torch.randn_like(x) * x,
        lambda x: torch.randn_like(x).mul_(x),
        lambda x: torch.randn_like(x) * x[0].item(),
        lambda x: (own := torch.randn_like(x), own[1:].add_(x[1:]))[0],
        lambda x: ((own := torch.randn_like(x))[:], own.add_(x))[0],
        lambda x: (own := torch.randn_like(x), own.detach().add_(x))[0],
        lambda x: (own := torch.randn_like(x), torch.add(x, 1, out=own))[0],
    ],
)
def test_noise_that_depends_on_an_input_is_not(noise):
    with pytest.raises(RuleError, match=r"the residual `factor`.\nCompute it in the derivative"):
        SECOND_ORDER["double backward"](keeping(noise, random=True).apply)


def test_undeclared_noise_is_refused_with_the_declaration():
    with pytest.raises(RuleError, match="declare `random = True`"):
        double_backward(keeping(FACTORS["a mask"]).apply)


def test_a_penalty_through_kept_noise_and_the_output():
    def penalised(f):
        torch.manual_seed(0)
        out = f(x := X.clone().requires_grad_())
        (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        return torch.autograd.grad(out.sum() + slope.square().sum(), x)

    noise = FACTORS["a factor"]
    assert_close(penalised(keeping(noise, random=True).apply), penalised(lambda x: x.sin() * noise(x)))


def noisy_backward(name, mark=opaque):
    def vjp(grad):
        return grad * (torch.as_tensor(NOISES[name](grad)) + torch.zeros_like(grad))

    return func.grad(lambda x: rule_with(lambda x: 1 * x, vjp=mark(vjp)).apply(x).sum())


@pytest.mark.parametrize("name", ["rand_like", "own generator", "numpy"])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_an_opaque_derivative_follows_the_randomness_of_a_vmap(name, randomness):
    rows = func.vmap(noisy_backward(name), randomness=randomness)(X.expand(3, -1))
    assert torch.equal(rows[0], rows[1]) == torch.equal(rows[0], rows[2]) == (randomness == "same")


@pytest.mark.parametrize("name", ["rand_like", "own generator", "numpy"])
def test_an_elementwise_derivative_cannot_draw_the_same_for_each_example(name):
    with pytest.raises(RuleError, match="Remove `elementwise=True`"):
        func.vmap(noisy_backward(name, opaque(elementwise=True)), randomness="same")(X.expand(3, -1))


def test_an_elementwise_derivative_that_does_not_draw_serves_any_randomness():
    rule = rule_with(lambda x: 1 * x, vjp=opaque(elementwise=True)(lambda grad, x: grad * x))
    rows = func.vmap(func.grad(lambda x: rule.apply(x).sum()), randomness="same")(X.expand(3, -1))
    assert_close(rows, X.expand(3, -1))


def test_a_generator_that_is_an_option_gives_each_example_the_same_draw():
    def forward(x, *, source):
        return x + torch.as_tensor(source.random(x.shape))

    rule = rule_with(opaque(forward), partials=lambda: 1, random=True)
    source = np.random.default_rng(3)
    rows = func.vmap(lambda x: rule.apply(x, source=source), randomness="same")(X.expand(3, -1))
    assert_close(rows, (X + torch.as_tensor(np.random.default_rng(3).random(X.shape))).expand(3, -1))


@pytest.mark.parametrize(
    "mode",
    [
        func.grad,
        lambda f: func.jacrev(func.jacrev(f)),
        lambda f: lambda x: func.vmap(func.grad(f), randomness="same")(torch.stack([x, 2 * x])),
    ],
    ids=["grad", "jacrev(jacrev)", "vmap(grad)"],
)
def test_a_kept_state_can_be_set_under_a_transform(mode):
    def noisy(x):
        return torch.nn.functional.dropout(x.sin(), 0.3)

    def forward(x):
        state = torch.get_rng_state()
        return keep(noisy(x), state=state)

    def vjp(grad, x, state):
        with torch.random.fork_rng():
            torch.set_rng_state(state)
            return func.vjp(noisy, x)[1](grad)[0]

    found = []
    for f in (rule_with(forward, vjp=vjp, random=True).apply, noisy):
        torch.manual_seed(1)
        found.append(mode(lambda x, f=f: f(x).sum())(X))
    assert_close(*found)


def test_each_row_of_a_jacobian_repeats_a_seeded_draw():
    def noise(x):
        return torch.randn(x.shape, dtype=x.dtype, generator=torch.Generator().manual_seed(1))

    rule = rule_with(lambda x: x * noise(x), vjp=lambda grad: grad * noise(grad), random=True)
    assert_close(func.jacrev(rule.apply)(X).diagonal(), noise(X))
