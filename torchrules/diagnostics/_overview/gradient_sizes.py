"""The series that the report plots: the size of each layer's gradient over time."""

import functools
import math

from torchrules.diagnostics._model import GradientSizes
from torchrules.diagnostics._record.facts import LeafFacts, RunFacts
from torchrules.diagnostics._writing import group_by, wording

_MOST_LAYERS = 64
#: At how many passes a layer that never had a gradient is marked.
_MOST_GAPS = 64


def gradient_sizes(run: RunFacts) -> list[GradientSizes]:
    leaves = [leaf for leaf in run.leaves if _is_plotted(leaf)]
    layers = {name: _largest_by_pass(members) for name, members in _layers(leaves).items()}
    sampled = sorted({index for sizes in layers.values() for index in sizes})
    if not sampled:
        return []
    gaps = dict.fromkeys(sampled[:_MOST_GAPS], math.inf)
    return [_series(name, sizes or gaps) for name, sizes in layers.items()]


def _is_plotted(leaf: LeafFacts) -> bool:
    """Whether the leaf lasts, unlike an input that requires grad, which is a new tensor in each pass."""
    return leaf.trainable and (leaf.is_weight or len(leaf.sizes) > 1)


def _layers(leaves: list[LeafFacts]) -> dict[str, list[LeafFacts]]:
    """The leaves by layer, where the layers are the innermost modules of which there are few enough."""
    deepest = max((len(leaf.lineage) for leaf in leaves if leaf.owner), default=1)
    for depth in range(deepest, 0, -1):
        layers = group_by(leaves, functools.partial(_layer_name, depth))
        if len(layers) <= _MOST_LAYERS:
            break
    return dict(list(layers.items())[:_MOST_LAYERS])


def _layer_name(depth: int, leaf: LeafFacts) -> str:
    return wording.module_name(leaf.lineage[-depth:][0]) if leaf.owner else wording.leaf_name(leaf)


def _largest_by_pass(leaves: list[LeafFacts]) -> dict[int, float]:
    largest: dict[int, float] = {}
    for leaf in leaves:
        for index, size in leaf.sizes:
            largest[index] = max(largest.get(index, 0.0), math.inf if math.isnan(size) else size)
    return largest


def _series(layer: str, sizes: dict[int, float]) -> GradientSizes:
    passes = sorted(sizes)
    return GradientSizes(layer, passes, [sizes[at] if math.isfinite(sizes[at]) else None for at in passes])
