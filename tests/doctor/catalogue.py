"""The catalogue's reports and the findings' page. `python -m tests.doctor.catalogue` rewrites them."""

from dataclasses import replace
from pathlib import Path

from tests.doctor.running import examine, examine_processes, run_script
from torchrules.diagnostics._analysis import Effect, Sign
from torchrules.diagnostics._findings import CODES
from torchrules.diagnostics._report.text import render_findings

ROOT = Path(__file__).parents[2]
CATALOGUE = ROOT / "diagnostics"
PAGE = ROOT / "docs" / "findings.md"

INTRODUCTION = """\
# Findings

Each finding has a code that names its cause. `torchrules explain CODE` prints the text below, and each code's
folder in `diagnostics/` has a broken script, its report and the fixed script.

A finding about a step that was not [traced](doctor.md#what-is-watched) says "probable", and `--trace all` makes it
certain.
"""
SEVERITY = """\
## Severity

The table below sets the severity from what was seen in the run. A finding is a note where one of its row's
signs was seen too, and then names that sign. To say that a tensor is not meant to train, call `requires_grad_(False)`
on it. To say that a derivative differs on purpose, set `surrogate = True`.

Source text is read to point at a line, and to notice what no op shows: where a Python number comes back into torch,
which rule a module that never ran would apply, a `forward` that returns its argument, a module's `backward` that takes
a gradient, and which argument of a rule makes it recompile. It bears on one severity: a result that was seen to go
unused is a warning only if the source never reads its variable, since a step that was not traced might.

A tensor is *trained* if an optimizer holds it, or if the script differentiates it and keeps it as a parameter or a
layer's weight. A sampler or a search over inputs trains nothing. It is reported only where a gradient that it asks
for is cut off, is zero everywhere, or never becomes finite again. An optimizer whose phase has ended is not reported.

| What was seen | Severity | A note with one of these signs |
|---|---|---|"""


def name_of(sign):
    return sign.name.lower().replace("_", " ")


def needs_ranks(code):
    return "mp.spawn" in (CATALOGUE / code / "broken.py").read_text()


def examine_example(code, kind):
    path = CATALOGUE / code / f"{kind}.py"
    if needs_ranks(code):
        return examine_processes(path), None
    return examine(lambda: run_script(path), verify="--verify" in path.read_text())


def report_text(report):
    def shorten(place):
        return place and replace(place, file=Path(place.file).name)

    # Dynamo's own words differ between versions of torch.
    findings = [
        replace(
            finding,
            location=shorten(finding.location),
            related=[shorten(place) for place in finding.related],
            evidence=[remark for remark in finding.evidence if not remark.startswith("Dynamo")],
        )
        for finding in report.findings
    ]
    return render_findings(findings).strip() + "\n"


def page_text():
    causes = sorted(CODES.values(), key=lambda cause: (cause.symptom, cause.code))
    rows = [
        f"| {effect.seen} | {effect.severity} | {', '.join(map(name_of, effect.unless))} |"
        for effect in Effect
    ]
    signs = [f"| {name_of(sign)} | {sign.value[0].upper()}{sign.value[1:]}. |" for sign in Sign]
    parts = [INTRODUCTION, SEVERITY, *rows, "\n| Sign | What was seen |\n|---|---|", *signs, "\n## Codes\n"]
    parts += ["| Code | Symptom | Meaning |\n|---|---|---|"]
    parts += [
        f"| [`{cause.code}`](#{cause.code}) | `{cause.symptom}` | {cause.summary} |" for cause in causes
    ]
    for cause in causes:
        example = f"[Example](../diagnostics/{cause.code})"
        parts.append(f"\n## {cause.code}\n\n{cause.summary} {example}\n\n{cause.explanation}")
    return "\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page_text())
    for code in CODES:
        (CATALOGUE / code / "report.txt").write_text(report_text(examine_example(code, "broken")[0]))
