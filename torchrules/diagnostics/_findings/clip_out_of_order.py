"""Gradients are clipped at the wrong moment.

The order is `backward` for every batch of the step, `scaler.unscale_`, the clip, and `step`. A clip before the first
or after the last does nothing. One before `unscale_` compares scaled gradients with an unscaled limit, and one after
each batch shrinks the earlier batches again and again.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, Sign
from torchrules.diagnostics._analysis.ledger import shrinkage
from torchrules.diagnostics._record.stacks import Site
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, locate, wording

_ORDER = "clip once, after the last backward pass and before the step"
#: A limit that was multiplied by the scale on purpose shrinks gradients less than this.
_UNSCALED_LIMIT = 30


def check(analysis: Analysis) -> Faults:
    ledger = analysis.ledger
    late = [
        each for each in ledger.occurrences("clipped late") if each.entries[1].site not in ledger.timely_clips
    ]
    for (step, clip), leaves, _ in late:
        yield Fault(
            Effect.WASTED,
            "the gradients are clipped after the step has applied them, so every update is unclipped",
            _ORDER,
            locate(clip.site, "this comes too late"),
            [locate(step.site, "they are applied here")],
            signs=[all(shrinkage(each) == 1 for each in ledger.clips[clip.site]) and Sign.NO_EFFECT],
            about=leaves,
        )
    yield from _of_nothing(analysis, ledger.timely_clips | {each.entries[1].site for each in late})
    for (clip, unscale, _), leaves, repeats in ledger.occurrences("clipped scaled"):
        if (factor := max(shrinkage(each[0]) for each in repeats)) > _UNSCALED_LIMIT:
            yield Fault(
                Effect.DISTORTED,
                Says(
                    "is clipped while its gradients are still scaled",
                    f"that makes them {factor:,.0f} times smaller",
                ),
                "call scaler.unscale_(optimizer) before the clip",
                locate(clip.site, "the gradients are scaled here"),
                [locate(unscale.site, "they are unscaled only here")],
                leaves,
            )
    for (clip, backward, step), leaves, _ in ledger.occurrences("clipped part"):
        yield Fault(
            Effect.DISTORTED,
            Says("is clipped while its gradients are still accumulating"),
            _ORDER,
            locate(clip.site, "this clips a partial sum"),
            [locate(backward.site, "more is added here"), locate(step.site, "the sum is applied here")],
            leaves,
        )


def _of_nothing(analysis: Analysis, explained: set[Site | None]) -> Faults:
    """The faults of clips that never meet a gradient, apart from those at the `explained` lines."""
    applied = [leaf for leaves in analysis.ledger.applied.values() for leaf in leaves]
    for site, clips in analysis.ledger.clips.items():
        leaves = {leaf for clip in clips for leaf in clip.before}
        # The parameters of a part that is frozen or never runs rightly have nothing to clip.
        if site in explained or len(clips) < 2 or not applied or (leaves and leaves.isdisjoint(applied)):
            continue
        hint = (
            _ORDER
            if leaves
            else "pass a list: a filter, or a generator such as parameters(), is read only once"
        )
        yield Fault(
            Effect.WASTED,
            "there are no gradients when they are clipped, so every update is unclipped",
            hint,
            locate(site, "backward has not run yet" if leaves else "this is given no parameters"),
            evidence=[wording.seen_in(len(clips))],
        )


CAUSE = Cause("clip-out-of-order", "grad-wrong", "handling", __doc__, check=check)
