"""One call of a converted Function: a single run, or one for each example of a vmap."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._interop.functions.arguments import Arguments
from torchrules._interop.functions.by_hand import as_tuple
from torchrules._interop.functions.run import Run
from torchrules._interop.functions.side_state import SideState
from torchrules._interop.random_state import RandomState
from torchrules._rule.primitives.primitive import Seeds
from torchrules._structures.layout import ByReference
from torchrules._structures.tree import flatten, rebuild
from torchrules._torch import functorch, saved_hooks


def active_vmaps() -> list[tuple[int, str]]:
    """The batch size and the `randomness` of each."""
    return [functorch.vmap_settings(level) for level in functorch.stack() if level.key() == functorch.VMAP]


class Application(ByReference):
    """Each run of forward gets a ticket, a tensor by which its derivatives find the run again.

    A ticket can be stacked by vmap and saved by autograd, where a `ctx` may hold anything at all.
    """

    def __init__(self, function: Any, arguments: Arguments) -> None:
        self._function = function
        self._arguments = arguments
        self._randomness = {randomness for _, randomness in active_vmaps()}
        self._first_draw: RandomState | None = None
        self._side_state = SideState(function) if self._randomness else None
        self._runs: list[Run] = []
        #: Where tickets are never copied, a run need live only as long as autograd saves its ticket.
        self._holds_runs = True
        #: While the rule is applied, the caller's own constants, by leaf. An opaque method gets only copies.
        self._originals: dict[int, Tensor] = {}
        #: What the runs said of their outputs, kept here because a run may be gone before it is needed.
        self._constant_outputs: list[int] = []
        self._dirty_outputs: dict[int, int] = {}
        self._python_outputs: dict[int, list[Any]] = {}

    def apply(self, apply_rule: Callable[..., Any], leaves: Sequence[Tensor], args: Sequence[Any]) -> Any:
        """Apply the rule to the leaves of `args`, and return what the Function would have."""
        with saved_hooks.set_aside() as hooks:
            self._holds_runs = bool(self._randomness or hooks)
        for number, leaf in enumerate(leaves):
            is_batched = functorch.raw(leaf).dim() != leaf.dim()
            if not self._arguments.tracked[number] and not is_batched:
                self._originals[number] = functorch.raw(leaf)
        spread = None
        if self._randomness == {"different"}:
            # Batched, so that each example runs forward and draws for itself even if no input is batched.
            spread = torch.rand((), generator=torch.Generator(), device="cpu")
        out = apply_rule(*leaves, application=self, spread=spread)
        self._originals = {}
        outputs = self._as_the_function_gave(list(as_tuple(out)), args)
        return tuple(outputs) if isinstance(out, tuple) else outputs[0]

    def forward(self, leaves: Sequence[Tensor]) -> tuple[Any, Tensor]:
        """The output of a new run, and its ticket."""
        if self._randomness == {"same"}:
            self._first_draw = self._first_draw or RandomState()
            self._first_draw.restore()
        run = Run(self._function, self._arguments)
        out = run.forward([self._originals.get(number, leaf) for number, leaf in enumerate(leaves)])
        self._constant_outputs, self._dirty_outputs = run.constant_outputs, run.dirty_outputs
        for at, value in run.python_outputs.items():
            self._python_outputs.setdefault(at, []).append(value)
        if self._side_state is not None:
            self._side_state.note_run(run.ctx)
        return out, self._ticket_for(run)

    def vjp(self, ticket: Tensor, grad: Any) -> Any:
        with self._resumed(ticket) as run:
            return self._copied(run.vjp(grad))

    def jvp(self, ticket: Tensor, tangents: Seeds) -> Any:
        with self._resumed(ticket) as run:
            return self._copied(run.jvp(tangents))

    def _copied(self, results: Any) -> Any:
        """A result may be a scratch tensor, which the next example's derivative would write over."""
        if self._side_state is None:
            return results
        tensors, layout = flatten(results, "out", ties=False)
        return rebuild(layout, [tensor.clone() for tensor in tensors])

    def _ticket_for(self, run: Run) -> Tensor:
        # Floating-point, so that a higher derivative has to pass through it, and is refused.
        ticket = torch.tensor(len(self._runs), dtype=torch.float64, device="cpu")
        if not self._holds_runs:
            vars(ticket.untyped_storage())["run"] = run
        self._runs.append(run if self._holds_runs else weakref.proxy(run))
        return ticket

    @contextlib.contextmanager
    def _resumed(self, ticket: Tensor) -> Iterator[Run]:
        number = int(ticket)
        with self._side_state.as_left_by(number) if self._side_state else contextlib.nullcontext():
            yield self._runs[number]

    def _as_the_function_gave(self, outputs: list[Any], args: Sequence[Any]) -> list[Any]:
        for at in self._constant_outputs:
            tensors, layout = flatten(outputs[at], "out")
            outputs[at] = rebuild(layout, [tensor.detach() for tensor in tensors])
        for at, values in self._python_outputs.items():
            first, *others = (flatten(value, "out")[1] for value in values)
            outputs[at] = values[0] if all(other == first for other in others) else values
        for at, position in self._dirty_outputs.items():
            outputs[at] = args[position].copy_(outputs[at])
        return outputs
