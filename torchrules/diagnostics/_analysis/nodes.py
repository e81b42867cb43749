"""Tells kinds of autograd node apart by name, and finds the line that made one."""

import re

from torchrules.diagnostics._record.facts import Origin, RunFacts
from torchrules.diagnostics._record.stacks import Site

#: Nodes whose derivative is zero whatever their input.
STEP_FUNCTIONS = re.compile(r"(Round|Floor|Ceil|Trunc|Sign|Sgn|Heaviside)Backward|DivBackward[23]")
DRAWS = re.compile(r"(Normal|Bernoulli|Poisson)Backward")
#: Nodes that give zero where the other factor is zero, as in gates, warm-ups and zero-initialised adapters.
PRODUCTS = re.compile(
    r"(Mul|Div|Mm|Addmm|Bmm|Baddbmm|Mv|Dot|Convolution|Linear|Addcmul|Lerp|\w*Rnn\w*|Prod)Backward"
)
#: Nodes that give zero for what was not chosen, or where terms cancel.
SELECTIONS = re.compile(
    r"(Where|Masked|Index|Gather|Scatter|Select|Slice|Split|Unbind|Cat|Stack|Embedding|Max|Min|Amax|Topk|Sort|Copy"
    r"|NllLoss|Sum|Mean|Add|Sub|Expand|Repeat|Native(Dropout|BatchNorm|GroupNorm)|Accumulate)"
)
#: Nodes that give zero on one side of a bound.
_HINGES = re.compile(r"Relu|Clamp|Threshold|Hardtanh|\w*Margin")


def is_a_step_function(origin: Origin) -> bool:
    """Whether the node's derivative is zero everywhere."""
    return not origin.before_node and bool(STEP_FUNCTIONS.match(origin.node) or DRAWS.match(origin.node))


def is_a_switch(origin: Origin) -> bool:
    """Whether the node is a product, a selection or a hinge, by which scripts switch gradients off."""
    return any(kind.match(origin.node) for kind in (PRODUCTS, SELECTIONS, _HINGES))


def site_of_origin(origin: Origin, run: RunFacts) -> Site | None:
    """The line of a graph node. In an untraced pass, that of the same node in a traced graph of equal size."""
    if origin.guessed and origin.guessed[0] in run.node_sites:
        return run.node_sites[origin.guessed[0]][origin.guessed[1]]
    return origin.site
