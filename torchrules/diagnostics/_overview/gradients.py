"""The size of each layer's gradient over time."""

import math

from torchrules.diagnostics._findings._writing.wording import leaf_name, module_name
from torchrules.diagnostics._model import GradientSizes
from torchrules.diagnostics._record.facts import Leaf, Run

_MOST_LAYERS = 64
#: At how many passes a layer that never had a gradient is marked.
_MOST_GAPS = 64


def gradient_sizes(run: Run) -> list[GradientSizes]:
    leaves = [leaf for leaf in run.leaves if _is_trained(leaf)]
    layers = {name: _largest_by_pass(members) for name, members in _layers(leaves).items()}
    sampled = sorted({index for sizes in layers.values() for index in sizes})
    if not sampled:
        return []
    gaps = dict.fromkeys(sampled[:_MOST_GAPS], math.inf)
    return [_series(name, sizes or gaps) for name, sizes in layers.items()]


def _is_trained(leaf: Leaf) -> bool:
    """Unlike an input that requires grad, which is a new tensor in each pass."""
    return leaf.trainable and bool(leaf.optimizers or leaf.is_parameter or len(leaf.sizes) > 1)


def _layers(leaves: list[Leaf]) -> dict[str, list[Leaf]]:
    """Grouped by the innermost modules of which there are few enough."""
    deepest = max((len(leaf.owner.lineage) for leaf in leaves if leaf.owner), default=1)
    for depth in range(deepest, 0, -1):
        layers: dict[str, list[Leaf]] = {}
        for leaf in leaves:
            name = module_name(leaf.owner.lineage[-depth:][0]) if leaf.owner else leaf_name(leaf)
            layers.setdefault(name, []).append(leaf)
        if len(layers) <= _MOST_LAYERS:
            break
    return dict(list(layers.items())[:_MOST_LAYERS])


def _largest_by_pass(leaves: list[Leaf]) -> dict[int, float]:
    largest: dict[int, float] = {}
    for leaf in leaves:
        for index, size in leaf.sizes:
            largest[index] = max(largest.get(index, 0.0), math.inf if math.isnan(size) else size)
    return largest


def _series(layer: str, sizes: dict[int, float]) -> GradientSizes:
    passes = sorted(sizes)
    return GradientSizes(layer, passes, [sizes[at] if math.isfinite(sizes[at]) else None for at in passes])
