"""Tracers: whether one is running, how an op is registered with them, and how Dynamo is told things."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch._subclasses.fake_tensor import fake_tensor_tls

_C: Any = torch._C
_FAKE = _C._TorchDispatchModeKey.FAKE
_PROXY = _C._TorchDispatchModeKey.PROXY

#: Where an op is seen before any torch.func transform has taken it apart.
BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"


def tracing() -> bool:
    """Whether ops are being recorded or faked, so that only an op of ours can run Python later."""
    return _C._get_dispatch_mode(_FAKE) is not None or _C._get_dispatch_mode(_PROXY) is not None


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    return _C._AutoDispatchBelowAutograd()  # type: ignore[no-any-return]


@contextlib.contextmanager
def autograd_restored() -> Iterator[None]:
    """Inside an op's kernel autograd is switched off. The user's code may want it for its own ends."""
    keys = _C.DispatchKey
    excluded = _C._dispatch_tls_local_exclude_set()
    for key in (
        keys.AutogradFunctionality,
        keys.AutogradOther,
        keys.AutogradNestedTensor,
        keys.ADInplaceOrView,
    ):
        excluded = excluded.remove(key)
    with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
        yield


@contextlib.contextmanager
def real_tensors_allowed() -> Iterator[None]:
    """Let traced code use a constant tensor that it captured. The tracer stores it in the graph."""
    before = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


def unread_values_ignored() -> contextlib.AbstractContextManager[Any]:
    """Dynamo wants every `.item()` to show in a node's result. Ours are traced again later, op by op."""
    mode = _C._get_dispatch_mode(_FAKE)
    if mode is None or mode.shape_env is None or _C._get_dispatch_mode(_PROXY) is not None:
        return contextlib.nullcontext()
    return mode.shape_env.ignore_fresh_unbacked_symbols()  # type: ignore[no-any-return]


def dynamo_is_tracing() -> bool:
    """Unlike `is_dynamo_compiling`, also true in the code that Dynamo runs for real on fake tensors."""
    if not tracing():
        return False
    from torch._dynamo.symbolic_convert import tls

    translator = getattr(tls, "current_tx", None)
    return translator is not None and not translator.output.should_exit


def recompile_unless(snapshot: Callable[[], Callable[[], bool]], reason: str) -> None:
    """Guard the frame that Dynamo is tracing on the test that `snapshot` returns once it is compiled."""
    from torch._dynamo.source import GlobalStateSource

    def RULE_UNCHANGED(builder: Any, guard: Any) -> None:  # Dynamo's logs show this name.
        unchanged = snapshot()
        arguments = (lambda frame: unchanged(), [reason])
        try:
            builder.guard_manager.root.add_lambda_guard(*arguments, None)
        except TypeError:  # Older versions take no stack.
            builder.guard_manager.root.add_lambda_guard(*arguments)

    add_guard(GlobalStateSource(), RULE_UNCHANGED)


def add_guard(source: Any, test: Any) -> None:
    from torch._dynamo.guards import install_guard

    install_guard(source.make_guard(test))


def graph_being_built() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def graph_may_break() -> bool:
    return not graph_being_built().root_tx.one_graph


def break_graph(what: str, why: str) -> NoReturn:
    from torch._dynamo.exc import unimplemented

    unimplemented(gb_type=what, context="torchrules", explanation=why, hints=[])


def may_lose_tangents() -> bool:
    """Whether the graph's inputs may be dual, and its backend does not just call torch's ops on them."""
    graph = graph_being_built()
    backend = getattr(graph.compiler_fn, "_torchdynamo_orig_backend", graph.compiler_fn)
    return graph.dual_level >= 0 and getattr(backend, "compiler_name", None) not in ("eager", "aot_eager")


def keep_out_of_disk_cache() -> None:
    """Have AOTAutograd trace the graph that Dynamo is building, though it has cached one like it."""
    graph_being_built().create_proxy("call_function", _uncacheable, (), {})


@torch.fx.node.has_side_effect
def _uncacheable() -> None:
    """The cache passes over any graph that calls a function it does not know."""
