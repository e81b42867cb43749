"""Follow the values that lose their history inside a derivative.

A first derivative does not mind them. A higher one, or the transpose of this one, would be silently wrong.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules._rule.primitives.watching import Watcher, operands_read, tensors_in
from torchrules._rule.reading.definition import Method
from torchrules._structures.dtypes import is_inexact
from torchrules._torch.eager import tangents_enabled, view_base
from torchrules._torch.functorch import ReverseLevel
from torchrules._words import word_set

_DETACHES = frozenset({"detach", "detach_", "data", "data=", "tensor", "new_tensor", "__deepcopy__"})
LEAVES_TORCH = frozenset(
    {"item", "tolist", "numpy", "__array__", "__float__", "__complex__", "__dlpack__", "data_ptr"}
)
#: These copy the values out of tensors that come in a list or stand for a number.
_COPIES_NUMBERS = word_set(
    "as_tensor asarray full full_like new new_full scalar_tensor arange linspace logspace"
)
_PIECEWISE_CONSTANT = frozenset({"sign", "round", "floor", "ceil", "trunc", "fix", "heaviside"})
#: The same for every finite cotangent, so they do not make a derivative nonlinear.
_TESTS_FINITENESS = frozenset({"isnan", "isinf", "isfinite"})
#: These detach without calling an op, so only their names in the code betray them.
DETACH_UNSEEN = frozenset({"Parameter", "Variable", "to_dlpack"})
#: These read a list of tensors through `__float__`.
_LEGACY_CONSTRUCTORS = frozenset(name for name in dir(torch) if name.endswith("Tensor"))

_WORK_IN_TORCH = "Compute it in torch ops from the inputs or `out`, without detaching."
_KEPT = "Declare `recompute = True`, or compute it in the derivative from the inputs or `out`."
_MAY_CUT = (
    _DETACHES
    | LEAVES_TORCH
    | _COPIES_NUMBERS
    | _LEGACY_CONSTRUCTORS
    | DETACH_UNSEEN
    | {"no_grad", "inference_mode", "set_grad_enabled", "autograd", "grad", "view", "from_dlpack"}
)


def mentions_no_cut(method: Method) -> bool:
    """If it also reaches only torch, it cuts nothing."""
    return _MAY_CUT.isdisjoint(method.reach.names)


class Cut(NamedTuple):
    """Differentiating `source` further means differentiating through the cut."""

    source: Tensor
    through: str
    fix: str


class CutWatcher(Watcher):
    def __init__(self, level: ReverseLevel | None) -> None:
        super().__init__()
        self.level = level
        self.grad_enabled = torch.is_grad_enabled()
        self.cuts: list[Cut] = []
        # The tensor is held so that its id stays its own.
        self.tainted: dict[int, tuple[Tensor, frozenset[int]]] = {}
        #: Cuts into Python or NumPy, from where a value may come back as anything.
        self.escaped: frozenset[int] = frozenset()
        #: Cuts into raw bits, which come back when they are viewed as floating-point again.
        self.bits: frozenset[int] = frozenset()
        #: The first op that used the transposed variables in a way that autograd does not see.
        self.blind_op: str | None = None

    def add_residual(self, tensor: Tensor, name: str) -> None:
        self.tainted[id(tensor)] = tensor, self._cut([tensor], f"the residual `{name}`", _KEPT)

    def add_unseen(self, sources: list[Tensor], name: str) -> None:
        self.escaped |= self._cut(sources, f"a value detached by `{name}`", _WORK_IN_TORCH)

    def add_plain(self, sources: list[Tensor], name: str) -> None:
        through = f"a Python or NumPy value in `{name}`"
        self.escaped |= self._cut(sources, through, "Compute it in the derivative, from the inputs or `out`.")

    def cuts_behind(self, value: object) -> list[Cut]:
        found = self.escaped | self._taint_of(tensors_in((value,)))
        return [self.cuts[number] for number in sorted(found)]

    def see(self, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operands = operands_read(name, args, kwargs)
        moving = self.level is not None and any(map(self.level.tracks, operands))
        # The tensor itself is about to lose the history that its cut must lead to.
        sources = [args[0].clone()] if name == "detach_" else operands
        result = func(*args, **kwargs)
        if not operands:
            return result
        # Both kinds of differentiation are off only inside a Function, which makes its own history.
        if not torch.is_grad_enabled() and not tangents_enabled() and not torch.is_inference_mode_enabled():
            return result
        results = tensors_in((args[0] if name in ("__setitem__", "data=") else result,))
        if moving and self.blind_op is None and self._is_blind(name, operands, results):
            self.blind_op = name

        taint = self._taint_of(operands)
        if name in LEAVES_TORCH:
            through = f"a value that left torch by `{name.strip('_')}`"
            self.escaped |= taint | self._cut(operands, through, _WORK_IN_TORCH)
            return result
        how = self._how_it_cuts(name, args, kwargs)
        if how:
            taint |= self._cut(sources, f"a value detached by {how}", _WORK_IN_TORCH)
        if name == "view" and any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
            self.bits |= taint | self._cut(operands, "a value viewed as a dtype", _WORK_IN_TORCH)
            taint |= self.bits
        if taint and name not in _PIECEWISE_CONSTANT:
            for tensor in filter(is_inexact, results):
                self.tainted[id(tensor)] = tensor, taint
                if any(tensor is operand for operand in operands) and (base := view_base(tensor)) is not None:
                    self.tainted[id(base)] = base, taint | self._taint_of([base])
        return result

    def _is_blind(self, name: str, operands: list[Tensor], results: list[Tensor]) -> bool:
        assert self.level is not None
        if name in _TESTS_FINITENESS:
            return False
        if name.endswith("make_dual"):  # Forward mode is linear in the tangent, and keeps its history.
            return self.level.tracks(operands[0])
        return name == "data=" or not any(map(self.level.tracks, results))

    def _how_it_cuts(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
        if name in _DETACHES or (
            name in _COPIES_NUMBERS and not (args and isinstance(args[0], Tensor) and len(args) == 1)
        ):
            return f"`{name.rstrip('=')}`"
        if torch.is_inference_mode_enabled() or (self.grad_enabled and not torch.is_grad_enabled()):
            return "`no_grad` or `inference_mode`"
        if name == "grad" and self.grad_enabled and not kwargs.get("create_graph"):
            return "`autograd.grad` without create_graph"
        return None

    def _cut(self, sources: list[Tensor], through: str, fix: str) -> frozenset[int]:
        first = len(self.cuts)
        self.cuts += [Cut(source, through, fix) for source in sources if is_inexact(source)]
        return frozenset(range(first, len(self.cuts)))

    def _taint_of(self, tensors: list[Tensor]) -> frozenset[int]:
        taint: frozenset[int] = frozenset()
        for tensor in tensors if self.tainted else ():
            for holder in (tensor, view_base(tensor)):
                if id(holder) in self.tainted:
                    taint |= self.tainted[id(holder)][1]
        return taint
