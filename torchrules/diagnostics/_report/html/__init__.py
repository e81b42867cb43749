"""The report as one HTML file that needs no network."""

from dataclasses import asdict
from importlib.resources import files

import jinja2

from torchrules.diagnostics._model import Report
from torchrules.diagnostics._report import wording
from torchrules.diagnostics._report.html.charts import charts
from torchrules.diagnostics._report.html.sources import Sources


def render(report: Report) -> str:
    graph = asdict(report.graph) if report.graph and report.graph.edges else None
    sources = Sources(report)
    for edge, drawn in zip(report.graph.edges, graph["edges"]) if report.graph and graph else ():
        drawn["anchor"] = edge.cut and sources.anchor(edge.cut)
    return _fill("page.html", report=report, graph=graph, sources=sources, charts=charts(report.gradients))


def render_embedded(report: Report) -> str:
    """For a notebook: the findings without any script, then the whole page in a frame."""
    drawn = (report.graph and report.graph.edges) or report.gradients
    return _fill("embedded.html", report=report, sources=None, page=render(report) if drawn else None)


def _fill(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
    )
    environment.globals.update(asset=_asset, wording=wording)
    return environment.get_template(template).render(values)


def _asset(name: str) -> str:
    # The source map is not shipped, and a browser would ask for it.
    return files(__name__).joinpath(name).read_text("utf-8").partition("//# sourceMappingURL")[0]
