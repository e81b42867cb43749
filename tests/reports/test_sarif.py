import json

from tests.reports import samples
from torchrules.diagnostics._report import render


def run_of(*findings, **changes):
    log = json.loads(render(samples.report(*findings, **changes), "sarif"))
    assert log["version"] == "2.1.0"
    (run,) = log["runs"]
    return run


def test_a_result_points_at_its_span_and_its_rule():
    place = samples.place("y = x.detach()", "x.detach()", file="my src/é [1].py")
    run = run_of(samples.finding(code="no-backward", severity="warning"), samples.finding(location=place))
    for result in run["results"]:
        rule = run["tool"]["driver"]["rules"][result["ruleIndex"]]
        assert (rule["id"], rule["defaultConfiguration"]["level"]) == (result["ruleId"], result["level"])
        assert rule["shortDescription"]["text"] and rule["fullDescription"]["text"] and rule["help"]["text"]
    assert run["results"][1]["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "my%20src/%C3%A9%20%5B1%5D.py", "uriBaseId": "%SRCROOT%"},
        "region": {"startLine": 10, "startColumn": 5, "endLine": 10, "endColumn": 15},
    }


def test_every_result_has_the_location_that_github_demands():
    (result,) = run_of(samples.finding(location=None, related=[]))["results"]
    assert result["locations"][0]["physicalLocation"]["region"] == {"startLine": 1}


def test_an_incomplete_report_says_so():
    (invocation,) = run_of(failure="it broke")["invocations"]
    assert invocation["executionSuccessful"] is False
    assert invocation["toolExecutionNotifications"] == [{"level": "error", "message": {"text": "it broke"}}]
