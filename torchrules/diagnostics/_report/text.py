"""The report for a terminal: findings by severity, the rules, then one line of verdict."""

import io
from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from torchrules.diagnostics._model import (
    MODES,
    Finding,
    Location,
    Loss,
    Report,
    RuleCounts,
    places_of,
    with_several_terms,
)
from torchrules.diagnostics._report import phrases
from torchrules.diagnostics._report.phrases import Screen

_STYLES = {
    "error": "bold red",
    "warning": "bold yellow",
    "note": "bold cyan",
    "incomplete": "bold",
    "clean": "bold green",
}
_FRAME = "bold blue"
_BULLET, _BAR = " = ", " | "
_PLAIN = Screen()
_ELLIPSIS = "..."
#: How many cells are kept on each side of the span when a line is shortened.
_LEAST_CONTEXT = 12


def render(report: Report, screen: Screen = _PLAIN) -> str:
    page = _Page(screen)
    for finding in report.findings:
        page.finding(finding)
        page.line()
    for loss in with_several_terms(report):
        page.terms(loss)
        page.line()
    if report.rules:
        page.rules(report.rules)
        page.line()
    asides = [("not seen: ", "bold", text) for text in report.unseen]
    if report.failure:
        asides.append(("the doctor failed: ", _STYLES["error"], report.failure))
    for label, style, text in asides:
        page.paragraph(Text.assemble((label, style), page.safe(text)), indent=2)
    if asides:
        page.line()
    page.paragraph(Text(f"torchrules: {phrases.verdict(report)}", _STYLES[phrases.outcome(report)]), indent=2)
    return page.text()


def render_findings(findings: Iterable[Finding], screen: Screen = _PLAIN) -> str:
    page = _Page(screen)
    for index, finding in enumerate(findings):
        if index:
            page.line()
        page.finding(finding)
    return page.text()


def render_rules(rules: Sequence[RuleCounts]) -> str:
    page = _Page(_PLAIN)
    page.rules(rules)
    return page.text()


