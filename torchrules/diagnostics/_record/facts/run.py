"""The whole record of one run."""

from dataclasses import dataclass, field

from torchrules.diagnostics._record.facts.places import Site, Stack
from torchrules.diagnostics._record.facts.records import (
    Leaf,
    ModuleFacts,
    OptimizerFacts,
    Pass,
    RuleFacts,
    Value,
)


@dataclass(eq=False)
class Crash:
    """The exception that ended the script."""

    kind: type
    message: str
    stack: Stack
    #: The Function in whose `apply`, `backward` or `jvp` it was raised.
    rule: RuleFacts | None = None
    method: str = ""
    under_transform: bool = False


@dataclass(eq=False)
class Run:
    """Everything recorded."""

    backward_passes: int = 0
    traced_passes: int = 0
    #: Something was differentiated in forward mode, or inside compiled code.
    differentiated_otherwise: bool = False
    compiled_calls: int = 0
    passes: list[Pass] = field(default_factory=list)
    leaves: list[Leaf] = field(default_factory=list)
    modules: list[ModuleFacts] = field(default_factory=list)
    optimizers: list[OptimizerFacts] = field(default_factory=list)
    rules: dict[tuple[str, str], RuleFacts] = field(default_factory=dict)
    #: By the line that read it: a non-leaf whose `.grad` was `None`, and its name.
    non_leaf_reads: dict[Site | None, tuple[Value, str | None]] = field(default_factory=dict)
    #: Custom ops that took a tangent and gave none.
    lost_tangents: dict[str, Stack] = field(default_factory=dict)
    #: For each size of graph that was traced, the line of each node.
    node_sites: dict[int, list[Site | None]] = field(default_factory=dict)
    unseen: list[str] = field(default_factory=list)
    #: It has not run to its end: it crashed, was stopped, or is still going.
    cut_short: bool = True
    #: It is a block or a test, and the program goes on before and after it.
    is_excerpt: bool = False
    crash: Crash | None = None

    def could_not_see(self, what: str) -> None:
        if what not in self.unseen:
            self.unseen.append(what)
