import shutil
from html.parser import HTMLParser

import pytest

from tests.reports import samples
from torchrules.diagnostics._model import GradientSizes, Report
from torchrules.diagnostics._report import render
from torchrules.diagnostics._report.html import render_embedded
from torchrules.diagnostics._report.html.charts import charts

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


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
    assert (drawn.smallest, drawn.largest) == ("1e-2", "1e2")
    assert chart.curve == "M2.0 3.0h0L26.0 17.0h0M98.0 31.0h0"
    assert (chart.gaps, chart.zeros) == ("M50.0 37h0", "M74.0 37h0")


@pytest.fixture
def show(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=QUIET).new_page(offline=True)
        troubles = []
        for event in ("pageerror", "console", "dialog", "requestfailed"):
            page.on(event, lambda trouble: troubles.append(trouble))

        def open_report(report):
            (tmp_path / "report.html").write_text(render(report, "html"), encoding="utf-8")
            page.goto((tmp_path / "report.html").as_uri())
            return page

        yield open_report
        assert not troubles


@pytest.mark.frameworks
def test_the_cut_lies_between_the_loss_and_what_it_strands(show):
    page = show(samples.transformer())
    assert (page.locator(".node").count(), page.locator(".edge").count()) == (14, 13)
    assert page.locator(".node.stranded").count() == 5
    loss, cut, lost = (
        page.locator(kind).last.bounding_box() for kind in (".loss", ".edge.cut", ".node.stranded")
    )
    assert loss["y"] < cut["y"] < lost["y"] and lost["height"] >= 24
    assert page.locator(".edge.cut path:not(.head)").count() == 2

    page.locator(".node", has_text="blocks.7").click()
    assert page.locator(".node.rule text").all_text_contents() == ["FakeQuant"]
    page.locator(".edge.cut a").click()
    assert "wave.detach()" in page.locator(":target").inner_text()


@pytest.mark.frameworks
def test_names_show_as_typed(show):
    page = show(samples.awkward())
    assert page.locator(".node text").all_text_contents() == ["<script>", "[red]"]
    assert page.locator("figcaption span").inner_text() == samples.AWKWARD
    page.locator(".finding a").first.click()
    assert page.locator(":target code").inner_text() == f"x = {samples.AWKWARD}"


@pytest.mark.frameworks
def test_in_a_notebook_the_frame_draws_and_its_links_stay_inside(show):
    page = show(Report())
    page.goto("about:blank")
    page.set_content(render_embedded(samples.transformer()))
    page.get_by_text("Backward graph and gradient sizes").click()
    frame = page.frame_locator("iframe")
    frame.locator(".edge.cut a").click()
    assert frame.locator(".node").count() == 14
