"""A place where the graph ends on the way to a loss, and a cause's account of it."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field

from torchrules.diagnostics._findings._analysis.ancestry import STOPS
from torchrules.diagnostics._findings._analysis.escapes import Links
from torchrules.diagnostics._findings._analysis.leaves import is_in_eval_mode, is_in_training_mode
from torchrules.diagnostics._findings._analysis.severity import Sign
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import Leaf, Pass, Site, Value


@dataclass(eq=False)
class Cut:
    """`source` had a graph, and `value`, which was computed from it, does not lead back to it."""

    during: Pass
    source: Value
    value: Value
    #: From `value` to the loss.
    path: list[Value]
    links: Links
    #: The way back from Python was not found in the source, only inferred from the order of events.
    guessed: bool
    #: What lost its gradient here, nearest first, and the leaves among that which were meant to have one.
    behind: list[Value] = field(default_factory=list)
    leaves: list[Leaf] = field(default_factory=list)

    @property
    def site(self) -> Site | None:
        return self.value.site

    @property
    def is_stored(self) -> bool:
        """Whether it was made before this line's last backward pass, and has been kept since."""
        return self.value.epoch < min(self.during.previous, self.path[-1].epoch)

    @property
    def is_deliberate(self) -> bool:
        """Whether it was made by something that has no other purpose."""
        return self.value.op in STOPS or self.value.grad_off is not None

    @property
    def is_behind_eval_mode(self) -> bool:
        """Whether all that it starves is in eval mode, while the rest of the model is not."""
        in_eval_mode = bool(self.leaves) and all(map(is_in_eval_mode, self.leaves))
        return in_eval_mode and any(map(is_in_training_mode, self.during.received))

    @property
    def is_truncation(self) -> bool:
        """Whether a state is handed from step to step, and is detached by the same expression each time."""
        again = any(value.site is self.site and value.epoch > self.value.epoch for value in self.path)
        trained_at_first = bool(self.leaves) and all(leaf.steps["applied"] for leaf in self.leaves)
        return again and trained_at_first and not any(value.leaf for value in self.path)

    @property
    def starves_everything(self) -> bool:
        """Whether no tensor that an optimizer holds gets a gradient."""
        return not any(leaf.optimizers for leaf in self.during.received)

    @property
    def is_in_a_derivative(self) -> bool:
        """Whether the loss is made of an output's derivative, which rightly does not depend on the last bias."""
        is_in_graph = self.value.tracked and not self.value.leaf
        return is_in_graph and any(value.derivative and value.tracked for value in self.path)

    @property
    def hops(self) -> list[tuple[Value, Value]]:
        """Each value on the path that left torch, with the one that it came back as."""
        return [(left, entry) for left, entry in itertools.pairwise(self.path) if left not in entry.parents]

    def later_cuts(self) -> list[Value]:
        """The ops further along the path that would stop the gradient even if this one did not."""
        return [value for earlier, value in itertools.pairwise(self.path) if stops_again(value, earlier)]

    def lost_stretch(self) -> list[Value]:
        """The path, as far as the first value that has a graph again."""
        end = next((index for index, each in enumerate(self.path) if each.tracked), len(self.path) - 1)
        return self.path[: end + 1]

    def first_op(self, names: Collection[str]) -> Value | None:
        """The first op of such a name in the lost stretch."""
        return next((value for value in self.lost_stretch() if value.op in names), None)

    def is_inside(self, function_name: str) -> bool:
        """Whether the cut was made in a library function of this name, which the user called."""
        in_library = itertools.takewhile(lambda site: site.whose != "user", self.value.stack)
        return any(site.code.co_name == function_name for site in in_library)


def stops_again(value: Value, earlier: Value) -> bool:
    """Whether the op cuts the graph, or would if its operand had one."""
    if earlier.tracked:
        return not value.tracked
    return (
        value.op in STOPS
        or (earlier.floating and not value.floating)
        or value.grad_off not in (None, earlier.grad_off)
    )


@dataclass
class Blame:
    """A cause's account of one fault: the line, and what to do there."""

    location: Location | None
    hint: str
    related: list[Location | None] = field(default_factory=list)
    #: What is wrong, where the symptom alone does not say it.
    message: str | None = None
    sign: Sign | None = None
    #: The line is also a way to freeze parameters, so a finding about those offers the better way.
    may_freeze: bool = False
