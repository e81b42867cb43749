"""What a cause is made of, and what it finds."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar, get_args

from torchrules.diagnostics._analysis import Analysis, Blame, Cut, Effect
from torchrules.diagnostics._collections import group_by
from torchrules.diagnostics._model import Location, Symptom
from torchrules.diagnostics._record.facts import Crash, LeafFacts, Pass, RuleFacts
from torchrules.diagnostics._writing import places

#: The kinds of cause, from the root of a problem outwards. Of two that explain one thing, the earlier is reported.
Priority = Literal[
    "crash or checkpoint",
    "optimizer turn",
    "bypass",
    "cut around a rule",
    "cut by a call",
    "cut by grad mode",
    "cut by leaving torch",
    "cut by an op",
    "cut unseen",
    "no derivative",
    "wrong tensor",
    "nonfinite",
    "value",
    "update",
    "absence",
    "handling",
    "waste",
]
#: What a fault can explain.
Explainable = LeafFacts | RuleFacts | Pass | Crash
_Item = TypeVar("_Item")


class Says(NamedTuple):
    """A message about a fault's leaves. Their names are filled in after overlaps with other faults are removed."""

    #: The words that follow the leaves' names. They start with `is` or `gets`.
    predicate: str
    reason: str | None = None
    lead: str = ""


@dataclass
class Fault:
    """What one cause found, before overlaps are removed and its severity is set. A `None` in a list is skipped."""

    effect: Effect
    message: str | Says
    hint: str
    location: Location | None
    related: Sequence[Location | None] = ()
    #: The tensors affected. The fault is dropped if causes of higher priority explain them all.
    leaves: Sequence[LeafFacts] = ()
    #: The rule at fault, which becomes the first subject. Its class becomes the first related place.
    rule: RuleFacts | None = None
    #: The names of any other subjects.
    names: Sequence[str] = ()
    evidence: Sequence[str | None] = ()
    signs: Collection[object] = ()
    #: The fault is also dropped if causes of higher priority explain all of these.
    about: Collection[Explainable] = ()
    #: What needs no other finding once this one is reported, besides its leaves.
    explains: Collection[Explainable] = ()
    #: Overrides the symptom of its cause.
    symptom: Symptom | None = None

    @staticmethod
    def of(
        blame: Blame, effect: Effect, message: str | Says, leaves: Sequence[LeafFacts], *evidence: str | None
    ) -> "Fault":
        """A fault with the line, the hint and the sign of `blame`."""
        return Fault(
            effect,
            message,
            blame.hint,
            blame.location,
            blame.related,
            leaves,
            evidence=evidence,
            signs=[blame.sign],
        )


Faults = Iterator[Fault]


@dataclass(frozen=True)
class Cause:
    """One kind of finding. Each file in `_findings` defines one, as `CAUSE`."""

    code: str
    symptom: Symptom
    priority: Priority
    #: The docstring of the cause's file: a line of summary, and then an explanation in Markdown.
    documentation: str | None
    #: Looks through a whole run.
    check: Callable[[Analysis], Iterable[Fault]] | None = None
    #: Recognises one kind of cut, behind which something was seen to get no gradient.
    blame: Callable[[Cut], Blame | None] | None = None

    @property
    def summary(self) -> str:
        return (self.documentation or self.code).partition("\n")[0]

    @property
    def explanation(self) -> str:
        return (self.documentation or "").partition("\n")[2].strip()

    @property
    def precedence(self) -> tuple[int, str]:
        return get_args(Priority).index(self.priority), self.code


def group_by_blame(
    items: Iterable[_Item], blame: Callable[[_Item], Blame | None]
) -> list[tuple[Blame, list[_Item]]]:
    """The items, grouped where they are blamed on one line for one reason. Those with no blame are left out."""
    blamed = [(found, item) for item in items if (found := blame(item))]
    groups = group_by(
        blamed, lambda pair: (places.line_of(pair[0].location)[:1], pair[0].message, pair[0].sign)
    )
    return [(group[0][0], [item for _, item in group]) for group in groups.values()]
