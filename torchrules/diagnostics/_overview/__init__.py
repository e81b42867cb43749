"""The run at a glance: what the HTML report draws."""

from torchrules.diagnostics._overview.gradients import gradient_sizes
from torchrules.diagnostics._overview.graph import overview_graph

__all__ = ["gradient_sizes", "overview_graph"]
