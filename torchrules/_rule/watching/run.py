"""One run of one of the user's methods, as it is. That is enough for a method that is closed."""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from torchrules._errors import RuleError
from torchrules._rule import autocast
from torchrules._rule.reading.definition import DERIVATIVES, Method
from torchrules._rule.reading.failures import CHANGE_PARAMETER_FIRST, changed_in_place, explain_failure
from torchrules._rule.reading.places import Change
from torchrules._rule.reading.reach import Reach
from torchrules._rule.reading.slots import Slot
from torchrules._rule.record import Draws, Record
from torchrules._rule.watching.stand_ins import SEED
from torchrules._structures.arguments import FlatCall
from torchrules._torch import eager
from torchrules._torch.compiler import tracing
from torchrules._torch.functorch import any_legacy_batched


class MethodRun:
    """A run of a closed method. It can do no harm but change an argument in place, which torch counts."""

    #: The positions in `given` of the tensors that it may change, and has.
    overwritten: Sequence[int] = ()
    #: What `forward` gets for each argument.
    values: Sequence[Any] = ()
    communicates = False
    #: Whether an op is running, or a rule that it applies, and not its own code.
    inside_op = False
    #: Whether it has used `.data`, and so may have made aliases that count their changes apart.
    took_data = False
    draws: Draws = {}
    #: Whether it has run autograd or forward mode by itself.
    differentiates = False
    #: What it has changed in the places that it reaches, once `forward` has run.
    changes: Sequence[Change] = ()
    #: The outputs and the inputs of `forward` that code which is not read may have stored.
    maybe_stored: Sequence[weakref.ref[Tensor]] = ()
    #: The calls that it has given to `torchrules.vjp` and its like.
    transformed: Collection[FlatCall] = ()

    def __init__(
        self,
        call: Record,
        method: Method,
        tensors: Sequence[Any],
        places: Sequence[int],
        wanted: Sequence[int] = (),
    ) -> None:
        """Each tensor's place is its index among the inputs and results, or `SEED`. `wanted` ones need gradients."""
        self.call, self.method, self.places, self.tensors, self.wanted = call, method, places, tensors, wanted
        #: What the method gets for each tensor.
        self.given = tensors

    #: The value of a slot, around these tensors.
    argument: Callable[[Slot, Sequence[Any]], Any] = staticmethod(Slot.build)

    def run(self, state: autocast.State, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        function = self.method.function
        if state or eager.autocast_active():
            function = autocast.under(state, function)
        if self.call.traced and tracing():
            function = self.call.with_plain_numbers(self.method)(function)
        before = eager.versions(self.given)
        try:
            returned = self.call_method(function, args, kwargs)
        except (RuntimeError, TypeError, AttributeError) as error:
            explain_failure(self.call.definition, self.method, error, any_legacy_batched(self.given))
            raise
        if (after := eager.versions(self.given)) != before:
            for at in (at for at, version in enumerate(before) if after[at] != version):
                self.note_change(at)
        return returned

    @property
    def changes_state(self) -> bool:
        """Whether it may have changed something that its next run could read."""
        return bool(self.call.state)

    def is_input(self, at: int) -> bool:
        return 0 <= self.places[at] < self.call.slots[-1].stop

    def is_residual(self, at: int) -> bool:
        return self.places[at] >= len(self.call.input_metas) + self.call.output_count

    def is_parameter(self, at: int) -> bool:
        cls, _ = self.call.appearances.get(self.places[at], (Tensor, None))
        return issubclass(cls, Parameter) or any(
            isinstance(each[at], Parameter) for each in (self.given, self.tensors)
        )

    def is_differentiated(self, at: int) -> bool:
        return not self.is_input(at) or self.places[at] in self.wanted or self.tensors[at].requires_grad

    def may_change(self, at: int) -> bool:
        """Whether the rule declares that this method overwrites the tensor. A converted Function need not."""
        call = self.call
        if call.definition.is_converted:
            return True
        if self.method.name in DERIVATIVES:
            return bool(call.definition.consumes) and self.places[at] in call.consumed()
        return self.places[at] in call.writable

    def note_change(self, at: int) -> None:
        # Code that is run again updates only a copy of the buffers, as it does under `torchrules.vjp`.
        is_repeated = self.differentiates and self.places[at] in self.call.changing_buffers()
        if not (self.may_change(at) or is_repeated):
            raise self.changed(at)
        self.overwritten = [*self.overwritten, at]

    def accept_changes(self, returned: Sequence[int]) -> None:
        """Check that `forward` has returned each input that it changed, which can get a history in no other way."""
        for at in self.overwritten:
            if at in self.call.writable and at not in returned and at not in self.call.state:
                raise self.call.definition.error(
                    self.method,
                    f"changed `{self.path_of(at)}` in place, but did not return it.",
                    CHANGE_PARAMETER_FIRST
                    if self.is_parameter(at) and self.path_of(at) not in self.call.definition.inputs
                    else "Return that tensor itself. If it is state, with no gradient, make it an option.",
                )

    def index_of(self, tensor: Tensor) -> int | None:
        """The position in `given` of this very tensor, if it still holds what the caller's does."""
        return next((at for at, own in enumerate(self.given) if own is tensor), None)

    def reaches(self) -> list[Reach]:
        """All that the method can get hold of."""
        return []

    @property
    def is_blind(self) -> bool:
        """Whether it can reach compiled code or another thread, whose ops no watcher sees."""
        return any(reach.is_blind for reach in self.reaches())

    def parts(self) -> dict[str, Any]:
        """The parts of the structures that it was given, by their paths."""
        return {}

    def call_method(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def first_changed(self, before: Sequence[int], after: Sequence[int]) -> RuleError:
        return self.changed(next(at for at, version in enumerate(before) if after[at] != version))

    def path_of(self, at: int) -> str:
        if self.places[at] == SEED:
            return self.method.parameters[0].name
        return [*self.call.input_paths(), *self.call.result_paths()][self.places[at]]

    def changed(self, at: int) -> RuleError:
        call, place = self.call, self.places[at]
        is_residual = place >= len(call.input_paths()) + call.output_count
        is_parameter = at < len(self.given) and self.is_parameter(at) and place not in call.frozen()
        return changed_in_place(
            call.definition, self.method, self.path_of(at), place in call.frozen(), is_residual, is_parameter
        )


def by_place(places: Sequence[int], tensors: Sequence[Any], size: int = 0) -> list[Any]:
    """The tensors at their indices among the inputs and results, with `None` for the others."""
    found: list[Any] = [None] * (size or max(places, default=0) + 1)
    for place, tensor in zip(places, tensors):
        if place != SEED:
            found[place] = tensor
    return found
