"""One file a cause: its check, its message and its documentation. Nothing here imports torch or knows a format.

The causes build on three packages, each of which imports only those before it: `_source`, `_analysis`, `_writing`.
"""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import get_args

from torchrules.diagnostics._findings import (
    all_frozen,
    backward_disagrees,
    backward_missing,
    backward_on_module,
    backward_returns_none,
    captured_tensor,
    cleared_before_step,
    constant_loss_term,
    copied_values,
    cotangent_mutated,
    cut_out_of_sight,
    detached,
    forward_called_directly,
    grad_mode_off,
    gradient_dtype,
    graph_break,
    left_frozen,
    left_through_numpy,
    left_through_python,
    missing_create_graph,
    no_backward,
    no_derivative,
    non_leaf,
    nonfinite_gradient,
    not_an_ancestor,
    not_in_optimizer,
    optimizer_idle,
    rebuilt_tensor,
    recompiles,
    reentrant_checkpoint,
    rule_dropped,
    rule_input_cut,
    rule_input_hidden,
    rule_not_recorded,
    rule_output_constant,
    rule_output_cut,
    rule_output_unused,
    rule_skipped,
    sample_without_gradient,
    second_order_wrong,
    stale_optimizer,
    step_without_backward,
    tangent_lost,
    transform_unsupported,
    unused_parameter,
    update_discarded,
    zero_gradient,
)
from torchrules.diagnostics._findings._analysis.blame import Blame
from torchrules.diagnostics._findings._analysis.case import Case, Question
from torchrules.diagnostics._findings._analysis.cut import Cut
from torchrules.diagnostics._findings._source.locations import line_of
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.cuts import penalty_findings, starvation_findings
from torchrules.diagnostics._findings._writing.grouping import group_by
from torchrules.diagnostics._model import Finding, Severity
from torchrules.diagnostics._record.facts import Run

__all__ = ["CODES", "Cause", "Question", "diagnose"]

# In each group the more specific cause comes first, and claims what it explains.
_OPTIMIZERS = (left_frozen, step_without_backward)
_BYPASSES = (
    forward_called_directly,
    rule_dropped,
    backward_missing,
    backward_on_module,
    rule_skipped,
    rule_not_recorded,
    rule_input_cut,
    rule_output_cut,
)
_CUTS = (
    reentrant_checkpoint,
    rule_input_hidden,
    captured_tensor,
    rule_output_constant,
    backward_returns_none,
    missing_create_graph,
    sample_without_gradient,
    copied_values,
    grad_mode_off,
    left_through_numpy,
    left_through_python,
    rebuilt_tensor,
    detached,
    all_frozen,
    cut_out_of_sight,
    no_derivative,
)
_OTHERS = (
    rule_output_unused,
    non_leaf,
    not_an_ancestor,
    nonfinite_gradient,
    zero_gradient,
    constant_loss_term,
    cleared_before_step,
    stale_optimizer,
    unused_parameter,
    optimizer_idle,
    update_discarded,
    not_in_optimizer,
    transform_unsupported,
    tangent_lost,
    cotangent_mutated,
    backward_disagrees,
    second_order_wrong,
    recompiles,
    graph_break,
    gradient_dtype,
    no_backward,
)
_GROUPS = (_OPTIMIZERS, _BYPASSES, _CUTS, _OTHERS)
_SEVERITIES = get_args(Severity)

CODES: Mapping[str, Cause] = {module.CAUSE.code: module.CAUSE for group in _GROUPS for module in group}


def diagnose(run: Run, question: Question | None = None) -> list[Finding]:
    """The run's findings, the gravest first."""
    case = Case(run, question or Question(), blame=lambda cut: _recognise(cut)[1])
    findings = map(_merge, group_by(_every_finding(case), _line_to_change).values())
    return sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity))


def _every_finding(case: Case) -> Iterator[Finding]:
    for group in _GROUPS:
        if group is _CUTS:
            yield from starvation_findings(case, _recognise)
            yield from penalty_findings(case, _recognise)
        for module in group:
            if module.CAUSE.check is not None:
                yield from module.CAUSE.check(case)


def _recognise(cut: Cut) -> tuple[Cause, Blame]:
    """The first cause that knows this kind of cut. The last, `no_derivative`, takes any."""
    return next((cause, found) for cause in CODES.values() if cause.blame and (found := cause.blame(cut)))


def _line_to_change(finding: Finding) -> Hashable:
    """A note is kept apart, so that it cannot hide an error on its line."""
    return line_of(finding.location) or id(finding), finding.severity == "note"


def _merge(findings: list[Finding]) -> Finding:
    """A line is reported once, under the first cause that found it."""
    first = findings[0]
    subjects = (subject for each in findings if each.code == first.code for subject in each.subjects)
    return replace(first, subjects=list(dict.fromkeys(subjects)))
