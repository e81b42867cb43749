"""The report of each process, and one report from those of several. They travel as files, never by a collective."""

import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchrules.diagnostics._collections import group_by
from torchrules.diagnostics._findings.ranks_diverge import Replica, divergence_of
from torchrules.diagnostics._model import Finding, Report, RuleCounts, add_counts, by_severity


@dataclass
class ProcessReport:
    """One process's report, with its rank. It reaches the others as a file in a private folder."""

    report: Report
    rank: int | None = None
    world_size: int | None = None
    ended: float = 0.0
    replicas: list[Replica] = field(default_factory=list)

    def save(self, folder: Path, name: str) -> None:
        draft = folder / f"{name}.draft"
        draft.write_bytes(pickle.dumps(self))
        os.replace(draft, report_file(folder, name))


def report_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.part"


def load_reports(folder: Path) -> dict[str, ProcessReport]:
    return {path.stem: pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.part"))}


def merge(parts: Sequence[ProcessReport]) -> Report:
    """One report from those of several processes, with the graph and plot of the first that has a finding."""
    parts = sorted(parts, key=lambda part: (part.rank is None, part.rank))
    trained = [part.report for part in parts if part.report.backward_passes]
    reports = trained or [part.report for part in parts]
    shown = next((report for report in reports if report.findings), reports[0])
    statuses = [part.report.script_exit for part in sorted(parts, key=lambda part: part.ended)]
    # It is no fault that a launcher or an evaluator differentiates nothing.
    idle = [part for part in parts if trained and not part.report.backward_passes]
    findings = [
        _on_rank(finding, part.rank)
        for part in parts
        for finding in part.report.findings
        if finding.symptom != "no-backward" or not trained
    ]
    return Report(
        script_exit=next((status for status in statuses if status != 0), 0),
        backward_passes=sum(report.backward_passes for report in trained),
        findings=_merge_findings([*findings, *_divergences(parts)]),
        rules=_sum_rules(part.report.rules for part in parts),
        unseen=list(dict.fromkeys(text for part in parts if part not in idle for text in part.report.unseen)),
        failure=next((part.report.failure for part in parts if part.report.failure), None),
        graph=shown.graph,
        gradients=shown.gradients,
        terms=shown.terms,
    )


def _divergences(parts: Sequence[ProcessReport]) -> Iterator[Finding]:
    """The findings from comparing the ranks' copies of each parameter."""
    copies: dict[object, list[tuple[int | None, Replica]]] = {}
    for part in parts:
        for replica in part.replicas if part.rank is not None else ():
            copies.setdefault((replica.name, replica.shape, replica.group), []).append((part.rank, replica))
    for group in copies.values():
        kind = divergence_of([replica for _, replica in group])
        yield from (_on_rank(each.findings[kind], rank) for rank, each in group if kind in each.findings)


def _on_rank(finding: Finding, rank: int | None) -> Finding:
    return replace(finding, ranks=finding.ranks or ([] if rank is None else [rank]))


def _merge_findings(findings: Iterable[Finding]) -> list[Finding]:
    groups = group_by(findings, lambda finding: (finding.code, finding.symptom, _place_of(finding)))
    return by_severity(finding for group in groups.values() for finding in _merge_group(group))


def _place_of(finding: Finding) -> tuple[object, ...]:
    return (finding.location.file, finding.location.line) if finding.location else tuple(finding.subjects)


def _merge_group(group: list[Finding]) -> list[Finding]:
    """Merge the findings of one code at one place, unless a single rank reported them separately."""
    merged: list[Finding] = []
    for finding in by_severity(group):
        same = [other for other in merged if other.subjects == finding.subjects]
        same += [other for other in merged if finding.ranks and not {*other.ranks} & {*finding.ranks}]
        if same:
            same[0].subjects = list(dict.fromkeys(same[0].subjects + finding.subjects))
            same[0].ranks = sorted({*same[0].ranks, *finding.ranks})
        else:
            merged.append(finding)
    return merged


def _sum_rules(tables: Iterable[list[RuleCounts]]) -> list[RuleCounts]:
    totals: dict[tuple[str, int], RuleCounts] = {}
    for table in tables:
        for index, rule in enumerate(table):
            namesakes = sum(other.name == rule.name for other in table[:index])
            add_counts(totals.setdefault((rule.name, namesakes), RuleCounts(rule.name)), rule)
    return list(totals.values())
