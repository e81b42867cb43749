"""The report as one HTML file that needs no network."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from importlib.resources import files

import jinja2

from torchrules.diagnostics._model import (
    MODES,
    GradientSizes,
    Location,
    ModuleGraph,
    Report,
    places_in,
    places_of,
    with_several_terms,
)
from torchrules.diagnostics._report import phrases
from torchrules.diagnostics._sources import lines_of

_CONTEXT_LINES = 6
#: The drawing area, within the 100 x 40 box of page.html. Zeros and gaps have a row of their own below it.
_LEFT, _RIGHT, _TOP, _BOTTOM = 2.0, 98.0, 3.0, 31.0
_ROW_BELOW = 37


def render(report: Report) -> str:
    sources = _Listing(report)
    graph = _graph_data(report.graph, sources) if report.graph and report.graph.edges else None
    return _fill("page.html", report=report, graph=graph, sources=sources, charts=charts(report.gradients))


def render_embedded(report: Report) -> str:
    """The report for a notebook: the findings without any script, then the whole page in a frame."""
    drawn = (report.graph and report.graph.edges) or report.gradients
    return _fill("embedded.html", report=report, sources=None, page=render(report) if drawn else None)


def _graph_data(graph: ModuleGraph, sources: "_Listing") -> dict[str, object]:
    """The nodes and edges that graph.js draws. Each cut links to its line in the listing."""
    edges = [{**asdict(edge), "anchor": edge.cut and sources.anchor(edge.cut)} for edge in graph.edges]
    return {"nodes": list(map(asdict, graph.nodes)), "edges": edges}


def _fill(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: phrases.printable(value) if type(value) is str else value,
    )
    environment.globals.update(
        asset=_asset, phrases=phrases, places_of=places_of, modes=MODES, with_several_terms=with_several_terms
    )
    return environment.get_template(template).render(values)


def _asset(name: str) -> str:
    # The source map is not shipped, and a browser would ask for it.
    return files(__name__).joinpath(name).read_text("utf-8").partition("//# sourceMappingURL")[0]


@dataclass
class _Line:
    number: int
    text: str
    #: Set where the report points at this line.
    anchor: str | None
    after_gap: bool


class _Listing:
    """The source near each place in a report, and no more, since reports are shared and scripts hold secrets."""

    def __init__(self, report: Report) -> None:
        self._places: dict[str, dict[int, Location]] = {}
        for place in places_in(report):
            self._places.setdefault(place.file, {})[place.line] = place

    @property
    def files(self) -> list[str]:
        return list(self._places)

    def anchor(self, place: Location) -> str:
        return f"source-{self.files.index(place.file)}-{place.line}"

    def lines(self, file: str) -> Iterator[_Line]:
        marked = self._places[file]
        texts = {number: place.source or "" for number, place in marked.items()}
        whole = dict(enumerate(lines_of(file), 1))
        # A report from another process may quote an older text, or a notebook cell.
        if all(whole.get(number, "").rstrip() == text.rstrip() for number, text in texts.items()):
            near = {at + step for at in marked for step in range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)}
            texts.update({number: whole[number] for number in near & whole.keys()})
        for index, number in enumerate(sorted(texts)):
            anchor = self.anchor(marked[number]) if number in marked else None
            yield _Line(number, texts[number].rstrip(), anchor, index > 0 and number - 1 not in texts)


@dataclass
class Chart:
    layer: str
    latest: str
    #: SVG path data.
    curve: str = ""
    zeros: str = ""
    gaps: str = ""


@dataclass
class Charts:
    smallest: str = ""
    largest: str = ""
    passes: tuple[int, int] = (0, 0)
    layers: list[Chart] = field(default_factory=list)
    #: The layers that have nothing to draw.
    lost: list[str] = field(default_factory=list)


def charts(gradients: Sequence[GradientSizes]) -> Charts:
    """Gradient size over the steps: one small chart a layer, all on the same logarithmic scale."""
    lost = [layer.layer for layer in gradients if set(layer.sizes) == {None}]
    gradients = [layer for layer in gradients if set(layer.sizes) - {None}]
    if not gradients:
        return Charts(lost=lost)
    exponents = [math.log10(size) for layer in gradients for size in layer.sizes if size] or [0.0]
    low = math.floor(min(exponents))
    high = max(math.ceil(max(exponents)), low + 1)
    first, last = min(layer.passes[0] for layer in gradients), max(layer.passes[-1] for layer in gradients)

    def draw(layer: GradientSizes) -> Chart:
        latest = layer.sizes[-1]
        chart = Chart(layer.layer, "none" if latest is None else f"{latest:.2g}")
        previous = None
        for at, size in zip(layer.passes, layer.sizes):
            x = _LEFT + (_RIGHT - _LEFT) * ((at - first) / (last - first) if last > first else 0.5)
            # A stroke of no length shows as a dot, so a lone sample is visible too.
            if size:
                y = _BOTTOM - (_BOTTOM - _TOP) * (math.log10(size) - low) / (high - low)
                chart.curve += f"{'L' if previous else 'M'}{x:.1f} {y:.1f}h0"
            elif size is None:
                chart.gaps += f"M{x:.1f} {_ROW_BELOW}h0"
            else:
                chart.zeros += f"M{x:.1f} {_ROW_BELOW}h0"
            previous = size
        return chart

    return Charts(_power_of_ten(low), _power_of_ten(high), (first, last), list(map(draw, gradients)), lost)


def _power_of_ten(exponent: int) -> str:
    return f"{Decimal(10) ** exponent:g}"
