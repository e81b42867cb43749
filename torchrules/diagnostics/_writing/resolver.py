"""From every cause's faults to the report's findings: overlaps removed, severities set, each line once."""

import itertools
from collections.abc import Hashable, Iterable
from dataclasses import replace

from torchrules.diagnostics._analysis import Analysis, Effect
from torchrules.diagnostics._collections import group_by
from torchrules.diagnostics._model import Finding, Location, by_severity
from torchrules.diagnostics._writing import places, wording
from torchrules.diagnostics._writing.cause import Cause, Explainable, Fault, Says

_MOST_RELATED = 5
#: These effects leave a tensor training, so they explain nothing else about it.
_PARTIAL = (Effect.WEAKENED, Effect.ZERO, Effect.DISTORTED, Effect.WASTED)


def resolve(candidates: Iterable[tuple[Cause, Fault]], analysis: Analysis) -> list[Finding]:
    """Turn all faults into findings, the gravest first. Causes of equal priority do not hide each other."""
    question = analysis.question
    explained: set[Explainable] = set()
    kept: list[tuple[Hashable, Finding]] = []
    ordered = sorted(candidates, key=lambda pair: pair[0].precedence)
    for _, peers in itertools.groupby(ordered, lambda pair: pair[0].priority):
        before = frozenset(explained)
        for cause, fault in peers:
            if any(each and before.issuperset(each) for each in (fault.leaves, fault.about)):
                continue
            fault = replace(fault, leaves=[leaf for leaf in fault.leaves if leaf not in before])
            explained.update(fault.explains, () if fault.effect in _PARTIAL else fault.leaves)
            if cause.symptom == "backward-failed":  # Gradients are missing only because of that failure.
                explained.update(filter(None, [analysis.run.crash, analysis.fatal]), analysis.missing)
            if analysis.swallowed and (fault.effect is Effect.FAILED or analysis.fatal in fault.explains):
                caught = (
                    f"the last {analysis.swallowed.in_a_row} backward passes raised, and the script went on"
                )
                fault.evidence = [*fault.evidence, caught]
            # What an assertion asks about is not meant to go without a gradient, whatever the signs.
            is_asked = question.rule in (*fault.about, *fault.explains) or question.leaves & {*fault.leaves}
            finding = finding_of(cause, replace(fault, signs=()) if is_asked else fault)
            # A note is kept apart, so that it cannot hide an error on its line.
            kept.append(
                ((places.line_of(fault.location) or id(finding), finding.severity == "note"), finding)
            )
        if analysis.fatal and not explained.isdisjoint(analysis.missing):
            explained.add(analysis.fatal)
    lines = group_by(kept, lambda pair: pair[0]).values()
    return by_severity(_merged([finding for _, finding in line]) for line in lines)


def finding_of(cause: Cause, fault: Fault) -> Finding:
    """The finding for one fault, with its severity set, its message worded and each line shown once."""
    severity, sign = fault.effect.judge(fault.signs)
    message = fault.message
    if isinstance(message, Says):
        reason = f": {message.reason}" if message.reason else ""
        message = message.lead + wording.say(fault.leaves, message.predicate) + reason
    shown: dict[tuple[str, int], Location] = {}
    given = fault.location, places.of_rule(fault.rule) if fault.rule else None, *fault.related
    for place in itertools.chain.from_iterable(map(places.layers_of, given)):
        shown.setdefault((place.file, place.line), place)
    location = shown.pop(next(iter(shown))) if fault.location else None
    return Finding(
        cause.code,
        fault.symptom or cause.symptom,
        severity,
        [*([fault.rule.name] if fault.rule else []), *fault.names, *wording.leaf_names(fault.leaves)],
        message,
        f"if that is not meant, {fault.hint}" if sign else fault.hint,
        location,
        list(shown.values())[:_MOST_RELATED],
        [remark for remark in (*fault.evidence, sign and sign.value) if remark],
    )


def _merged(findings: list[Finding]) -> Finding:
    """One finding for all those on a line: the gravest, with the subjects of the others of its code."""
    first = by_severity(findings)[0]
    subjects = (subject for each in findings if each.code == first.code for subject in each.subjects)
    return replace(first, subjects=list(dict.fromkeys(subjects)))
