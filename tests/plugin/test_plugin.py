"""The plugin, from outside."""

import sys
import textwrap

import pytest
import torch

from tests.cli.runner import CUT_CODE, CUT_LINE, MODEL, ROOT

LIBRARY = """
    import torch
    from torchrules import Rule

    class Double(Rule):
        def forward(x):
            return 2 * x

        def partials(x):
            return 2

    class Plain(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    def use(rule):
        rule.apply(torch.ones(2, requires_grad=True)).sum().backward()
"""


@pytest.fixture
def project(pytester, monkeypatch):
    def forget_the_project(_):
        for name in ("library", "net", "test_it"):
            sys.modules.pop(name, None)

    # Pytester would forget every module that a run imports, and torch's cannot be loaded twice.
    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", forget_the_project)
    torch.compiler.reset()
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    pytester.makepyfile(library=LIBRARY)

    def run(tests, *options):
        pytester.makepyfile(test_it="import pytest\nfrom library import *\n" + textwrap.dedent(tests))
        return pytester.runpytest("--strict-markers", *options)

    return run


def test_unused_it_does_not_import_torch(pytester):
    pytester.makepyfile("""
        import sys

        def test_light(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("torchrules")
            assert not {"torch", "rich", "torchrules.diagnostics"} & set(sys.modules)
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_fixture(project):
    result = project("""
        def test_counts(rules):
            use(Double), use(Double), use(Plain)
            assert (rules.count(Double, "vjp"), rules.count(Double, "jvp"), rules.count(Plain)) == (2, 0, 1)
            rules.assert_fired(Double, Plain)

        def test_compiled(rules):
            loss = torch.compile(lambda x: Plain.apply(Double.apply(x)).sum(), backend="aot_eager")
            for _ in range(3):
                loss(torch.ones(2, requires_grad=True)).backward()
            rules.assert_fired(Double, Plain, times=3)

        def test_starts_from_nothing(rules):
            rules.assert_fired(Double)
    """)
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["E*AssertionError: Double's derivative did not run."])
    result.stdout.no_fnmatch_line("*_fires.py*")


def test_marker(project):
    result = project("""
        @pytest.mark.fires(rule=Double)
        @pytest.mark.fires(rule=Plain, mode="forward", times=2)
        @pytest.mark.parametrize("used", [[Double, Plain, Plain], [Plain, Plain], [Double, Plain]])
        def test_stacked(used):
            for rule in used:
                use(rule)

        @pytest.mark.fires(rule=Double)
        class TestClass:
            def test_own_failure_comes_first(self):
                raise KeyError("mine")

            def test_skipped(self):
                pytest.skip()

        @pytest.mark.fires
        def test_no_rule():
            pass
    """)
    result.assert_outcomes(passed=1, failed=4, skipped=1)
    expected = ["Double's derivative did not", "Plain's forward ran 1 time", "KeyError", "needs a rule"]
    result.stdout.fnmatch_lines([f"*{text}*" for text in expected])


@pytest.mark.parametrize("rule", ["Plain", "Double"])
def test_a_marker_without_its_keyword_cannot_lose_the_test(project, rule):
    project(f"@pytest.mark.fires({rule})\ndef test_it(): pass", "-W", "ignore").assert_outcomes(errors=1)


DOCTORED = """
    from net import Net, train

    def test_healthy():
        train(Net(cut=False))

    def test_no_backward():
        Double.apply(torch.ones(1))

    def test_broken():
        train(Net(cut=True))
"""


def test_doctor(project, pytester):
    pytester.makepyfile(net=MODEL)
    project(DOCTORED).assert_outcomes(passed=3)
    result = project(DOCTORED, "--torchrules-doctor")
    result.assert_outcomes(passed=2, failed=1)
    assert f"error[{CUT_CODE}]" in result.stdout.str() and f"--> net.py:{CUT_LINE}" in result.stdout.str()

    result = project(DOCTORED + "        assert False", "--torchrules-doctor")
    result.stdout.fnmatch_lines(["E*assert False", "*torchrules doctor*", f"*--> net.py:{CUT_LINE}"])


def test_doctor_settings(project, pytester):
    pytester.makepyfile(net=MODEL)
    enabled = "[tool.pytest.ini_options]\ntorchrules_doctor = true\n[tool.torchrules]\n"
    pytester.makepyprojecttoml(enabled)
    project(DOCTORED).assert_outcomes(passed=2, failed=1)
    pytester.makepyprojecttoml(f"{enabled}ignore = ['{CUT_CODE}']")
    project(DOCTORED).assert_outcomes(passed=3)
    pytester.makepyprojecttoml(f"{enabled}ingore = []")
    assert project(DOCTORED).ret == pytest.ExitCode.USAGE_ERROR


COVERED = """
    @pytest.mark.parametrize("repeat", range(4))
    def test_it(repeat):
        use(Double)
        Plain.apply(torch.ones(1))
"""


@pytest.mark.parametrize("workers", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_coverage_and_require(project, workers):
    result = project(
        COVERED, "--torchrules-coverage", "--torchrules-require", "--torchrules-doctor", *workers
    )
    result.assert_outcomes(passed=4)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.re_match_lines(
        [
            "rule +forward +vjp +jvp +vmap",
            "Double +4 +4 +0 +0",
            "Plain +4 +0 +0 +0",
            "FAILED .*Plain: its deriv",
        ]
    )
    result.stdout.no_fnmatch_line("FAILED*Double*")


def test_coverage_alone_fails_nothing(project, pytester):
    pytester.makeini("[pytest]\ntorchrules_coverage = true")
    result = project("def test_nothing(): pass")
    assert result.ret == pytest.ExitCode.OK
    result.stdout.re_match_lines(["Double +0 +0 +0 +0"])


def test_require_is_met_by_a_derivative_in_any_test_compiled_or_not(project):
    tests = """
        def test_compiled():
            compiled = torch.compile(lambda x: Plain.apply(x), backend="eager")
            compiled(torch.ones(1, requires_grad=True)).backward()

        def test_forward_mode():
            torch.func.jvp(Double.apply, (torch.ones(1),), (torch.ones(1),))
    """
    assert project(tests, "--torchrules-require").ret == pytest.ExitCode.OK
    assert project(tests, "--torchrules-require", "--collect-only").ret == pytest.ExitCode.OK


def test_require_asks_only_for_the_named_packages(project, pytester):
    tests = "class Scratch(Plain): pass\ndef test_it(): use(Double), use(Plain)"
    assert project(tests, "--torchrules-require").ret == pytest.ExitCode.TESTS_FAILED
    pytester.makeini("[pytest]\ntorchrules_require = true\ntorchrules_packages = library")
    assert project(tests).ret == pytest.ExitCode.OK


@pytest.mark.parametrize(
    "test",
    [
        "class Heir(Plain): pass\ndef test_it(): use(Double), use(Heir)",
        "Wrapped = torchrules.from_function(Plain)\ndef test_it(): use(Double), use(Wrapped)",
        "class Auto(Rule):\n derivative = 'autograd'\n def forward(x): return x * x\n"
        "def test_it(): use(Double), use(Plain), use(Auto)",
        "def test_it(): use(Plain), torchrules.testing.check(Double, torch.ones(2))",
    ],
    ids=["base-class", "from-function", "by-autograd", "check"],
)
def test_require_knows_the_indirect_ways_to_run_a_derivative(project, test):
    assert project(f"import torchrules.testing\n{test}", "--torchrules-require").ret == pytest.ExitCode.OK


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_misspelt_package_cannot_satisfy_require(project, workers):
    options = "--torchrules-require", "-o", "torchrules_packages=library libary", "-n", workers
    result = project("def test_it(): use(Double), use(Plain)", *options)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    failed = [line for line in result.outlines if line.startswith("FAILED")]
    assert failed == ["FAILED libary: it is in torchrules_packages, but no test imported it"]


def test_require_blames_no_rule_for_a_collection_error(project):
    result = project("1 / 0", "--torchrules-require")
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.stdout.no_fnmatch_line("*never ran*")


def test_the_doctor_fails_a_test_that_never_clears_its_gradients(project):
    tests = """
        def test_training():
            weight = torch.ones(2, requires_grad=True)
            optimizer = torch.optim.SGD([weight], lr=0.1)
            for _ in range(3):
                weight.square().sum().backward()
                optimizer.step()
    """
    result = project(tests, "--torchrules-doctor")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*gradients-not-cleared*"])
