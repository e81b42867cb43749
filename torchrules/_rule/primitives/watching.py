"""Watch the torch ops that one of the user's methods calls."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchrules._words import word_set

W = TypeVar("W", bound="Watcher")

#: Ops that read no value of any operand.
READS_NO_VALUE = word_set("""
    shape size dim ndim ndimension numel nelement __len__ dtype device layout stride storage_offset element_size
    itemsize nbytes requires_grad grad_fn is_leaf names get_device result_type is_same_size is_contiguous
    is_complex is_floating_point is_conj is_neg is_signed is_inference is_cuda is_cpu is_meta is_sparse is_nested
    is_quantized is_mps is_xpu _version _base _is_zerotensor __repr__ __format__ __hash__
    empty_like zeros_like ones_like rand_like randn_like randint_like new_empty new_zeros new_ones
""")
#: Ops that read the values of their first operand alone, or of all but the first.
_READS_FIRST = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_READS_REST = frozenset({"new_tensor", "new_full", "new", "full_like"})

#: Not empty while any thread has a mode open that must see each call take the general path.
anywhere: list[None] = []


class _Here(threading.local):
    watcher: "Watcher | None" = None
    #: True while the library runs the user's code for its own ends, which no observer should count.
    quiet = False


here = _Here()


class Quietly:
    def __enter__(self) -> None:
        self._before, here.quiet = here.quiet, True

    def __exit__(self, *error: object) -> None:
        here.quiet = self._before


class Watcher(TorchFunctionMode):
    """Sees each op once, from outside. A rule that the method applies counts as one op."""

    def __init__(self) -> None:
        self.inside_op = False

    def __enter__(self: W) -> W:
        self._outer, here.watcher = here.watcher, self
        anywhere.append(None)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, exc_type: Any, exc_val: Any, exc_tb: Any) -> None:
        super().__exit__(exc_type, exc_val, exc_tb)  # type: ignore[no-untyped-call]
        anywhere.pop()
        here.watcher = self._outer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.inside_op:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "") + ("=" if name == "__set__" else "")
        return self.as_one_op(name, func, args, kwargs)

    def as_one_op(
        self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        self.inside_op = True
        try:
            return self.see(name, func, args, kwargs)
        finally:
            self.inside_op = False

    def see(self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += tensors_in(value)
    return found


def operands_read(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors on whose values an op's result depends."""
    if name in READS_NO_VALUE:
        return []
    if name in _READS_FIRST:
        return tensors_in(args[:1])
    return tensors_in([*args[name in _READS_REST :], *kwargs.values()])
