"""Under torch.compile, runs are counted and traces are not."""

import pytest
import torch

import torchrules
from tests.plugin.rules import Classic, Modern, RoundRule, WithJvp, bypassing, each_kind
from torchrules.testing import assert_fires, assert_gradients


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@each_kind
class TestCompiled:
    @pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.frameworks)])
    def test_runs_are_counted_though_it_was_compiled_before(self, rule, backend, x):
        loss = torch.compile(lambda x: rule.apply(x * 2).sum(), backend=backend, fullgraph=True)
        loss(x).backward()
        for _ in range(2):
            with assert_fires(rule, times=3), assert_fires(rule, mode="forward", times=4):
                gradients = [torch.autograd.grad(loss(x), x)[0] for _ in range(3)]
                loss(x)
        assert gradients[0].tolist() == [2, 2, 2]

    def test_a_bypass_is_not_a_run(self, rule, x):
        loss = torch.compile(bypassing(rule), backend="aot_eager", fullgraph=True)
        with assert_fires(rule, times=0), assert_fires(rule, mode="forward", times=0):
            loss(x).backward()

    def test_a_detached_result_is_not_a_run(self, rule, x):
        loss = torch.compile(lambda x: (rule.apply(x).detach() * x).sum(), backend="aot_eager")
        with assert_fires(rule, times=0), assert_fires(rule, mode="forward", times=1):
            loss(x).backward()


@pytest.mark.parametrize("rule", [RoundRule, Modern])
def test_the_count_agrees_with_the_gradient_where_torch_may_drop_a_backward(rule, x):
    gradient = torch.compile(
        torch.func.grad(lambda x: rule.apply(x).sum()), backend="aot_eager", fullgraph=True
    )
    usual = gradient(x.detach()).tolist()
    with assert_fires(rule, mode="forward") as runs:
        assert gradient(x.detach()).tolist() == usual
    assert runs.count(rule) == (usual == [1, 1, 1])


def test_a_function_that_breaks_the_graph_is_counted_once(x):
    loss = torch.compile(lambda x: WithJvp.apply(x * 2).sum(), backend="aot_eager")
    with assert_fires(WithJvp, times=2), assert_fires(WithJvp, mode="forward", times=2):
        loss(x).backward()
        loss(x).backward()


@pytest.mark.parametrize("rule", [RoundRule, Modern])
def test_compiled_vmap(rule, x):
    with assert_fires(rule, mode="vmap", times=1):
        torch.compile(torch.vmap(lambda x: rule.apply(x)), backend="aot_eager", fullgraph=True)(x.detach())


def test_nothing_stays_patched_even_after_an_exception(x):
    function = torch.autograd.Function
    owners = [Classic, *function.__mro__, type(function), torch.autograd, torch.nn.Module, torch.Tensor]
    loss = torch.compile(lambda x: Classic.apply(x).sum(), backend="eager")
    loss(x)
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(KeyError), assert_fires(Classic), assert_gradients(x):
        loss(x)
        raise KeyError
    assert [dict(vars(owner)) for owner in owners] == before
    assert not torch.overrides.has_torch_function((x,))


def test_what_cannot_be_counted_is_an_error_and_never_a_pass(x):
    @torch.compiler.allow_in_graph
    class Hidden(Classic):
        pass

    loss = torch.compile(lambda x: Hidden.apply(x).sum(), backend="aot_eager")
    loss(x)
    with pytest.raises(AssertionError, match="cannot be counted"), assert_fires(Hidden, times=0):
        loss(x).backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_function_counts_when_it_runs_as_a_rule(compiled, x):
    rule = torchrules.from_function(Classic)
    loss = torch.compile(lambda x: rule.apply(x).sum(), backend="aot_eager", disable=not compiled)
    with assert_fires(Classic, rule, times=2), assert_fires(Classic, rule, mode="forward", times=2):
        loss(x).backward()
        loss(x).backward()


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, scale):
        return a * scale, b * scale, a.argmax()

    @staticmethod
    def backward(ctx, first, second, _):
        return first * 2, torch.ones_like(second), None


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.frameworks)])
def test_compiled_counts_and_gradients_are_the_eager_ones(backend, x):
    def loss(x):
        a, b, _ = Pair.apply(x.detach(), x, 2)
        return (a + b + Classic.apply(x) + Classic.apply(x)).sum()

    def observe(function):
        with assert_fires(Pair, Classic) as runs:
            function(x)
            (gradient,) = torch.autograd.grad(function(x), x)
        return gradient.tolist(), [
            runs.count(rule, mode) for rule in (Pair, Classic) for mode in ("forward", "vjp")
        ]

    assert (
        observe(torch.compile(loss, backend=backend, fullgraph=True))
        == observe(loss)
        == ([3] * 3, [2, 1, 4, 2])
    )


@each_kind
@pytest.mark.parametrize("times", [None, 0])
def test_a_compiled_backward_from_before_the_block_is_not_taken_for_no_run(rule, times, x):
    loss = torch.compile(lambda x: rule.apply(x).sum(), backend="aot_eager", fullgraph=True)(x)
    with pytest.raises(AssertionError, match="cannot be counted"), assert_fires(rule, times=times):
        loss.backward()
