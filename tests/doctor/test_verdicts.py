"""Programs that compute the same get the same verdict, whoever wrote them and however they are spelt."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.doctor.running import alarms, examine
from tests.rule.helpers import recomputed
from torchrules import Rule
from torchrules.diagnostics._analysis import Effect, Sign

X, LABELS = torch.linspace(-1, 1, 32).view(8, 4).sin(), torch.arange(8) % 3


def fit(parameters, loss, steps=5, kind=torch.optim.SGD):
    optimizer = kind(parameters, lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def verdict(run, **options):
    torch.manual_seed(0)
    report, error = examine(run, **options)
    assert error is None
    return [(finding.severity, finding.code) for finding in report.findings]


TERMS = {
    "ce": lambda logits: F.cross_entropy(logits, LABELS),
    "ent": lambda logits: -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean(),
    "reg": lambda logits: logits.square().mean(),
}


def with_terms(combine):
    """The verdict on a loss that is `combine` of the terms that its parameters name."""

    def run():
        model = nn.Linear(4, 3)

        def loss():
            logits = model(X)
            return combine(*(TERMS[name](logits) for name in inspect.signature(combine).parameters))

        fit(model.parameters(), loss)

    return verdict(run)


def without_grad(value):
    with torch.no_grad():
        return 1 * value


@pytest.mark.parametrize(
    "combine",
    [
        lambda ce, ent: ce - 0.1 * ent.detach(),
        lambda ce, ent: ce - ent.detach() / 10,
        lambda ce, ent: ce + (-0.1 * ent).detach(),
        lambda ce, ent: ce - ent.detach(),
        lambda ce, ent: torch.sub(ce, ent.data, alpha=0.1),
        lambda ce, ent: torch.stack([ce, -ent.detach()]).sum(),
        lambda ce, ent: sum([ce, without_grad(ent)]) / 2,
        lambda ce, ent: ce - 0.1 * ent.item(),
        lambda ce, ent, reg: ce + reg.item() + (ent - ent.detach()),
        lambda ce, ent, reg: ce + reg.detach() + (ent - ent.detach()),
    ],
)
def test_a_constant_term_is_a_warning_in_every_spelling(combine):
    assert with_terms(combine) == [("warning", "constant-loss-term")]


@pytest.mark.parametrize(
    "combine",
    [
        lambda ce, ent: ce + ent - ent.detach(),
        lambda ce, ent: ce + (ent - ent.item()) / 3,
        lambda ce, reg: ce / reg.detach() + reg.detach(),
        lambda ent, reg: reg.detach() + ent - ent.detach(),
        lambda ent, reg: ent + (reg - ent).detach(),
    ],
)
def test_a_stopped_value_that_has_a_use_is_not_reported(combine):
    assert with_terms(combine) == []


@torch.no_grad()
def decorated(layer):
    return layer(X)


def in_a_block(layer):
    with torch.no_grad():
        return layer(X)


def switched(layer):
    with torch.set_grad_enabled(False):
        return layer(X)


def inferred(layer):
    with torch.inference_mode():
        features = layer(X)
    return features.clone()


@pytest.mark.parametrize(("is_training", "severity"), [(True, "error"), (False, "note")])
@pytest.mark.parametrize(
    "stopped", [decorated, in_a_block, switched, inferred, lambda layer: layer(X).detach()]
)
def test_a_stopped_backbone_is_judged_by_its_mode_alone(stopped, is_training, severity):
    def run():
        model = nn.ModuleList([nn.Linear(4, 4).train(is_training), nn.Linear(4, 1)])
        fit(model.parameters(), lambda: model[1](stopped(model[0])).square().mean())

    assert [each for each, _ in verdict(run)] == [severity]


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        return self.used(x)


class WithGetattr(Plain):
    def describe(self, name):
        return getattr(self, name)


class WithPredict(Plain):
    def predict(self, x):
        return self.spare(x)


class WithPredictFinite(Plain):
    def predict_finite(self, x):
        return self.spare(x)


@pytest.mark.parametrize("cls", [Plain, WithGetattr, WithPredict, WithPredictFinite])
def test_code_that_never_runs_does_not_excuse_an_unused_layer(cls):
    def run():
        model = cls()
        fit(model.parameters(), lambda: model(X).square().mean())

    assert verdict(run) == [("warning", "unused-parameter")]


@pytest.mark.parametrize("history", ["built", "copied", "loaded"])
@pytest.mark.parametrize("depth", [1, 5])
def test_a_decoder_that_is_left_out_is_a_warning_whatever_its_size_or_past(depth, history):
    def run():
        model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth))))
        if history == "copied":
            model = copy.deepcopy(model)
        elif history == "loaded":
            model.load_state_dict(model.state_dict())
        fit(model[0].parameters(), lambda: F.mse_loss(model(X), X))

    assert verdict(run) == [("warning", "not-in-optimizer")]


def function(forward, backward):
    def saving(ctx, x):
        ctx.save_for_backward(x)
        return forward(x)

    methods = {"forward": saving, "backward": lambda ctx, grad: backward(grad, *ctx.saved_tensors)}
    return type("Made", (torch.autograd.Function,), {name: staticmethod(f) for name, f in methods.items()})


def verified(cls, dtype=torch.float32):
    def run():
        layer = nn.Linear(4, 6).to(dtype)
        fit(layer.parameters(), lambda: (cls.apply(layer(X.to(dtype))) - 1).square().mean())

    return [severity for severity, _ in verdict(run, verify=True)]


@pytest.mark.parametrize(
    ("forward", "backward", "expected"),
    [
        (lambda x: x.sin(), lambda g, x: g * x.cos(), []),
        (lambda x: x.sin(), lambda g, x: g, ["error"]),
        (lambda x: x.square() * float(torch.tensor(1.5).floor()), lambda g, x: 8 * g * x, ["error"]),
        (lambda x: x.relu(), lambda g, x: g * (x < 0), ["error"]),
        (lambda x: 1 / x, lambda g, x: g / x**2, ["error"]),
        (lambda x: (8 * x).round() / 8, lambda g, x: g, ["note"]),
        (lambda x: (8 * x).long() / 8, lambda g, x: g, ["note"]),
        (lambda x: x.sign() * x.abs().mean(), lambda g, x: g, ["note"]),
        (lambda x: x.clamp(-0.3, 0.3), lambda g, x: g, ["note"]),
        (lambda x: x.clone(), lambda g, x: -g, ["note"]),
    ],
)
def test_a_surrogate_is_told_by_measuring_its_forward(forward, backward, expected):
    assert verified(function(forward, backward)) == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(("factor", "expected"), [(1, []), (1.15, ["error"])])
def test_verify_is_as_strict_with_a_formula_in_any_precision(dtype, factor, expected):
    tanh = function(torch.tanh, lambda g, x: factor * g * (1 - x.tanh() ** 2))
    assert verified(tanh, dtype) == expected


@pytest.mark.parametrize(("factor", "expected"), [(1, []), (2, ["error"])])
def test_verify_follows_a_forward_that_computes_in_single_precision(factor, expected):
    assert verified(function(lambda x: x.float().exp(), lambda g, x: factor * g * x.exp())) == expected


def test_a_rule_that_passes_the_gradient_through_a_smooth_forward_is_wrong():
    class Sine(Rule):
        def forward(x):
            return x.sin()

        def vjp(grad):
            return grad

    assert verified(Sine) == ["error"]
    Sine.surrogate = True
    assert verified(Sine) == []


def test_a_sampler_is_not_judged_as_training():
    def run():
        position = torch.ones(2)
        for step in range(30):
            trial = (position - 3 * (step % 7 == 3)).requires_grad_()
            energy = trial.sqrt().sum()
            (slope,) = torch.autograd.grad(energy + trial.detach().square().sum(), trial)
            if slope.isfinite().all():
                position = trial.detach() + 0.01 * slope

    assert verdict(run) == []


def test_functional_training_is_judged_as_training():
    def run():
        model = nn.Linear(4, 3)
        weights = {name: value.detach() for name, value in model.named_parameters()}

        def loss(weights):
            logits = torch.func.functional_call(model, weights, X)
            return F.cross_entropy(logits, LABELS) + logits.square().mean().detach()

        for _ in range(4):
            gradients = torch.func.grad(loss)(weights)
            weights = {name: value - 0.1 * gradients[name] for name, value in weights.items()}

    assert verdict(run) == [("warning", "constant-loss-term")]


@pytest.mark.parametrize("steps", [23, 35, 200])
def test_a_zero_that_ends_with_its_warm_up_is_not_reported(steps):
    def run():
        body, critic, step = nn.Linear(4, 4), nn.Linear(4, 1), iter(range(steps))
        fit(
            [*body.parameters(), *critic.parameters()],
            lambda: body(X).square().mean() + float(next(step) >= 21) * critic(X).square().mean(),
            steps,
        )

    assert verdict(run) == []


def test_every_cut_on_the_way_is_shown():
    def first(x):
        return x.detach()

    def second(x):
        return (2 * x).detach()

    def run():
        body, head = nn.Linear(4, 4), nn.Linear(4, 1)
        fit([*body.parameters(), *head.parameters()], lambda: head(second(first(body(X)))).square().mean())

    (finding,) = alarms(examine(run)[0])
    assert finding.location.line == first.__code__.co_firstlineno + 1
    assert second.__code__.co_firstlineno + 1 in [place.line for place in finding.related]


def test_a_straight_through_estimator_is_not_blamed_while_another_cut_is_the_fix():
    def commitment(codes, hidden):
        return ((codes.detach() - hidden).square().exp() + 1).log().mean()

    def run():
        body, book = nn.Linear(4, 4), nn.Parameter(torch.randn(8, 4))

        def loss():
            hidden, codes = body(X), book[LABELS]
            return (hidden + (codes - hidden).detach()).sum() + commitment(codes, hidden)

        fit([book, *body.parameters()], loss)

    (finding,) = alarms(examine(run)[0])
    assert finding.location.line == commitment.__code__.co_firstlineno + 1
    assert any("straight-through" in place.note for place in finding.related)


def test_a_sign_lowers_only_the_rows_that_list_it():
    assert {sign for effect in Effect for sign in effect.unless} == set(Sign)
    assert Effect.NO_GRADIENT.judge([Sign.EVAL_MODE]) == ("note", Sign.EVAL_MODE)
    assert Effect.WRONG.judge([Sign.EVAL_MODE, Sign.LIBRARY]) == ("error", None)


@pytest.mark.parametrize("depth", [1, 150])
@pytest.mark.parametrize(
    ("join", "severity"),
    [
        (lambda x, y: y * x, "warning"),
        (lambda x, y: y + 1, "warning"),
        (lambda x, y: y + x, "error"),
        (lambda x, y: (y.view(-1) + x.view(-1)).view_as(x), "error"),
    ],
)
def test_a_changed_cotangent_is_an_error_where_another_branch_holds_it(join, severity, depth):
    scribble = function(lambda x: 2 * x, lambda g, x: g.mul_(2))

    def run():
        body = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))
        fit(body.parameters(), lambda: join(hidden := body(X), scribble.apply(hidden)).square().mean())

    assert verdict(run) == [(severity, "cotangent-mutated")]


@pytest.mark.parametrize("depth", [1, 150])
@pytest.mark.parametrize(
    ("join", "factor", "expected"),
    [(torch.mul, 2, []), (torch.add, 1, []), (torch.add, 2, [("error", "cotangent-mutated")])],
)
def test_a_cotangent_that_a_kernel_overwrites_is_reported_if_it_is_shared(join, factor, expected, depth):
    def kernel(g, x):
        torch.empty(0).set_(g.untyped_storage()).mul_(factor)
        return g

    scribble = function(lambda x: factor * x, kernel)

    def run():
        body = nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth)))
        fit(body.parameters(), lambda: join(hidden := body(X), scribble.apply(hidden)).square().mean())

    assert verdict(run) == expected


def test_a_prior_whose_support_is_tested_is_no_lost_term():
    def run():
        rate = nn.Parameter(torch.tensor(0.5))
        prior = torch.distributions.Uniform(-5.0, 5.0)
        fit([rate], lambda: (rate * X - 1).square().mean() - prior.log_prob(rate))

    assert verdict(run) == []


@pytest.mark.parametrize("leaves_torch", [False, True])
def test_a_weight_that_forward_reads_from_its_module_is_checked_only_on_a_tape(leaves_torch):
    class Adjoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, layer, weight):
            return torch.tensor(layer(X).tolist()) if leaves_torch else layer(X)

        @staticmethod
        def backward(ctx, grad):
            return None, grad.T @ X

    layer = nn.Linear(4, 2, bias=False)
    report, _ = examine(lambda: Adjoint.apply(layer, layer.weight).square().sum().backward(), verify=True)
    assert report.findings == []
    assert ["Adjoint" in text for text in report.unseen] == [True] * leaves_torch


@pytest.mark.parametrize(
    "combine",
    [
        lambda fit, term: fit.mean() + term.mean(),
        lambda fit, term: (fit + term).mean(),
        lambda fit, term: (fit - 0.1 * term).sum() / 8,
        lambda fit, term: (fit + term.mean()).mean(),
        lambda fit, term: torch.stack([fit.mean(), term.mean()]) @ torch.tensor([1.0, 0.1]),
        lambda fit, term: torch.lerp(fit.mean(), term.mean(), 0.1),
    ],
)
def test_a_constant_term_is_found_before_the_mean_as_after_it(combine):
    def run():
        model = nn.Linear(4, 3)

        def loss():
            logits = model(X)
            return combine(F.cross_entropy(logits, LABELS, reduction="none"), logits.abs().sum(1).detach())

        fit(model.parameters(), loss)

    assert verdict(run) == [("warning", "constant-loss-term")]


def root_by_bisection(x):
    low, high = torch.full_like(x, -8), torch.full_like(x, 8)
    for _ in range(18):
        middle = (low + high) / 2
        is_above = middle**3 + middle > x
        low, high = torch.where(is_above, low, middle), torch.where(is_above, middle, high)
    return low


@pytest.mark.parametrize(
    ("forward", "backward", "expected"),
    [
        (torch.sin, lambda g, x: 1.05 * g * x.cos(), ["error"]),
        (torch.sin, lambda g, x: 1.01 * g * x.cos(), ["note"]),
        (F.leaky_relu, lambda g, x: g * (x > 0), ["note"]),
        (lambda x: 3 * x.relu(), lambda g, x: 3 * g.clamp(min=0) * (x > 0), ["note"]),
        (lambda x: 3 * x.relu(), lambda g, x: 3 * g * (g > 0), ["error"]),
        (torch.sin, lambda g, x: x.cos(), ["error"]),
        (root_by_bisection, lambda g, x: g / (3 * root_by_bisection(x) ** 2 + 1), []),
        (root_by_bisection, lambda g, x: g * (3 * root_by_bisection(x) ** 2 + 1), ["error"]),
    ],
)
def test_verify_weighs_a_difference_by_its_size_and_the_noise_of_forward(forward, backward, expected):
    assert verified(function(forward, backward)) == expected


def test_the_backward_of_a_custom_op_is_listed_as_unchecked():
    @torch.library.custom_op("verdicts::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_autograd(lambda ctx, grad: 4 * grad)
    report, _ = examine(lambda: twice(torch.ones(2, requires_grad=True)).sum().backward(), verify=True)
    assert "verdicts_twice" in report.unseen[0]


def test_an_attack_is_not_blamed_for_an_optimizer_that_it_does_not_step():
    def run():
        model, x = nn.Linear(4, 3), X
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(30):
            x = x.detach().requires_grad_()
            optimizer.zero_grad()
            F.cross_entropy(model(x), LABELS).backward()
            x = x + 0.01 * x.grad.sign()

    assert verdict(run) == []


def test_a_cut_that_another_pass_needs_is_to_be_moved_and_not_removed():
    def run():
        maker, critic = nn.Linear(4, 4), nn.Linear(4, 1)
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (critic, maker)]
        for _ in range(4):
            fake = maker(X).detach()
            critic.zero_grad()
            critic(fake).exp().mean().backward()
            optimizers[0].step()
            (-critic(fake)).exp().mean().backward()
            optimizers[1].step()

    (finding,) = alarms(examine(run)[0])
    assert finding.hint.startswith("move this cut")


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda y: (y - X / X.abs().gt(0.5) * 0).pow(2).nanmean(), "divisor"),
        (lambda y: (y - torch.full((8, 4), torch.nan).triu(2)).pow(2).nanmean(), "check the data"),
        (lambda y: (1e30 * y).pow(2).mean(), "overflows"),
        (lambda y: torch.bernoulli(y.sigmoid()).mean(), "discrete"),
    ],
)
def test_the_hint_for_a_spoiled_gradient_fits_its_cause(loss, words):
    def run():
        layer = nn.Linear(4, 4)
        fit(layer.parameters(), lambda: loss(layer(X)))

    (finding,) = alarms(examine(run)[0])
    assert words in finding.hint


class SGD(torch.optim.Adam):
    """It has only the name of a linear optimizer."""


@pytest.mark.parametrize(("kind", "severity"), [(torch.optim.SGD, "note"), (SGD, "warning")])
def test_shared_memory_is_not_excused_by_an_optimizers_name(kind, severity):
    def run():
        net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        net[2].weight.data = net[0].weight.data
        fit(net.parameters(), lambda: F.mse_loss(net(X), X), kind=kind)

    assert verdict(run) == [(severity, "tie-broken")]


class Recomputed(Rule):
    def forward(f, x):
        return f(x)

    vjp = recomputed


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return self.experts[int(x.argmax())](x)


@pytest.mark.parametrize("call", [Experts.__call__, Recomputed.apply], ids=["plainly", "in a rule"])
def test_an_expert_that_is_not_chosen_is_a_note(call):
    def run():
        net, rows = Experts(), iter(torch.eye(4)[[0, 1, 0, 1, 0]])
        fit(net.parameters(), lambda: call(net, next(rows)).square().sum())

    assert verdict(run) == [("note", "unused-parameter")]
