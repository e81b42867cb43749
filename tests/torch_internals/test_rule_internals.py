"""What rules assume of torch's private names."""

import subprocess
import sys

import pytest
import torch
from torch import func
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from torchrules import Rule, RuleError
from torchrules._rule import self_test
from torchrules._rule.primitives import dispatch
from torchrules._torch import compiler, dynamo, eager, functorch


def test_the_stack_of_transforms():
    def inside(x):
        kinds = [transform.key() for transform in functorch.stack()]
        assert kinds == [functorch.VMAP, functorch.JVP, functorch.GRAD]
        assert (functorch.innermost().level(), functorch.level_of(x), functorch.depth()) == (3, 3, 3)
        assert functorch.vmap_settings(functorch.stack()[0]) == (2, "same")
        assert functorch.tangents_were_enabled(functorch.stack()[1])
        assert functorch.grad_was_enabled(functorch.innermost())
        assert functorch.raw(x).shape == (2,)
        assert functorch.requires_grad_anywhere(x)
        assert eager.tangent_levels(x) == [2]
        assert not eager.tangent_levels(x.detach())
        with functorch.Outside():
            assert functorch.innermost() is None
        leaked.append(x)
        return x

    leaked = []
    func.vmap(lambda x: func.jvp(func.grad(inside), (x,), (x,)), randomness="same")(torch.ones(2))
    assert functorch.level_of(leaked[0]) == -2
    assert functorch.unwrap_if_dead(leaked[0]) is not leaked[0]


def test_a_reverse_level_hides_what_it_saves_from_hooks():
    packed, three = [], torch.tensor(3.0)
    with (
        torch.autograd.graph.saved_tensors_hooks(packed.append, lambda t: t),
        functorch.ReverseLevel() as level,
    ):
        x = level.variable(three)
        assert level.tracks(x * x)
        assert not level.tracks(x.detach())
        assert torch.autograd.grad(x * x, x)[0] == 6
    assert not packed


def test_versions_storage_and_views():
    x = torch.ones(2)
    func.vmap(lambda row: row.add_(1))(x)
    x.detach().add_(1)
    assert eager.versions([x, None]) == [2, 0]
    assert eager.shares_storage(x, x.data)
    assert not eager.shares_storage(x, x.clone())
    assert eager.view_base(x[:1]) is x
    assert eager.plain(torch._efficientzerotensor(2)).numpy().tolist() == [0, 0]


def test_the_conditions_of_the_fast_path():
    def conditions():
        dual = eval(eager.IN_DUAL_LEVEL)
        return dual, eager.autocast_active(), eager.function_mode_active(), eager.jit_tracing()

    assert not any(conditions())
    with forward_ad.dual_level(), torch.autocast("cpu"), torch.device("cpu"):
        assert conditions() == (True, True, True, False)


def test_a_context_can_be_filled_in_without_its_methods():
    by_source, by_methods = (torch.autograd.function.FunctionCtx() for _ in range(2))
    x = torch.ones(2)
    by_source.to_save, by_source.materialize_grads = (x,), False
    by_methods.save_for_backward(x)
    by_methods.set_materialize_grads(False)
    assert vars(by_source) == vars(by_methods)


def test_tracers_are_recognised():
    seen = [compiler.tracing()]
    make_fx(lambda x: seen.append(compiler.tracing()))(torch.ones(1))
    real = torch.ones(2)
    with FakeTensorMode(), compiler.real_tensors_allowed():
        seen.append(compiler.tracing())
        assert (real * 2).shape == (2,)
        assert not dynamo.dynamo_is_tracing()
    assert seen == [False, True, True]


def test_the_self_test_passes_here_and_notices_a_dropped_rule(monkeypatch):
    self_test.prove_routes(Rule)
    monkeypatch.setattr(dispatch, "_under_jvp", lambda primitive, tensors, _: primitive.forward(tensors))
    with pytest.raises(RuleError, match="cannot work with torch"):
        self_test.prove_routes(Rule)


def test_a_name_that_has_moved_is_a_clear_error():
    script = "import torch, torchrules; del torch._C._functorch._unwrap_batched; torchrules.Rule"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "RuleError: torchrules cannot work with torch" in done.stderr
    assert "_unwrap_batched" in done.stderr


def test_torch_func_can_share_an_open_dual_level():
    x = torch.ones(2)
    with forward_ad.dual_level(), eager.dual_level_shared():
        assert func.jvp(torch.square, (x,), (x,))[1].tolist() == [2, 2]
    assert func.jvp(torch.square, (x,), (x,))[1].tolist() == [2, 2]
