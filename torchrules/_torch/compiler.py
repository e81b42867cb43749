"""Tracers: whether one is running, and how an op of ours behaves under one."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._guards import CompileContext
from torch._library.fake_impl import FakeImplCtx, set_ctx_getter
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, fake_tensor_tls, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor, disable_functional_mode
from torch.utils import _python_dispatch
from torch.utils.checkpoint import CheckpointPolicy

from torchrules._torch import checked
from torchrules._torch.functorch import innermost

_C: Any = torch._C
_FAKE = _C._TorchDispatchModeKey.FAKE
_PROXY = _C._TorchDispatchModeKey.PROXY
_PRE_DISPATCH = _C.DispatchKey.PreDispatch
#: The autocast keys are neighbours, and not all of them have a name in Python.
_AUTOCAST = (
    _C._dispatch_keyset_full_after(_C.DispatchKey.FuncTorchBatched)
    - _C._dispatch_keyset_full_after(_C.DispatchKey.AutocastCPU)
).add(_C.DispatchKey.AutocastCPU)

#: Where an op is seen before any torch.func transform has taken it apart.
BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"


def tracing() -> bool:
    """Whether ops are being recorded or faked, so that only an op of ours can run Python later."""
    if not (dispatch_modes() or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)):
        return False
    return _C._get_dispatch_mode(_FAKE) is not None or _recording()


def _recording() -> bool:
    return _C._get_dispatch_mode(_PROXY) is not None or (
        _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        and torch._ops._get_dispatch_mode_pre_dispatch(_PROXY) is not None
    )


#: Zero unless a tracer, or some other dispatch mode, is running.
dispatch_modes = _C._len_torch_dispatch_stack


#: A context without the dispatch modes. A selective checkpoint's must see the same ops in both of its runs.
modes_set_aside: Callable[[], contextlib.AbstractContextManager[Any]] = (
    _python_dispatch._disable_current_modes
)


def compiling() -> bool:
    """Whether the tracer that is running is torch.compile's, as opposed to `make_fx` or a bare fake mode."""
    return tracing() and CompileContext.try_get() is not None and not torch.compiler.is_exporting()


def notes_on_compilation() -> dict[Any, Any]:
    """A dict that lasts for the compilation of one frame, through Dynamo and its backend."""
    return vars(CompileContext.get()).setdefault("torchrules", {})  # type: ignore[no-any-return]


def recording_for_others() -> bool:
    """Whether `make_fx` is building a graph that nobody will differentiate for us."""
    return _recording() and not (compiling() or torch.compiler.is_exporting())


@contextlib.contextmanager
def never_recomputed() -> Iterator[None]:
    """Have a compiled backward save what the block's ops give, even in a checkpoint."""
    mode = _C._get_dispatch_mode(_PROXY)
    count = len(mode.tracer.graph.nodes) if mode else 0
    yield
    for node in list(mode.tracer.graph.nodes)[count:] if mode else ():
        if node.op == "call_function" and "recompute" in node.meta:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def when_recorded(action: Callable[[set[int]], None]) -> bool:
    """Call `action` with the ids of a graph's constants once it is recorded, so that what it raises ends the trace.

    The last to be given runs first. Returns whether there is a graph.
    """
    mode = _C._get_dispatch_mode(_PROXY) or torch._ops._get_dispatch_mode_pre_dispatch(_PROXY)
    if mode is None:
        return False
    graph, constants = mode.tracer.graph, mode.tracer.tensor_attrs
    if "torchrules" not in vars(graph):
        actions: list[Callable[[set[int]], None]] = vars(graph).setdefault("torchrules", [])

        def extended(earlier: Any) -> Callable[[list[str]], list[str]]:
            def transform(body: list[str]) -> list[str]:
                while actions:
                    actions.pop()(set(map(id, constants)))
                return earlier(body) if earlier else body

            return transform

        graph.on_generate_code(extended)
    vars(graph)["torchrules"].append(action)
    return True


def is_decomposed(op: Any) -> bool:
    """Whether the tracer that is running has been given a decomposition of this op."""
    with checked():
        from torch.fx.experimental import proxy_tensor

    mode = _C._get_dispatch_mode(_PROXY)
    table = getattr(proxy_tensor, "CURRENT_DECOMPOSITION_TABLE", None)  # Newer versions keep it on the mode.
    return mode is not None and op in (table or getattr(mode, "decomposition_table", ()))


@contextlib.contextmanager
def off_the_record() -> Iterator[None]:
    """Run ops on fake tensors, leaving no trace in the graph that is being built."""
    with checked():
        from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    mode = _C._get_dispatch_mode(_FAKE)
    faking = contextlib.nullcontext() if mode else FakeTensorMode(allow_non_fake_inputs=True)
    with (
        disable_proxy_modes_tracing(),
        disable_functional_mode(),
        faking,
        unread_values_ignored(),
        real_tensors_allowed(),
    ):
        yield


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """Whether it is made of other tensors, as a DTensor is, and so cannot be given to an op of ours as it is."""
    return hasattr(type(tensor), "__tensor_flatten__")


def assigned_attributes(tensor: torch.Tensor) -> set[str]:
    """The names of its Python attributes, without those that a tracer's tensor has of itself."""
    # A functional tensor belongs to a second trace of code that has been seen on fake ones.
    if not vars(tensor) or is_wrapper_subclass(tensor) or isinstance(tensor, FunctionalTensor):
        return set()
    with off_the_record() if tracing() else contextlib.nullcontext():
        own = vars(tensor.detach())
    return {
        name
        for name in vars(tensor)
        if name not in own
        and not name.startswith(("_dynamo", "_has_dynamo", "_debug", "_is_param", "_is_buffer"))
        and not (name == "persistent" and "_is_buffer" in vars(tensor))
    }