class _Page:
    """The text being written. It takes no markup, so that a parameter called `[red]` shows as typed."""

    def __init__(self, screen: Screen) -> None:
        self._encoding = screen.encoding
        self._width = screen.width
        self._buffer = io.StringIO()
        self._console = Console(
            file=self._buffer,
            width=self._width,
            color_system="standard" if screen.colour else None,
            force_terminal=screen.colour,
            force_jupyter=False,
            legacy_windows=False,
            no_color=False,
        )

    def text(self) -> str:
        return self._buffer.getvalue()

    def safe(self, text: str) -> str:
        return phrases.printable(text, self._encoding).replace("\t", "    ")

    def line(self, *parts: str | Text | tuple[str, str]) -> None:
        text = Text.assemble(*parts)
        text.rstrip()
        self._console.print(text, soft_wrap=True)

    def paragraph(self, text: Text, indent: int, lead: Text | None = None) -> None:
        """Wrap with a hanging indent. `lead` fills the indent of the first line."""
        lines = list(text.wrap(self._console, self._width - indent, overflow="fold"))
        self.line(lead or "", lines[0])
        for rest in lines[1:]:
            self.line(" " * indent, rest)

    def finding(self, finding: Finding) -> None:
        style = _STYLES[finding.severity]
        label = f"{finding.severity}[{finding.code}]"
        self.paragraph(Text.assemble((label, style), (f": {self.safe(finding.message)}", "bold")), indent=2)
        places = places_of(finding)
        gutter = max([2, *(len(str(place.line)) for place in places)])
        for file in dict.fromkeys(place.file for place in places):
            here = [place for place in places if place.file == file]
            arrow = "--> " if here[0] is finding.location else "::: "
            # Never wrapped, so that terminals and editors can follow it.
            self.line(" " * gutter, (arrow, _FRAME), f"{self.safe(file)}:{here[0].line}")
            self.line(" " * gutter, (_BAR, _FRAME))
            self._excerpt(sorted(here, key=lambda place: place.line), gutter, finding.location, style)
        bullet = Text.assemble(" " * gutter, (_BULLET, _FRAME))
        for remark in phrases.remarks(finding):
            self.paragraph(Text(self.safe(remark)), len(bullet), bullet)
        if finding.hint:
            self.paragraph(Text.assemble(("help: ", "bold"), self.safe(finding.hint)), len(bullet), bullet)

    def _excerpt(self, places: list[Location], gutter: int, primary: Location | None, style: str) -> None:
        margin = Text(" " * gutter + _BAR, _FRAME)
        room = self._width - len(margin)
        lines = [[self.safe(part) for part in phrases.split_line(place)] for place in places]
        # If one line has to lose its indent they all do, or they would seem to nest as they do not.
        crowded = any(cell_len("".join(line)) > room for line in lines)
        shown = None
        for place, (before, span, after) in zip(places, lines):
            source, start, length = _window(before.lstrip() if crowded else before, span, after, room)
            if (place.line, source) != shown:
                self.line((f"{place.line:>{gutter}}{_BAR}", _FRAME), source)
                shown = place.line, source
            mark, colour = ("^", style) if place is primary else ("-", _FRAME)
            note = self.safe(place.note)
            underline = f"{' ' * start}{mark * length} "
            if cell_len(underline + note) <= room or not note:
                self.line(margin, (underline + note, colour))
                continue
            self.line(margin, (underline, colour))
            indent = max(0, min(start, room - cell_len(note)))
            for part in Text(note, colour).wrap(self._console, room - indent, overflow="fold"):
                self.line(margin, " " * indent, part)

    def terms(self, loss: Loss) -> None:
        """Write a row for each term. Modules are listed, and not made columns, so that it fits any width."""
        self.paragraph(
            Text(self.safe(f"terms of the loss at {phrases.name_place(loss.location)}"), "bold"), indent=2
        )
        places = [
            self.safe(f"{phrases.name_place(term.location, loss.location)}  {phrases.quote_term(term)}")
            for term in loss.terms
        ]
        room = min(max(map(cell_len, places)), self._width // 2)
        for place, term in zip(places, loss.terms):
            if cell_len(place) > room:
                self.paragraph(Text(f"  {place}"), indent=2)
                place = ""
            row = Text(self.safe(f"trains {', '.join(term.trains) or 'nothing'}"))
            for cell in (each for each in term.does_not_train if each.reason != "unused"):
                row.append(
                    self.safe(f"; not {cell.module} ({phrases.why_untrained(cell, loss.location)})"), "yellow"
                )
            self.paragraph(row, room + 4, Text(f"  {place}{' ' * (room - cell_len(place))}  "))

    def rules(self, rules: Sequence[RuleCounts]) -> None:
        rows = [[phrases.show_count(rule[mode]) for mode in MODES] for rule in rules]
        widths = [max(map(len, column)) for column in zip(MODES, *rows)]
        names = [self.safe(rule.name) for rule in rules]
        room = min(max(map(cell_len, ["rule", *names])), self._width - sum(widths) - 2 * len(widths))
        for index, (name, cells) in enumerate([("rule", MODES), *zip(names, rows)]):
            if cell_len(name) > room:
                self.paragraph(Text(name), indent=0)
                name = ""
            figures = "".join(f"  {cell:>{width}}" for cell, width in zip(cells, widths))
            self.line((name + " " * (room - cell_len(name)) + figures, "" if index else "bold"))


def _window(before: str, span: str, after: str, room: int) -> tuple[str, int, int]:
    """As much of the line as fits around the span, with the span's offset and length in terminal cells."""
    if cell_len(before + span + after) > room:
        spare = max(room - cell_len(span) - min(cell_len(after), _LEAST_CONTEXT), _LEAST_CONTEXT)
        if cell_len(before) > spare:
            before = _ELLIPSIS + _fit(reversed(before), spare - len(_ELLIPSIS))[::-1]
    start = cell_len(before)
    if start + cell_len(span + after) <= room:
        return before + span + after, start, cell_len(span)
    rest = _fit(span + after, room - start - len(_ELLIPSIS)) + _ELLIPSIS
    return before + rest, start, min(cell_len(span), cell_len(rest))


def _fit(characters: Iterable[str], cells: int) -> str:
    kept = ""
    for character in characters:
        cells -= cell_len(character)
        if cells < 0:
            break
        kept += character
    return kept
