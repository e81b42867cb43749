"""A value is drawn with sample() where rsample() is needed.

`.sample()` and `torch.normal(mean, std)` pass no gradient to the distribution's parameters. In a VAE the
encoder then learns from the KL term alone.

Use `.rsample()`. Policy gradients, which score the sample with `log_prob`, are not reported.
"""

from torchrules.diagnostics._analysis import Analysis, Blame, Cut, Effect, graph
from torchrules.diagnostics._record.facts import Value
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, group_by, locate, places

_HINT = "draw with .rsample(), or as mean + std * torch.randn_like(std); for a discrete choice use F.gumbel_softmax"
#: Words in the file names of the distributions that have no `rsample`.
_DISCRETE = ("bernoulli", "categorical", "poisson", "binomial", "geometric", "multinomial")
#: The ops by which `log_prob` first combines a sample with its distribution's parameters.
_SCORING = frozenset({"sub", "rsub", "__rsub__", "xlogy"})


def blame(cut: Cut) -> Blame | None:
    return Blame(locate(cut.site, "the sample has no graph"), _HINT) if cut.is_inside("sample") else None


def check(analysis: Analysis) -> Faults:
    for during in analysis.training:
        values = analysis.values_in(during)
        draws = [value for value in values if _is_continuous_draw(value) and value.epoch == values[0].epoch]
        for site, alike in group_by(draws, lambda draw: draw.site).items():
            behind = graph.leaves_behind(*graph.tracked_parents(alike[-1]))
            trained = [leaf for leaf in behind if leaf in during.received and analysis.is_trained(leaf)]
            if trained and _feeds_a_layer_unscored(alike, values):
                place = locate(site, "the sample does not pass a gradient to its distribution")
                says = Says("gets no gradient through this sample")
                yield Fault(Effect.WEAKENED, says, _HINT, place, [places.of_backward(during)], trained)


def _is_continuous_draw(value: Value) -> bool:
    if value.op == "normal" and value.tracked:
        return True
    samplers = [site.code for site in value.stack if site.whose == "torch" and site.code.co_name == "sample"]
    if not samplers or not value.grad_off:
        return False
    return not any(name in samplers[0].co_filename for name in _DISCRETE)


def _feeds_a_layer_unscored(draws: list[Value], values: list[Value]) -> bool:
    """Whether a draw goes into a layer and is not scored by `log_prob`, which would rightly hold it constant."""
    carried, feeds_layer = set(draws), False
    for value in sorted(values, key=graph.by_age):
        if value in carried or carried.isdisjoint(value.parents):
            continue
        others = [parent for parent in graph.tracked_parents(value) if parent not in carried]
        if others and value.op in _SCORING:
            return False
        if any(parent.leaf and parent.leaf.is_parameter for parent in others):
            feeds_layer = True
        else:
            carried.add(value)
    return feeds_layer


CAUSE = Cause("sample-without-gradient", "grad-wrong", "cut by a call", __doc__, check=check, blame=blame)
