"""The private torch names behind structures, `override` and `from_function`."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint

from torchrules._structures.layout import Constant
from torchrules._torch import (
    containers,
    function_context,
    op_schemas,
    reflection,
    replays,
    saved_hooks,
    sharding,
)
from torchrules._torch.frames import traced_whole_or_not_at_all


def test_a_module_keeps_its_members_and_compiled_call_where_we_look():
    norm = nn.Sequential(nn.BatchNorm1d(1))
    held = {
        step: [*vars(norm)[table], *vars(norm[0])[table]] for table, step in containers.MEMBER_TABLES.items()
    }
    assert (held["module"], held["parameter"][0], held["buffer"][0]) == (["0"], "weight", "running_mean")
    norm.compile(backend="eager")
    assert containers.COMPILED_CALL in vars(norm)
    assert containers.is_compiled_module(type(torch.compile(norm, backend="eager")))
    assert not containers.is_compiled_module(nn.Linear)


def test_the_registry_of_containers():
    maxima = torch.ones(1, 1).max(0)
    children, context = containers.split_registered(maxima)
    assert containers.is_registered(type(maxima))
    assert containers.join_registered(type(maxima), children, context) == maxima
    assert containers.registered_names({"a": 1}) == ["a"]


def test_saved_tensor_hooks_are_set_aside_and_restored():
    packed, x = [], torch.ones(1, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: x):
        with saved_hooks.set_aside() as hooks:
            x.sin()
        assert (len(hooks), packed) == (1, [])
        x.sin()
    assert len(packed) == 1


def describe(constant, tensor):
    return constant.value, tuple(tensor.shape)


def test_evaluate_runs_while_tracing_and_guards_on_numbers():
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend="eager")
    def scaled(x, factor):
        value, shape = reflection.untraced(describe, Constant("float", factor), x)
        return x * value * shape[0]

    assert [scaled(torch.ones(2), factor)[0] for factor in (1.0, 2.0, 3.0)] == [2, 4, 6]


def test_a_function_can_be_kept_from_being_compiled_alone():
    @traced_whole_or_not_at_all
    def broken(x):
        torch._dynamo.graph_break()
        return x.sin()

    counter = CompileCounter()
    torch.compile(lambda x: broken(x), backend=counter)(torch.ones(1))
    assert counter.op_count == 0


def test_schemas():
    (signature,) = op_schemas.signatures(torch.ops.aten.add.Tensor)
    required = op_schemas.REQUIRED
    assert signature == (
        ("input", "tensor", required, False),
        ("other", "tensor", required, False),
        ("alpha", "number", 1, True),
    )
    assert op_schemas.changes_view_in_place(op_schemas.aten_packet("t_"))
    assert not op_schemas.changes_view_in_place(op_schemas.aten_packet("add_"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_found_and_replayed_under_a_mode_that_does_not_stay(reentrant):
    seen = []

    def block(x):
        seen.append((len(replays.active_modes()), replays.backward_pass() != -1))
        if len(seen) == 1:
            (site,) = replays.open_sites()
            replays.replay_under(site, BaseTorchFunctionMode)
        return x.sin()

    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda grad: seen.append(len(replays.active_modes())))
    replays.note_new_nodes()
    with BaseTorchFunctionMode():
        out = checkpoint(block, x * 1, use_reentrant=reentrant)
        assert replays.open_sites() == []
    out.backward()
    assert seen == [(1, False), (1, True), 0]


def test_a_running_compiled_graph_is_recognised():
    seen = []

    def compiler(graph, inputs):
        return lambda *args: (
            seen.append(any(map(replays.runs_compiled_graph, replays.frames()))),
            graph(*args),
        )[1]

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=compiler)
    torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(1))
    assert (seen, any(map(replays.runs_compiled_graph, replays.frames()))) == ([True], False)


def test_a_context_records_what_a_function_tells_it():
    ctx, x = function_context.Context([True]), torch.ones(1)
    ctx.save_for_backward(x, None)
    ctx.save_for_forward(x)
    ctx.mark_dirty(x)
    ctx.mark_non_differentiable(x)
    ctx.set_materialize_grads(False)
    assert ctx.saved_tensors == (x, None)
    assert ctx.saved_for_forward == ctx.dirty_tensors == ctx.non_differentiable == (x,)
    assert not ctx.materialize_grads


def test_torchs_private_packages_are_recognised():
    assert containers.is_dynamos(torch.compile(lambda x: x, backend="eager").__globals__["__name__"])
    assert not containers.is_dynamos(torch.nn.functional.relu.__module__)
    assert sharding.is_distributed_binding(torch.distributed.ReduceOp)
    assert sharding.is_distributed_binding(torch._C._distributed_c10d.Reducer)
    assert not sharding.is_distributed_binding(torch.Generator)


def test_an_export_hands_out_proxies_of_a_model_that_shares_a_module():
    seen = []

    class Model(nn.Module):
        def forward(self, x):
            seen.append(self.first)
            return self.first(x)

    model = Model()
    model.first = model.second = nn.Linear(1, 1)
    torch.export.export(model, (torch.ones(1),))
    assert seen[0] is not model.first
    assert containers.without_proxy(seen[0]) is containers.without_proxy(model.first) is model.first


def test_a_global_hook_gets_keywords_and_leaves_no_trace():
    norm, x, calls = nn.Sequential(nn.BatchNorm1d(1)), torch.ones(2, 1), []
    with containers.after_module_calls(lambda *call: calls.append(call)):
        out = norm(input=x)
    assert calls[-1] == (norm, (), {"input": x}, out)
    assert not nn.modules.module._global_forward_hooks_with_kwargs
    parameters, others = containers.members_of(norm)
    assert list(map(id, parameters)) == list(map(id, norm.parameters()))
    assert {*map(id, norm.buffers()), id(norm[0].eps)} <= set(map(id, others))
