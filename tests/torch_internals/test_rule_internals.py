"""What rules assume of torch's private names."""

import contextlib
import subprocess
import sys

import pytest
import torch
from torch import func
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from torchrules import Rule, RuleError
from torchrules._rule import self_test
from torchrules._rule.primitives import dispatch
from torchrules._torch import (
    compiler,
    dispatcher,
    dynamo,
    eager,
    functorch,
    op_schemas,
    replays,
    saved_hooks,
    torchscript,
)
from torchrules._torch.eager import copy_on_write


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
    assert eager.storage_id(x.data) == eager.storage_id(x) != eager.storage_id(x.clone())
    with pytest.raises(NotImplementedError):
        eager.storage_id(x.to_sparse())
    assert not functorch.is_transforming()
    assert torch.vmap(lambda x: x + functorch.is_transforming())(torch.zeros(1)) == 1
    assert eager.view_base(x[:1]) is x
    assert eager.plain(torch._efficientzerotensor(2)).numpy().tolist() == [0, 0]


def test_the_conditions_of_the_fast_path():
    def conditions():
        dual = eval(eager.IN_DUAL_LEVEL)
        return dual, eager.autocast_active(), eager.function_mode_active(), eager.jit_tracing()

    assert not any(conditions())
    with forward_ad.dual_level(), torch.autocast("cpu"), torch.device("cpu"):
        assert conditions() == (True, True, True, False)


def test_whether_subclasses_dispatch():
    assert eager.subclasses_dispatch()
    with torch._C.DisableTorchFunctionSubclass():
        assert not eager.subclasses_dispatch()
        with eager.subclasses_dispatching():
            assert eager.subclasses_dispatch()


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


def test_an_open_dual_level_shows_though_python_was_not_told():
    assert not eager.has_dual_level()
    level = torch._C._enter_dual_level()
    try:
        assert eager.has_dual_level() and not eager.in_dual_level()
    finally:
        torch._C._exit_dual_level(level=level)


def test_which_levels_record_an_op():
    def inside(x):
        seen.append([eager.is_recording(level, False) for level in (0, 1)])
        return x.sum()

    seen = []
    func.grad(inside)(torch.ones(1))
    torch.no_grad()(func.grad(inside))(torch.ones(1))
    assert seen == [[True, True], [False, True]]


def test_wrappers_have_no_storage_and_hide_their_history():
    x, seen = torch.ones(2, requires_grad=True), []
    func.vmap(lambda row: seen.append(eager.has_storage(row)) or row)(x)
    y = x * 1
    y.register_hook(
        lambda grad: seen.append((eager.has_storage(grad), functorch.requires_grad_anywhere(grad)))
    )
    torch.autograd.grad(y * x, x, torch.eye(2), is_grads_batched=True, create_graph=True)
    assert eager.has_storage(x) and seen == [False, (False, True)]


def test_hooks_can_be_set_aside():
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda grad: 2 * grad)
    x.register_post_accumulate_grad_hook(lambda x: x.grad.zero_() and None)
    for table in eager.hook_tables(x):
        table.clear()
    x.sum().backward()
    assert x.grad == 1


def test_composites_are_seen_whole_and_can_be_opened():
    seen = []

    def record(op, args, kwargs):
        seen.append(op)
        return op(*args, **kwargs)

    x, aten = torch.ones(2, 2), torch.ops.aten
    with dispatcher.composites_whole(), dispatcher.Dispatched(record):
        x.softmax(0)
        dispatcher.inside_of(aten.softmax.int)(x, 0)
        torch.add(x, x, alpha=x.new_ones(()))
    assert seen[:2] == [aten.softmax.int, aten._softmax.default] and any(map(dispatcher.reads_a_number, seen))
    assert dispatcher.inside_of(aten._softmax.default) is None
    masked = torch.tensor([[0, 1.0], [-torch.inf, -torch.inf]])
    assert torch.equal(
        dispatcher.inside_of(aten._safe_softmax.default)(masked, 1), aten._safe_softmax(masked, 1)
    )


@pytest.mark.filterwarnings("ignore")
def test_an_op_without_a_formula_is_told_by_its_node():
    with torch.library._scoped_library("torchrules_tests", "FRAGMENT") as library:
        library.define("copy(Tensor x) -> Tensor")
        library.impl("copy", lambda x: x.detach().clone(), "CPU")
        x = torch.ones(1, requires_grad=True)
        assert dispatcher.lacks_derivative([torch.ops.torchrules_tests.copy(x)])
    assert not dispatcher.lacks_derivative([x.clone()])


def test_what_the_registry_says_of_ops():
    aten = torch.ops.aten
    assert [op_schemas.may_draw(op) for op in (aten.dropout, aten.rand_like, aten.sin)] == [True, True, False]
    assert op_schemas.has_tensors(aten.sin) and not op_schemas.has_tensors(aten.manual_seed)
    assert op_schemas.is_aten(aten.sin.default) and not op_schemas.is_aten(torch.ops.prims.sin)


def test_the_compiler_is_told_from_other_tracers():
    def note(x):
        with compiler.off_the_record():
            torch.rand(3)
        seen.add((compiler.compiling(), compiler.recording_for_others()))
        return x + 1

    seen = set()
    assert "rand" not in make_fx(note)(torch.ones(1)).code and seen == {(False, True)}
    seen.clear()
    torch.compiler.reset()
    torch.compiler.allow_in_graph(note)
    torch.compile(lambda x: note(x), backend="aot_eager")(torch.ones(1))
    assert seen == {(True, False)}


