"""A random draw was not reparameterised."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Blame, Cause
from torchrules.diagnostics._findings._shared.history import Cut, leaves_behind
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.wording import backward_ran_at, leaf_names, phrase
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Value

_HINT = "draw with .rsample(), or as mean + std * torch.randn_like(std); for a discrete choice use F.gumbel_softmax"


def blame(cut: Cut) -> Blame | None:
    return Blame(locate(cut.site, "the sample has no graph"), _HINT) if cut.inside("sample") else None


def check(case: Case) -> Iterator[Finding]:
    for during in case.passes:
        values = case.history(during).values
        draws = [value for value in values if _is_continuous_draw(value) and value.epoch == values[0].epoch]
        for draw in {draw.site: draw for draw in draws}.values():
            behind = [leaf for parent in draw.parents if parent.tracked for leaf in leaves_behind(parent)]
            trained = [
                leaf for leaf in dict.fromkeys(behind) if leaf in during.received and case.is_trained(leaf)
            ]
            if trained and _feeds_a_layer_unscored(
                [each for each in draws if each.site is draw.site], values
            ):
                yield CAUSE.finding(
                    leaf_names(trained),
                    phrase(
                        trained, "gets no gradient through this sample", "get no gradient through this sample"
                    ),
                    _HINT,
                    locate(draw.site, "the sample does not pass a gradient to its distribution"),
                    backward_ran_at(during),
                    severity="warning",
                )


def _is_continuous_draw(value: Value) -> bool:
    if value.op == "normal" and value.tracked:
        return True
    sampler = next(
        (site.code for site in value.stack if site.whose == "torch" and site.code.co_name == "sample"), None
    )
    discrete = ("bernoulli", "categorical", "poisson", "binomial", "geometric", "multinomial")
    return bool(sampler and value.grad_off and not any(name in sampler.co_filename for name in discrete))


def _feeds_a_layer_unscored(draws: list[Value], values: list[Value]) -> bool:
    """A score-function estimator takes the sample's distance from its mean, and rightly holds it constant."""
    carried, feeds_layer = set(draws), False
    for value in sorted(values, key=lambda value: value.serial):
        if value in carried or carried.isdisjoint(value.parents):
            continue
        others = [parent for parent in value.parents if parent.tracked and parent not in carried]
        if any(parent.leaf and parent.leaf.is_parameter for parent in others) and value.op not in _SCORING:
            feeds_layer = True
        elif others and value.op in _SCORING:
            return False
        else:
            carried.add(value)
    return feeds_layer


_SCORING = frozenset({"sub", "rsub", "__rsub__", "xlogy"})

CAUSE = Cause(
    "sample-without-gradient",
    "grad-wrong",
    "A value is drawn with sample() where rsample() is needed.",
    """
    `.sample()` and `torch.normal(mean, std)` pass no gradient to the distribution's parameters. In a VAE the
    encoder then learns from the KL term alone.

    Use `.rsample()`. Policy gradients, which score the sample with `log_prob`, are not reported.
    """,
    check=check,
    blame=blame,
)
