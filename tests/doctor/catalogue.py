"""The catalogue's reports and the findings' page. `python -m tests.doctor.catalogue` rewrites them."""

from dataclasses import replace
from pathlib import Path

from tests.doctor.running import examine, run_script
from torchrules.diagnostics._findings import CODES
from torchrules.diagnostics._report.text import render_findings

ROOT = Path(__file__).parents[2]
CATALOGUE = ROOT / "diagnostics"
PAGE = ROOT / "docs" / "findings.md"

INTRODUCTION = """\
# Findings

Each finding has a code that names its cause. `torchrules explain CODE` prints the text below, and each code's
folder in `diagnostics/` has a broken script, its report and the fixed script.

An error or a warning needs a symptom that the doctor saw, such as a parameter that is being trained and gets no
gradient. What may be deliberate is a note, which does not change the exit status.

The first backward passes are traced op by op. After that the doctor only watches for symptoms, and traces again
when one appears or the graph changes. A finding about a step that was not traced says "probable", and
`--trace all` makes it certain. Tracing stops after 100,000 ops between two backward passes, and graphs of more
than 25,000 nodes are not walked; the report then says so. The CUDA tests have not been run on a GPU.
"""


def examine_example(code, kind):
    path = CATALOGUE / code / f"{kind}.py"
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
    parts = [INTRODUCTION, "| Code | Symptom | Meaning |\n|---|---|---|"]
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
