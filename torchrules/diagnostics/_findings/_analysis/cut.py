"""A place where the graph ends on the way to a loss."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field

from torchrules.diagnostics._findings._analysis.ancestry import STOPS
from torchrules.diagnostics._findings._analysis.escapes import Links
from torchrules.diagnostics._findings._analysis.leaves import is_in_eval_mode, is_in_training_mode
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