def test_autograd_can_be_restored_inside_a_kernel():
    x = torch.ones(1, requires_grad=True)
    with compiler.below_autograd():
        assert not (x * 2).requires_grad
        with compiler.dispatch_restored():
            assert (x * 2).requires_grad and not eager.autocast_active()


def test_a_backward_pass_says_whether_it_retains_the_graph():
    seen, y = [], torch.ones((), requires_grad=True).exp()
    y.register_hook(lambda _: seen.append(eager.graph_is_retained()))
    y.backward(retain_graph=True)
    y.backward()
    assert [*seen, eager.graph_is_retained()] == [True, False, True]


def test_a_lazy_copy_shares_memory_until_it_is_written_to():
    x = torch.ones(2, requires_grad=True) * 1
    copy = copy_on_write(x.detach(), x)
    assert torch._C._data_address(copy) == torch._C._data_address(x) and not eager.shares_storage(copy, x)
    assert copy.add_(1).tolist() == [2, 2] and x.tolist() == [1, 1]


def test_a_tracers_decompositions_are_seen():
    seen, sin = [], torch.ops.aten.sin.default
    for table in ({}, {sin: torch.cos}):
        make_fx(lambda x: seen.append(compiler.is_decomposed(sin)) or x, table)(torch.ones(1))
    assert [*seen, compiler.is_decomposed(sin)] == [False, True, False]


def test_a_fake_tensor_leads_to_its_real_one_and_a_fake_kernel_to_new_sizes():
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    real = torch.nn.Parameter(torch.ones(2))
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        fake = mode.from_tensor(real)
        assert compiler.real_behind(fake) is real and not compiler.assigned_attributes(fake)
        with compiler.like_a_fake_kernel(torch.ops.aten.sin.default):
            assert len(compiler.unknowns_in([torch.library.get_ctx().new_dynamic_size(), 3])) == 1


def test_a_checkpoint_is_told_from_other_saved_tensor_hooks():
    seen = []

    def block(x):
        seen.append(saved_hooks.is_checkpointing())
        return x.sin()

    x = torch.ones((), requires_grad=True)
    checkpoint(block, x, use_reentrant=False).backward()
    with torch.autograd.graph.save_on_cpu():
        block(x)
    block(x)
    assert seen == [True, True, False, False]


def test_the_engine_gives_gradients_without_accumulating_them():
    x, unused = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    found = eager.gradients_of(x * 3, torch.tensor([1.0, 2.0]), (x, unused))
    assert (found[0].tolist(), found[1], x.grad) == ([3, 6], None, None)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_can_be_found_and_its_recomputation_surrounded(reentrant):
    entered = []

    def block(x):
        if not entered and replays.backward_pass() == -1:
            (site,) = replays.open_checkpoints()
            replays.recompute_within(site, lambda: contextlib.nullcontext(entered.append(True)))
        return x.sin().sin()

    checkpoint(block, torch.ones(2, requires_grad=True), use_reentrant=reentrant).sum().backward()
    assert entered == [True]


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("x.cos() * float(x.dim())", None),
        ("x.detach()", "detach"),
        ("x.data", "data"),
        ("x * float(x)", "item"),
    ],
)
def test_the_ops_by_which_torchscript_detaches(body, name):
    assert torchscript.detaching_op(torch.jit.CompilationUnit(f"def f(x):\n    return {body}\n").f) == name


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot script a function")
def test_no_grad_in_torchscript():
    def f(x):
        with torch.no_grad():
            y = x.cos()
        return y

    assert torchscript.detaching_op(torch.jit.script(f)) == "no_grad"


@pytest.mark.parametrize("fails", [False, True])
def test_an_action_follows_a_backward_pass_however_that_ends(fails):
    events, x = [], torch.ones((), requires_grad=True)
    middle = x * 2
    middle.register_hook(lambda grad: eager.after_backward_pass(lambda: events.append("after")))
    x.register_hook(lambda grad: events.append("during") or grad / (1 // (not fails)))
    with contextlib.suppress(ZeroDivisionError):
        middle.backward()
    assert events == ["during", "after"]


def test_an_object_can_be_made_to_stand_for_another_tensor():
    x = torch.ones(2, requires_grad=True)
    held = torch.zeros(2)
    address, moved = held.data_ptr(), eager.moved_out_of(held)
    eager.swap_contents(held, moved + x)
    assert (moved.data_ptr(), held.tolist()) == (address, [1, 1])
    assert torch.autograd.grad(held.sum(), x)[0].tolist() == [1, 1]


def test_wrappers_that_outlive_their_transforms():
    left = []
    func.grad(func.grad(lambda x: left.append(x * x) or x * x))(torch.tensor(2.0))
    func.vmap(lambda x: left.append((x, functorch.escaped_its_vmap(x))) or x)(torch.ones(2))
    assert [functorch.level_of(each) for each in functorch.layers(left[0])] == [-2, -2, -1]
    assert functorch.without_dead_wrappers(left[0]).tolist() == 4
    assert (left[1][1], functorch.escaped_its_vmap(left[1][0])) == (False, True)


def test_a_vmap_can_be_made_to_share_its_draws_for_a_block():
    def noisy(x):
        with functorch.same_draws():
            noise = torch.rand_like(x)
        with pytest.raises(RuntimeError, match="randomness"):
            torch.rand_like(x)
        return (x * noise).sum()

    rows = torch.func.vmap(torch.func.grad(noisy))(torch.ones(2, 3))
    assert torch.equal(rows[0], rows[1]) and rows.unique().numel() == 3
