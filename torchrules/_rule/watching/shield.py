"""Keep a method's own use of autograd off the caller's tensors: their hooks, their `.grad` and `requires_grad`."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from torchrules._rule import autocast
from torchrules._rule.reading.ops import Op, tensors_in
from torchrules._rule.watching.run import MethodRun
from torchrules._structures.dtypes import is_inexact
from torchrules._structures.matching import note_autograd
from torchrules._torch import eager, functorch
from torchrules._torch.autograd_graph import leaf_of

#: The runs of methods that are inside a backward pass of their own, whose nodes may run on any thread.
running_engines: list[MethodRun] = []


class Shield:
    """Carries out the autograd ops of one run of a method."""

    def __init__(self, run: MethodRun) -> None:
        # The run holds this, and its tensors must not wait for a collection.
        self._run: MethodRun = weakref.proxy(run)
        #: A converted Function may change the caller's tensors, as under autograd.
        self._protects = not run.call.definition.is_converted
        #: The positions in `given` of the inputs whose `.grad` a derivative has filled and not read.
        self._filled: set[int] = set()
        #: Likewise, the parameters whose `.grad` it has read, which for a copy is empty.
        self._read: set[int] = set()
        #: By id, the inputs said to require grad where autograd may not agree, and what is computed from them.
        self.claimed: dict[int, Tensor] = {}
        self._positions = {id(own): at for at, own in reversed(list(enumerate(run.given)))}
        self._depth = functorch.depth()
        self._undo: list[functools.partial[Any]] = []

    def run(self, op: Op, func: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        run = self._run
        if op.runs_engine(args):
            return self._run_engine(op, func, args, kwargs)
        at = self._positions.get(id(args[0])) if args else None
        if at is None:
            return (op.name == "requires_grad" and id(args[0]) in self.claimed) or func(*args, **kwargs)
        if op.name == "requires_grad":
            has_history = run.method.name == "forward" or not run.is_residual(at)
            is_true = func(*args)
            answer = (
                is_true or (has_history and run.tensors[at].requires_grad) or run.places[at] in run.wanted
            )
            if answer and (functorch.depth() or not is_true):
                self.claimed[id(args[0])] = args[0]
            return answer
        if op.name == "is_leaf" and run.method.name == "forward":
            return run.tensors[at].is_leaf and at not in run.call.computed
        if not self._protects:
            return func(*args, **kwargs)
        if op.name == "data=":
            raise run.changed(at)
        if op.name in ("requires_grad_", "requires_grad=") and self._is_callers(at):
            self._restore_later(args[0], "requires_grad")
        elif op.name == "grad=" and args[1] is None:
            self._restore_later(args[0], "grad")  # It is about to run backward by itself.
        elif op.name == "grad=" and self._loses_gradient(at):
            self._filled.add(at)
        elif op.name == "grad":
            self._filled.discard(at)
            if run.is_parameter(at) and run.is_input(at) and self._is_a_copy(at):
                self._read.add(at)
        return func(*args, **kwargs)

    def follow(self, op: Op, operands: list[Tensor], result: Any) -> None:
        """Say that a result requires grad if an operand was said to, so that the method's autograd fails aloud.

        Code that first tests its results, as `torch.autograd.functional` does, would take them for constants.
        """
        is_recorded = (
            torch.is_grad_enabled() and op.name not in ("detach", "data") and functorch.depth() <= self._depth
        )
        if is_recorded and any(id(each) in self.claimed for each in operands):
            self.claimed.update({id(each): each for each in tensors_in((result,)) if is_inexact(each)})

    def lift(self) -> None:
        """Put back what the method changed on the caller's tensors."""
        for undo in self._undo:
            undo()

    def refuse_lost_gradients(self) -> None:
        run = self._run
        for at in self._filled:
            raise run.call.definition.error(
                run.method,
                f"fills `{run.path_of(at)}.grad` and never reads it, but has only a copy here, so that would be lost.",
                "Return that gradient. torchrules.vjp gives it, also for a module.",
            )
        for at in () if run.differentiates else self._read:
            raise run.call.definition.error(
                run.method,
                f"reads `{run.path_of(at)}.grad`, but has only a copy of that parameter here.",
                "Pass what it needs as an option.",
            )

    def _run_engine(self, op: Op, func: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        """Run a backward pass. What it gives the method is none of the caller's business."""
        run, accumulates = self._run, op.name == "backward"
        for at, own in enumerate(run.given) if self._protects else ():
            if own is not None and own.is_leaf and self._is_callers(at):
                if accumulates and self._restore_later(own, "grad"):
                    own.grad = None
                for table in eager.hook_tables(own):
                    self._undo.append(functools.partial(table.update, dict(table)))
                    table.clear()
        if accumulates or any(tensor is own for tensor in tensors_in(args[1:]) for own in run.given):
            note_autograd()
        running_engines.append(run)
        try:
            # Autocast would lower the backward of what ran in float32.
            result = autocast.under((), func)(*args, **kwargs)
        finally:
            running_engines.remove(run)
        if accumulates and run.method.name != "forward" and self._protects:
            inputs = [(at, own) for at, own in enumerate(run.given) if run.is_input(at) and own.is_leaf]
            self._filled = {at for at, own in inputs if own.grad is not None and run.is_differentiated(at)}
        return result

    def _is_callers(self, at: int) -> bool:
        run = self._run
        return run.given[at] is run.tensors[at] or run.places[at] in run.call.themselves

    def _loses_gradient(self, at: int) -> bool:
        """Whether a derivative has only a copy of this input, whose `.grad` the caller will not see."""
        run = self._run
        return run.method.name != "forward" and run.is_input(at) and self._is_a_copy(at)

    def _is_a_copy(self, at: int) -> bool:
        run, own = self._run, self._run.given[at]
        if run.places[at] in run.call.themselves:
            return False
        if not run.is_differentiated(at):
            # Only the fast path knows no callers, and it passes such a tensor as it is.
            return run.call.traced or id(own) not in (run.call.callers or [id(run.tensors[at])])
        may_be_callers = (
            own is run.tensors[at] and own.requires_grad and not (run.call.traced or functorch.depth())
        )
        return not (may_be_callers and leaf_of(get_gradient_edge(own).node) is own)

    def _restore_later(self, tensor: Tensor, name: str) -> bool:
        """Arrange to put an attribute of the tensor back. Returns whether that was not arranged yet."""
        if any(undo.args[0] is tensor and undo.args[1] == name for undo in self._undo):
            return False
        self._undo.append(functools.partial(setattr, tensor, name, getattr(tensor, name)))
        return True