def outlived_its_trace(tensor: torch.Tensor) -> bool:
    return not tracing() and bool(is_fake(tensor))


def real_behind(tensor: torch.Tensor) -> torch.Tensor:
    """The parameter or buffer that a tracer made this fake tensor from; or else this tensor."""
    if not isinstance(tensor, FakeTensor):
        return tensor
    converter = tensor.fake_mode.fake_tensor_converter
    numbers = converter.meta_converter.describer.lookup_tensor.items()
    return next((real for real, number in numbers if converter.tensor_memo.get(number) is tensor), tensor)


def example_size(size: Any) -> int:
    """The value that a symbolic size has in this trace, without guarding on it."""
    return size if isinstance(size, int) else size.node.hint or 2


def worked_out_from(number: Any, known: Iterable[Any]) -> Any:
    """A symbolic number, computed anew from those of `known` that are its symbols; or `None` if some are missing."""
    with checked():
        from torch.utils._sympy.interp import sympy_interp
        from torch.utils._sympy.reference import PythonReferenceAnalysis

    symbols = {each.node.expr: each for each in known if isinstance(each, (torch.SymInt, torch.SymFloat))}
    if number.node.expr in symbols:
        return symbols[number.node.expr]
    if not number.node.expr.free_symbols <= symbols.keys():
        return None
    arithmetic = type("Arithmetic", (PythonReferenceAnalysis,), {"int_truediv": operator.truediv})
    found = sympy_interp(arithmetic, symbols, number.node.expr)
    # Some ops give sympy's own types.
    return found if isinstance(found, (type(number), int, float)) else None


def unknowns_in(sizes: Iterable[Any], kinds: tuple[type, ...] = (torch.SymInt,)) -> set[str]:
    """The names of the symbols in these sizes that stand for something which depends on values."""
    symbolic: list[Any] = [size for size in sizes if isinstance(size, kinds)]
    if not symbolic:
        return set()
    with checked():
        from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return {str(symbol) for size in symbolic for symbol in free_unbacked_symbols(size)}


@contextlib.contextmanager
def like_a_fake_kernel(op: Any) -> Iterator[None]:
    """Make `torch.library.get_ctx()` work as in this op's fake kernel. The sizes that it makes are in no graph."""
    mode = _C._get_dispatch_mode(_FAKE)
    with set_ctx_getter(lambda: FakeImplCtx(mode, op)):
        yield


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    return _C._AutoDispatchBelowAutograd()  # type: ignore[no-any-return]


@contextlib.contextmanager
def autograd_restored() -> Iterator[None]:
    """Switch autograd and torch.func back on inside an op's kernel, where the user's code may want them."""
    keys = _C.DispatchKey
    excluded = _C._dispatch_tls_local_exclude_set()
    autograd = keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView
    transforms = [key for name, key in keys.__members__.items() if name.startswith("FuncTorch")]
    for key in (*autograd, *(transforms if innermost() is None else ())):
        excluded = excluded.remove(key)
    with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
        yield


def dispatch_restored() -> contextlib.AbstractContextManager[Any]:
    """Switch autograd, torch.func and lazy conjugation back on inside an op's kernel. Autocast stays off."""
    excluded = _AUTOCAST & _C._dispatch_tls_local_exclude_set()
    included = _C._dispatch_tls_local_include_set().add(_C.DispatchKey.ADInplaceOrView)
    return _C._ForceDispatchKeyGuard(included, excluded)  # type: ignore[no-any-return]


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
    """Keep Dynamo from demanding that each `.item()` shows in a result. Ours are traced again later, op by op."""
    mode = _C._get_dispatch_mode(_FAKE)
    if mode is None or mode.shape_env is None or _C._get_dispatch_mode(_PROXY) is not None:
        return contextlib.nullcontext()
    return mode.shape_env.ignore_fresh_unbacked_symbols()  # type: ignore[no-any-return]


def hiding_inner_unknowns(kernel: Callable[[], list[torch.Tensor]]) -> list[torch.Tensor]:
    """Run a fake kernel that may use sizes and numbers which depend on values, and which its results do not show."""
    environment = getattr(_C._get_dispatch_mode(_FAKE), "shape_env", None)
    if environment is None:
        return kernel()
    start = len(environment.pending_fresh_unbacked_symbols)
    results = kernel()
    fresh = set(map(str, environment.pending_fresh_unbacked_symbols[start:]))
    renamed: dict[str, Any] = {}

    def named(size: Any) -> Any:
        """Torch can bind an unknown only to a size that is nothing else, so a formula becomes a new unknown."""
        if str(size) in fresh or not fresh & unknowns_in([size]):
            return size
        if str(size) not in renamed:
            renamed[str(size)] = environment.create_unbacked_symint()
            torch._check(renamed[str(size)] >= 0)
        return renamed[str(size)]

    shapes = [list(map(named, result.shape)) for result in results] if fresh else []
    results = [result.new_empty(shape) for result, shape in zip(results, shapes)] if renamed else results
    shown = unknowns_in(size for result in results for size in result.shape)
    pending = environment.pending_fresh_unbacked_symbols
    pending[start:] = [symbol for symbol in pending[start:] if str(symbol) in shown]
    return results
