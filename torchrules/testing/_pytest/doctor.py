"""`--torchrules-doctor`: each test runs under the doctor."""

from collections.abc import Generator

import pytest

from torchrules.diagnostics._model import Report, alarms
from torchrules.diagnostics._settings import UsageError, load_settings
from torchrules.diagnostics._triage import triage_findings


class DoctorPlugin:
    def __init__(self, config: pytest.Config) -> None:
        self._root = config.invocation_params.dir
        try:
            self._settings = load_settings(config.rootpath)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        from torchrules.diagnostics._session import Session

        session = Session(**self._settings.session_options, is_excerpt=True)
        session.start()
        try:
            yield
        except BaseException as error:
            if findings := self._describe(item, session.stop(error)):
                item.add_report_section("call", "torchrules doctor", findings)
            raise
        if findings := self._describe(item, session.stop()):
            pytest.fail(findings, pytrace=False)

    def _describe(self, item: pytest.Item, report: Report) -> str:
        from torchrules.diagnostics._report.text import render_findings

        if report.failure:
            item.warn(pytest.PytestWarning(f"the torchrules doctor failed in this test: {report.failure}"))
        found = alarms(
            triage_findings(report.findings, self._settings.ignore, self._root), self._settings.fail_on
        )
        found = [finding for finding in found if finding.symptom != "no-backward"]
        return render_findings(found) if found else ""
