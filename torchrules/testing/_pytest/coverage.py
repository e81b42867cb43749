"""`--torchrules-coverage` and `--torchrules-require`: which rules the whole run exercised."""

import sys
import sysconfig
from collections.abc import Generator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pytest

from torchrules.diagnostics._model import RuleCounts, add_counts

#: A rule's module and qualified name, which is all that workers can agree on.
Key = tuple[str, str]


class CoveragePlugin:
    def __init__(self, config: pytest.Config, *, show: bool, require: bool) -> None:
        self._config = config
        self._show = show
        self._require = require
        self._packages: list[str] = config.getini("torchrules_packages")
        self._counts: dict[Key, RuleCounts] = {}
        #: The project's own rules, among those seen so far.
        self._own: set[Key] = set()
        self._seen: set[Key] = set()
        self._counting = False
        #: The names in `torchrules_packages` that some test process imported; `None` until one has ended.
        self._imported: set[str] | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        # Under xdist the workers count, and the controller needs no torch.
        if self._config.pluginmanager.has_plugin("dsession") or self._config.getoption("collectonly"):
            return (yield)
        from torchrules.testing._counter import ExactCounter

        counter = ExactCounter()
        self._note_rules()
        self._counting = True
        counter.start()
        try:
            return (yield)
        finally:
            counter.stop()
            self._counting = False
            for key, counts in counter.totals_by_origin().items():
                self._add(key, counts)
            self._imported = set(self._packages) & set(sys.modules)

    def pytest_runtest_logreport(self) -> None:
        if self._counting:
            self._note_rules()  # Now, while a class that the test defined is still alive.

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = getattr(node, "workeroutput", {})
        if "torchrules_imported" in output:
            self._imported = {*(self._imported or ()), *output["torchrules_imported"]}
        for key, own, counts in output.get("torchrules", []):
            self._add(key, RuleCounts(**counts))
            if own:
                self._own.add(key)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output["torchrules"] = [
                (key, key in self._own, asdict(runs)) for key, runs in self._counts.items()
            ]
            output["torchrules_imported"] = sorted(self._imported or ())
        elif self._unmet() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        from torchrules.diagnostics._report.text import render_rules

        if self._show and not self._config.getoption("collectonly"):
            terminalreporter.section("torchrules coverage")
            rows = [replace(runs, name=self._label(key)) for key, runs in sorted(self._counts.items())]
            terminalreporter.write(render_rules(rows) if rows else "No rule was defined or run.\n")
        # After a collection error or Ctrl-C, the tests that would have run a rule never had their turn.
        if exitstatus != pytest.ExitCode.INTERRUPTED and (unmet := self._unmet()):
            terminalreporter.section("torchrules require", red=True)
            for complaint in unmet:
                terminalreporter.line(f"FAILED {complaint}", red=True)

    def _unmet(self) -> list[str]:
        if not self._require or self._imported is None:
            return []
        unseen = [package for package in self._packages if package not in self._imported]
        idle = [key for key in sorted(self._own) if self._counts[key].vjp == self._counts[key].jvp == 0]
        return [
            *(f"{package}: it is in torchrules_packages, but no test imported it" for package in unseen),
            *(f"{module}.{name}: its derivative never ran" for module, name in idle),
        ]

    def _label(self, key: Key) -> str:
        name = self._counts[key].name
        return name if sum(other.name == name for other in self._counts.values()) == 1 else ".".join(key)

    def _add(self, key: Key, counts: RuleCounts) -> None:
        add_counts(self._counts.setdefault(key, RuleCounts(counts.name)), counts)

    def _note_rules(self) -> None:
        from torchrules.testing._counter import known_rules

        for rule in known_rules():
            key = rule.__module__, rule.__qualname__
            if key not in self._seen and _is_current(rule):
                self._seen.add(key)
                if self._in_project(rule.__module__):
                    self._own.add(key)
                    self._add(key, RuleCounts(rule.__name__))

    def _in_project(self, module: str) -> bool:
        if self._packages:
            return any(f"{module}.".startswith(f"{package}.") for package in self._packages)
        file = getattr(sys.modules.get(module), "__file__", None)
        if file is None or module.partition(".")[0] == "torchrules":
            return False
        path = Path(file).resolve()
        sites = (Path(sysconfig.get_path(kind)).resolve() for kind in ("purelib", "platlib"))
        is_installed = any(map(path.is_relative_to, sites))  # A virtual environment may be under the rootdir.
        return path.is_relative_to(self._config.rootpath.resolve()) and not is_installed


def _is_current(rule: type) -> bool:
    """Whether the class is from the latest import of its module. Pytest may run twice in one process."""
    namespace = getattr(sys.modules.get(rule.__module__), "__dict__", {})
    for member in vars(rule).values():
        home = getattr(getattr(member, "__func__", member), "__globals__", None)
        if isinstance(home, dict) and home.get("__name__") == rule.__module__:
            return home is namespace
    return any(value is rule for value in namespace.values())
