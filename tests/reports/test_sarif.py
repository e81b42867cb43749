import json
from pathlib import Path

import jsonschema
import pytest

from tests.reports import samples
from torchrules.diagnostics._findings import CODES
from torchrules.diagnostics._model import Location, Report
from torchrules.diagnostics._report import render

SCHEMA = json.loads((Path(__file__).parent / "vendor/sarif-schema-2.1.0.json").read_bytes())
OASIS = jsonschema.Draft4Validator(SCHEMA, format_checker=jsonschema.FormatChecker())


def run_of(*findings, **changes):
    (run,) = json.loads(render(samples.report(*findings, **changes), "sarif"))["runs"]
    return run


def every_code():
    places = [None, Location("/elsewhere/a b.py", 0), Location("In[3]", 2, source="x = 1")]
    findings = [samples.finding(code=code, location=at, related=[]) for code in CODES for at in places]
    return samples.report(*findings, failure="it broke")


@pytest.mark.parametrize("make", [Report, samples.awkward, samples.real, every_code])
def test_reports_are_valid_for_oasis_and_for_github(make):
    log = json.loads(render(make(), "sarif"))
    OASIS.validate(log)
    (run,) = log["runs"]
    assert log["$schema"] and run["tool"]["driver"]["name"]
    for rule in run["tool"]["driver"]["rules"]:
        assert rule["help"]["text"] and len(rule["properties"]["tags"]) <= 10
        assert all(0 < len(rule[key]["text"]) <= 1024 for key in ("shortDescription", "fullDescription"))
    for result in run["results"]:
        (place,) = (location["physicalLocation"] for location in result["locations"])
        assert result["message"]["text"] and place["artifactLocation"]["uri"]
        start, end = (
            [place["region"][edge + part] for part in ("Line", "Column")] for edge in ("start", "end")
        )
        assert start <= end


def test_the_schema_refuses_a_wrong_log():
    assert not OASIS.is_valid(json.loads(render(samples.report(samples.finding(severity="bad")), "sarif")))


def test_only_related_places_are_links():
    related = samples.place("y = f(x)", "f(x)", note="layers[0] runs here")
    (result,) = run_of(samples.finding(message="layers[0](x) is cut", related=[related]))["results"]
    text = result["message"]["text"]
    assert text.count("](") == 1 and text.endswith(r"[layers\[0\] runs here](1)")
    assert [place["id"] for place in result["relatedLocations"]] == [1]


def test_a_result_points_at_its_span_and_its_rule():
    place = samples.place("y = x.detach()", "x.detach()", file="my src/é [1].py")
    run = run_of(samples.finding(code="no-backward", severity="warning"), samples.finding(location=place))
    for result in run["results"]:
        rule = run["tool"]["driver"]["rules"][result["ruleIndex"]]
        assert (rule["id"], rule["defaultConfiguration"]["level"]) == (result["ruleId"], result["level"])
    assert run["results"][1]["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "my%20src/%C3%A9%20%5B1%5D.py", "uriBaseId": "%SRCROOT%"},
        "region": {"startLine": 10, "startColumn": 5, "endLine": 10, "endColumn": 15},
    }


def test_an_incomplete_report_says_so():
    (invocation,) = run_of(failure="it broke")["invocations"]
    assert invocation["executionSuccessful"] is False
    assert invocation["toolExecutionNotifications"] == [{"level": "error", "message": {"text": "it broke"}}]
