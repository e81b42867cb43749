"""The source around each place that the report points at."""

from collections.abc import Iterator
from dataclasses import dataclass

from torchrules.diagnostics._model import Location, Report, places_in
from torchrules.diagnostics._sources import lines_of

_CONTEXT_LINES = 6


@dataclass
class Line:
    number: int
    text: str
    #: Set where the report points at this line.
    anchor: str | None
    after_gap: bool


class Sources:
    """Only the lines near a place, since reports are passed around and scripts may hold secrets."""

    def __init__(self, report: Report) -> None:
        self._places: dict[str, dict[int, Location]] = {}
        for place in places_in(report):
            self._places.setdefault(place.file, {})[place.line] = place

    @property
    def files(self) -> list[str]:
        return list(self._places)

    def anchor(self, place: Location) -> str:
        return f"source-{self.files.index(place.file)}-{place.line}"

    def lines(self, file: str) -> Iterator[Line]:
        marked = self._places[file]
        texts = {number: place.source or "" for number, place in marked.items()}
        whole = dict(enumerate(lines_of(file), 1))
        # A report from another process may quote an older text, or a notebook cell.
        if all(whole.get(number, "").rstrip() == text.rstrip() for number, text in texts.items()):
            near = {at + step for at in marked for step in range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)}
            texts.update({number: whole[number] for number in near & whole.keys()})
        for index, number in enumerate(sorted(texts)):
            anchor = self.anchor(marked[number]) if number in marked else None
            yield Line(number, texts[number].rstrip(), anchor, index > 0 and number - 1 not in texts)
