import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from tests.reports import samples
from torchrules.diagnostics._model import Location, RuleCounts
from torchrules.diagnostics._report.phrases import Screen, name_ranks, verdict
from torchrules.diagnostics._report.text import render

EXPECTED = """\
error[left-through-numpy]: model.denoiser gets no gradient (2 parameters)
  --> train.py:10
   |
10 |     samples = wave.detach().cpu().numpy()
   |               ^^^^^^^^^^^^^ the graph is cut here
12 |     return torch.from_numpy(magnitude).float()
   |            --------------------------- the value returns here without it
   = seen in 6 of 6 backward passes
   = help: use torch.fft.rfft, or wrap the NumPy code in a Rule

rule       forward  vjp  jvp  vmap
FakeQuant    1,200    ?    0     0

not seen: compiled code

torchrules: 1 error in 6 backward passes; 1 thing not checked
"""


def test_findings_then_rules_then_the_verdict():
    rules = [RuleCounts("FakeQuant", 1200, None)]
    assert render(samples.report(samples.finding(), rules=rules, unseen=["compiled code"])) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.parametrize("width", [60, 200])
@pytest.mark.parametrize("before", ["\t\tx = ", "名前 = ", "é = " + "long + " * 40])
def test_carets_stand_under_the_span(before, width, encoding):
    place = samples.place(f"{before}y.detach(){' + more' * 40}", "y.detach()")
    lines = render(samples.report(samples.finding(location=place)), Screen(width, encoding=encoding)).split(
        "\n"
    )
    source, carets = lines[lines.index("   |") + 1 :][:2]
    assert cell_len(source[: source.index("y.detach()")]) == carets.index("^")
    assert carets.count("^") == len("y.detach()")


def test_lines_lose_their_indent_together():
    long = samples.place(" " * 24 + "clipped = x.detach().numpy().clip(-3, 3)", "x.detach()")
    short = samples.place(" " * 24 + "x = f(clipped)", "f(clipped)", line=11)
    page = render(samples.report(samples.finding(location=long, related=[short])), Screen(60))
    assert "10 | clipped = " in page and "11 | x = " in page


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.text(max_size=200), st.integers(1, 220), st.integers(0, 220), st.sampled_from([60, 200]))
def test_any_text_fits_and_cannot_drive_the_terminal(text, column, length, width):
    place = Location("train.py", 3, text, column, 3, column + length, text.replace("\n", ""))
    finding = samples.finding(message=text, hint=text, location=place, evidence=[text], subjects=[text])
    report = samples.report(finding, rules=[RuleCounts(text)], unseen=[text])
    assert render(report, Screen(width, encoding="ascii")).isascii()
    page = render(report, Screen(width))
    assert "\x1b" not in page and max(map(cell_len, page.split("\n"))) <= width


@pytest.mark.parametrize("colour", [False, True])
def test_markup_shows_as_typed(colour):
    assert render(samples.awkward(), Screen(200, colour)).count(samples.AWKWARD) == 8


def test_a_finding_without_a_place():
    page = render(samples.report(samples.finding(location=None, related=[], ranks=[0, 1])))
    assert "-->" not in page and "   = on ranks 0, 1\n" in page


def test_wording():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks([7, 0, 1, 2, 3, 8]) == "ranks 0-3, 7, 8"
    noted = samples.report(samples.finding(severity="note"), backward_passes=1, script_exit=143)
    assert verdict(noted) == (
        "the script failed with status 143 after 1 backward pass; the doctor did not find out why; 1 note"
    )
    assert verdict(samples.report()) == "no errors or warnings in 6 backward passes"


def test_a_loss_of_several_terms_gets_a_row_for_each():
    header, first, second, *_ = render(samples.with_terms(), Screen(width=200)).splitlines()
    assert header.startswith("terms of the loss at")
    assert first.endswith("trains net.trunk, net.main")
    assert "trains net.<i>probe; not net.trunk (cut at line" in second
