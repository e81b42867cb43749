from html.parser import HTMLParser

import pytest

from tests.reports import samples
from torchrules.diagnostics._model import GradientSizes, Report
from torchrules.diagnostics._report import render
from torchrules.diagnostics._report.html import charts


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


@pytest.mark.parametrize("make", [Report, samples.transformer, samples.awkward])
def test_every_link_stays_inside_the_file(make):
    tags = [attributes for _, attributes in Parsed(render(make(), "html")).tags]
    assert not any("src" in tag for tag in tags)
    assert {tag["href"] for tag in tags if "href" in tag} == {
        f"#{tag['id']}" for tag in tags if "source-" in tag.get("id", "")
    }


def test_names_add_no_markup():
    awkward, plain = Parsed(render(samples.awkward(), "html")), Parsed(render(samples.transformer(), "html"))
    assert [tag for tag, _ in awkward.tags].count("script") == [tag for tag, _ in plain.tags].count("script")
    assert f"Help: {samples.AWKWARD}" in awkward.text


def test_only_the_lines_near_a_finding_are_included(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("far_away\n" + "\n" * 20 + "close_by\ny = x.detach()\n")
    place = samples.place("y = x.detach()", "x.detach()", 23, file=str(script))
    page = render(samples.report(samples.finding(location=place)), "html")
    assert "close_by" in page and "far_away" not in page


def test_charts_share_a_logarithmic_scale_and_break_at_gaps():
    drawn = charts([GradientSizes("a", [1, 2, 3, 4, 5], [100.0, 1.0, None, 0.0, 0.01])])
    (chart,) = drawn.layers
    assert (drawn.smallest, drawn.largest) == ("0.01", "100")
    assert chart.curve == "M2.0 3.0h0L26.0 17.0h0M98.0 31.0h0"
    assert (chart.gaps, chart.zeros) == ("M50.0 37h0", "M74.0 37h0")


def test_a_layer_with_nothing_to_draw_is_only_named():
    lost, zero = GradientSizes("lost.layer", [1, 2], [None, None]), GradientSizes("zero", [1, 2], [0.0, 0.0])
    for gradients in ([lost], [lost, zero]):
        page = Parsed(render(Report(gradients=gradients), "html"))
        assert "lost.layer" in page.text
        assert [tag for tag, _ in page.tags].count("figure") == len(gradients) - 1
