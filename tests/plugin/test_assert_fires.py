import asyncio
import threading
import unittest

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.plugin.rules import Classic, Modern, RoundRule, WithJvp, bypassing, each_kind
from torchrules.testing import assert_fires


@each_kind
def test_counts_runs_through_an_earlier_alias(rule, x):
    alias = rule.apply
    alias(x).sum().backward()
    with assert_fires(rule, times=2), assert_fires(rule, mode="forward", times=3):
        alias(alias(x)).sum().backward()
        alias(x)


@each_kind
def test_a_forward_alone_is_not_enough(rule, x):
    with pytest.raises(AssertionError) as failure, assert_fires(rule):
        (rule.apply(x).detach() + x).sum().backward()
    message = str(failure.value)
    assert message.startswith(f"{rule.__name__}'s derivative did not run.")
    assert "rule.apply(x).detach()" in message and "test_assert_fires.py:" in message
    assert message.splitlines()[-1].split() == [rule.__name__, "1", "0", "0", "0"]


@each_kind
def test_a_bypass_is_explained_with_its_line(rule, x):
    with pytest.raises(AssertionError, match=r"(?s)rules\.py:\d+.*rule\.forward"), assert_fires(rule):
        bypassing(rule)(x).backward()


def test_every_rule_must_fire(x):
    with pytest.raises(AssertionError, match=r"^Modern's derivative"), assert_fires(Classic, Modern):
        Classic.apply(x).sum().backward()


@pytest.mark.parametrize(("times", "complaint"), [(0, "ran 1 time; expected 0"), (2, "expected 2 times")])
def test_times_is_exact(times, complaint, x):
    with pytest.raises(AssertionError, match=complaint), assert_fires(Classic, times=times):
        Classic.apply(x).sum().backward()


@pytest.mark.parametrize("rule", [RoundRule, WithJvp])
def test_modes(rule, x):
    with assert_fires(rule), assert_fires(rule, mode="jvp", times=1), assert_fires(rule, mode="vjp", times=0):
        torch.func.jvp(rule.apply, (x,), (x,))
    with assert_fires(rule, mode="vmap", times=1), assert_fires(rule, times=0):
        torch.vmap(rule.apply)(x)


def test_a_rules_function_stands_for_the_rule(x):
    with assert_fires(RoundRule.function, times=1):
        RoundRule.apply(x).sum().backward()


@each_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(rule, reentrant, x):
    with assert_fires(rule, times=1), assert_fires(rule, mode="forward", times=2):
        checkpoint(lambda x: rule.apply(x).sin(), x, use_reentrant=reentrant).sum().backward()


@each_kind
def test_backward_in_another_thread_of_a_graph_made_earlier(rule, x):
    thread = threading.Thread(target=rule.apply(x).sum().backward)
    with assert_fires(rule, times=1):
        thread.start()
        thread.join()


def test_a_decorator_counts_each_call_afresh(x):
    @assert_fires(Classic, times=1)
    def step(backward):
        loss = Classic.apply(x).sum()
        return loss.backward() or "done" if backward else None

    assert [step(True), step(True)] == ["done", "done"]
    with pytest.raises(AssertionError):
        step(False)


def test_a_coroutine_is_checked_as_it_runs(x):
    @assert_fires(Classic)
    async def step():
        await asyncio.sleep(0)
        Classic.apply(x).sum().backward()

    asyncio.run(step())


def test_under_unittest(x):
    class Case(unittest.TestCase):
        @assert_fires(Classic)
        def test_good(self):
            Classic.apply(x).sum().backward()

        @assert_fires(Classic)
        def test_bad(self):
            Classic.apply(x)

    result = unittest.defaultTestLoader.loadTestsFromTestCase(Case).run(unittest.TestResult())
    ((test, explanation),) = result.failures
    assert (result.testsRun, result.errors) == (2, [])
    assert test.id().endswith("test_bad") and "Classic's derivative did not run" in explanation


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda: assert_fires(), "at least one"),
        (lambda: assert_fires(Classic.apply), "pass Classic itself"),
        (lambda: assert_fires(torch.nn.ReLU), "ReLU"),
        (lambda: assert_fires(Classic, mode="backward"), "'vjp'"),
        (lambda: assert_fires(Classic, times=-1), "0 or more"),
        (lambda: assert_fires(Classic)(unittest.TestCase), "would not be checked"),
    ],
)
def test_misuse(misuse, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        misuse()


@each_kind
@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        ({"times": 2}, "ran 1 time; expected 2"),
        ({"mode": "forward", "times": 2}, "ran 1 time; expected 2"),
        ({"mode": "jvp"}, "only under forward mode"),
        ({"mode": "vmap"}, "only under torch.func.vmap"),
    ],
)
def test_a_backward_that_ran_is_not_said_to_be_missing(rule, wanted, said, x):
    with pytest.raises(AssertionError, match=said) as failure, assert_fires(rule, **wanted):
        rule.apply(x).sum().backward()
    assert "help:" not in str(failure.value)


@each_kind
@pytest.mark.parametrize("mode", [None, "forward"])
def test_the_run_that_was_bypassed_is_named_among_good_ones(rule, mode, x):
    with (
        pytest.raises(AssertionError, match="forward-called-directly"),
        assert_fires(rule, mode=mode, times=2),
    ):
        bypassing(rule)(rule.apply(x)).backward()


def test_a_failure_says_that_a_subclass_ran_instead(x):
    with pytest.raises(AssertionError, match="runs of WithJvp do not count"), assert_fires(Modern):
        WithJvp.apply(x).sum().backward()


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [("vjp", "write mode='vjp'"), ([Classic], "each as an argument"), (RoundRule.apply, "pass the class")],
)
def test_a_common_mistake_is_told_its_fix(mistake, advice):
    with pytest.raises(TypeError, match=advice):
        assert_fires(RoundRule, mistake)


def test_an_async_generator_would_not_be_checked():
    async def steps():
        yield

    with pytest.raises(TypeError, match="would not be checked"):
        assert_fires(RoundRule)(steps)
