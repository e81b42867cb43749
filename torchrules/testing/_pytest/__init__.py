"""The pytest plugin. It imports torch only once a test or an option uses it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from torchrules.testing._fires import RuleRuns

_SWITCHES = {
    "doctor": "fail a test in which the doctor finds an error or a warning",
    "coverage": "print how often each rule ran in each mode",
    "require": "fail the run if the project defines a rule whose derivative never ran",
}
_MARKER = "@pytest.mark.fires(rule=MyRule)"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("torchrules")
    for name, meaning in _SWITCHES.items():
        group.addoption(f"--torchrules-{name}", action="store_true", help=meaning)
        parser.addini(f"torchrules_{name}", meaning, type="bool", default=False)
    parser.addini(
        "torchrules_packages",
        "the packages whose rules are the project's (default: all code under the rootdir)",
        type="args",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "fires(rule, mode=None, times=None): the rule must run in this test")
    on = {
        name
        for name in _SWITCHES
        if config.getoption(f"torchrules_{name}") or config.getini(f"torchrules_{name}")
    }
    for name in on:
        _require_wrappers(f"--torchrules-{name}")
    if "doctor" in on:
        from torchrules.testing._pytest.doctor import DoctorPlugin

        config.pluginmanager.register(DoctorPlugin(config))
    if on & {"coverage", "require"}:
        from torchrules.testing._pytest.coverage import CoveragePlugin

        config.pluginmanager.register(CoveragePlugin(config, show="coverage" in on, require="require" in on))


@pytest.fixture
def rules() -> Iterator[RuleRuns]:
    """The runs of custom rules in this test: `rules.count(MyRule, "vjp")`, `rules.assert_fired(MyRule)`."""
    from torchrules.testing._fires import RuleRuns

    runs = RuleRuns()
    runs.start()
    yield runs
    runs.stop()


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if any(item.get_closest_marker("fires") for item in items):
        _require_wrappers("the fires marker")
        from torchrules.testing._pytest.marker import MarkerPlugin

        config.pluginmanager.register(MarkerPlugin())


def _require_wrappers(feature: str) -> None:
    """Refuse a feature on a pluggy that is too old for it. This module itself must load into any pytest."""
    if "wrapper" not in inspect.signature(pytest.hookimpl).parameters:
        raise pytest.UsageError(
            f"torchrules needs pluggy 1.2 or newer for {feature}: pip install -U pytest pluggy"
        )


def pytest_pycollect_makeitem(collector: pytest.Module | pytest.Class, name: str, obj: object) -> None:
    # `fires(MyRule)` marks the rule itself, which then swallows the test. Pytest would just pass it by.
    marks = vars(type(obj)).get("pytestmark")
    if (
        isinstance(marks, list)
        and any(mark.name == "fires" for mark in marks)
        and collector.funcnamefilter(name)
    ):
        raise collector.CollectError(f"{name}: the fires marker takes its rule by keyword, as in {_MARKER}")
