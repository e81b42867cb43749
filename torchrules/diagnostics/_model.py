"""What a report holds. Attribute names are the JSON's keys."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from torchrules._events import Mode

Severity = Literal["error", "warning", "note"]
Symptom = Literal[
    "rule-bypassed",
    "grad-none",
    "grad-zero",
    "grad-nonfinite",
    "grad-wrong",
    "not-updated",
    "transform-unsupported",
    "unstable",
    "no-backward",
    "backward-failed",
    "graph-leak",
]
NodeKind = Literal["module", "rule", "parameter", "loss"]
#: Worst first.
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
MODES: tuple[Mode, ...] = get_args(Mode)


class _Keyed:
    """A part of a report, which can also be indexed by key as the JSON is."""

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]


@dataclass
class Location(_Keyed):
    """A place in the source. Lines and columns count from 1, in characters; the end column is exclusive."""

    file: str
    line: int
    note: str = ""
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None
    #: The text of `line`, so that a stored report or a notebook cell needs no file.
    source: str | None = None


@dataclass
class Finding(_Keyed):
    """One cause, however many tensors and steps it touches."""

    code: str
    symptom: Symptom
    severity: Severity
    subjects: list[str]
    message: str
    hint: str
    location: Location | None
    related: list[Location] = field(default_factory=list)
    #: Short remarks, such as "seen in 6 of 6 backward passes".
    evidence: list[str] = field(default_factory=list)
    #: The distributed ranks that had it; empty for one process.
    ranks: list[int] = field(default_factory=list)


@dataclass
class RuleCounts(_Keyed):
    """Runs of one `Rule` or `autograd.Function`; `None` where compiled code hid them."""

    name: str
    forward: int | None = 0
    vjp: int | None = 0
    jvp: int | None = 0
    vmap: int | None = 0


@dataclass
class GraphNode(_Keyed):
    """A module, a rule, a loose parameter or the loss, in the backward graph grouped by module."""

    id: str
    label: str
    kind: NodeKind
    #: The id of the module that contains it.
    parent: str | None = None
    #: It holds parameters that the gradient does not reach.
    stranded: bool = False


@dataclass
class GraphEdge(_Keyed):
    """A value flowed from `source` to `target`, so its gradient flows the other way."""

    source: str
    target: str
    #: Where the value lost its history, if it did.
    cut: Location | None = None


@dataclass
class ModuleGraph(_Keyed):
    nodes: list[GraphNode] = field(default_factory=list)
    edges: list[GraphEdge] = field(default_factory=list)


@dataclass
class GradientSizes(_Keyed):
    """A layer's largest absolute gradient at sampled backward passes; `None` if absent or not finite."""

    layer: str
    passes: list[int]
    sizes: list[float | None]


@dataclass
class Untrained(_Keyed):
    """A module that a term does not train."""

    module: str
    #: The graph is cut, the gradient is zero, it is cleared before any step, or the term does not use the module.
    reason: Literal["cut", "zero", "cleared", "unused"]
    #: Where the graph is cut, or the gradient becomes zero.
    location: Location | None = None


@dataclass
class LossTerm(_Keyed):
    location: Location | None
    trains: list[str]
    does_not_train: list[Untrained]


@dataclass
class Loss(_Keyed):
    """The terms that one call of `backward` differentiates, and which of the run's modules each trains."""

    location: Location | None
    modules: list[str]
    terms: list[LossTerm]


@dataclass
class Report(_Keyed):
    """Everything the doctor found in one run."""

    version: int = 1
    script_exit: int | None = 0
    backward_passes: int = 0
    findings: list[Finding] = field(default_factory=list)
    rules: list[RuleCounts] = field(default_factory=list)
    #: What the doctor could not see, each with the way to see it.
    unseen: list[str] = field(default_factory=list)
    #: The doctor's own fault, if one left the report incomplete.
    failure: str | None = None
    graph: ModuleGraph | None = None
    gradients: list[GradientSizes] = field(default_factory=list)
    terms: list[Loss] = field(default_factory=list)


def alarms(findings: Iterable[Finding], least: Severity = "warning") -> list[Finding]:
    """The findings that are at least as grave as `least`."""
    return [finding for finding in findings if SEVERITIES.index(finding.severity) <= SEVERITIES.index(least)]


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def places_of(finding: Finding) -> list[Location]:
    return [finding.location, *finding.related] if finding.location else list(finding.related)


def places_in(report: Report) -> list[Location]:
    cuts = [edge.cut for edge in report.graph.edges if edge.cut] if report.graph else []
    cells = [each.location for loss in with_several_terms(report) for each in parts_of(loss) if each.location]
    return [place for finding in report.findings for place in places_of(finding)] + cuts + cells


def parts_of(loss: Loss) -> list[Loss | LossTerm | Untrained]:
    """Everything in a table of terms that has a location."""
    return [loss, *loss.terms, *(cell for term in loss.terms for cell in term.does_not_train)]


def with_several_terms(report: Report) -> list[Loss]:
    return [loss for loss in report.terms if len(loss.terms) > 1]


def add_counts(total: RuleCounts, more: RuleCounts) -> None:
    for mode in MODES:
        setattr(total, mode, None if None in (total[mode], more[mode]) else total[mode] + more[mode])


def counted(number: int, noun: str) -> str:
    """The number with its noun: `1 pass`, `2 passes`."""
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"
