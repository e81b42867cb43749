"""A checkpoint recomputes other values than its forward pass gave.

Backward then differentiates another function than the one that made the loss. The function may draw random numbers
that are not restored, read a loop variable, which by then has its last value, or depend on state that has changed.

The doctor compares a sample of each tensor, both times. A difference under 4% is a note.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, Sign
from torchrules.diagnostics._record.facts import Recomputation
from torchrules.diagnostics._record.stacks import Site
from torchrules.diagnostics._writing import Cause, Fault, Faults, group_by, locate, wording

#: Kernels that add in any order stay within the larger of this distance and this multiple of their precision.
_NOISE, _ROUNDINGS = 1e-3, 4
_SLIGHT = 0.04


def check(analysis: Analysis) -> Faults:
    differing = [each for each in analysis.run.recomputations if _differences(each)]
    for site, group in group_by(differing, lambda each: each.site).items():
        worst = max(group, key=lambda each: max(size for _, size in _differences(each)))
        first, distance = _differences(worst)[0][0], max(size for _, size in _differences(worst))
        missing = [leaf for cut in analysis.cuts if cut.site is site for leaf in cut.leaves]
        yield Fault(
            Effect.FAILED if analysis.crashed_with("torch.utils.checkpoint") else Effect.WRONG,
            "a checkpoint recomputes other values than its forward pass gave, so the gradients are of another function",
            _hint(worst),
            locate(site, "its function gives something else in backward"),
            [locate(first, "the first difference shows here")],
            evidence=[_evidence(worst, distance)],
            signs=[distance < _SLIGHT and Sign.SLIGHT],
            explains=missing,
        )


def _differences(recomputation: Recomputation) -> list[tuple[Site | None, float]]:
    sizes = ((site, reading.size or 0, eps) for site, reading, eps in recomputation.differences)
    return [(site, size) for site, size, eps in sizes if size > max(_NOISE, _ROUNDINGS * eps)]


def _evidence(recomputation: Recomputation, distance: float) -> str:
    if recomputation.replaced:
        first, second = map(wording.leaf_name, recomputation.replaced)
        return f"the forward pass used {first}, and the recomputation {second}"
    return f"the two differ by {min(distance, 1):.0%}"


def _hint(recomputation: Recomputation) -> str:
    bind = "bind a loop variable when the function is made, as in `def f(x, layer=layer)`"
    if recomputation.replaced:
        return bind
    if not recomputation.restores_rng:
        return "remove preserve_rng_state=False, so that dropout draws the same mask again"
    unfilled = [distance for change, distance in recomputation.filled_late if change.size and distance.size]
    if unfilled and len(unfilled) >= len(_differences(recomputation)):
        return "pass early_stop=False: the recomputation stops before its last op has filled a buffer that it saved"
    return f"pass in what changes between the two runs: a flag, a cache, a draw from another generator; or {bind}"


CAUSE = Cause("recomputation-differs", "grad-wrong", "crash or checkpoint", __doc__, check=check)
