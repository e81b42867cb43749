"""One run of one of the user's methods, as it is. That is enough for a method that is closed."""

from collections.abc import Callable, Sequence
from typing import Any

from torchrules._errors import RuleError
from torchrules._rule import autocast
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.failures import changed_in_place, explain_failure
from torchrules._rule.reading.slots import Slot
from torchrules._rule.record import Record
from torchrules._rule.watching.stand_ins import SEED
from torchrules._torch import eager


class Run:
    """A run of a closed method. It can do no harm but change an argument in place, which torch counts."""

    def __init__(
        self,
        call: Record,
        method: Method,
        tensors: Sequence[Any],
        places: Sequence[int],
        wanted: Sequence[int] = (),
    ) -> None:
        """Each tensor's place is its index among the inputs and results, or `SEED`. `wanted` ones need gradients."""
        self.call, self.method, self.places = call, method, places
        #: What the method gets for each tensor.
        self.given = tensors

    def argument(self, slot: Slot, inputs: Sequence[Any]) -> Any:
        return slot.build(inputs)

    def run(self, state: autocast.State, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        function = self.method.function
        if state or eager.autocast_active():
            function = autocast.under(state, function)
        before = eager.versions(self.given)
        try:
            returned = self.call_method(function, args, kwargs)
        except RuntimeError as error:
            explain_failure(self.call.definition, self.method, error)
            raise
        after = eager.versions(self.given)
        if before != after and not self.call.definition.is_converted:
            raise self.first_changed(before, after)
        return returned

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
        slot = next((slot for slot in call.slots if place in slot.indices), None)
        is_buffer = slot is not None and slot.kind == "structure" and slot.rest.frozen[place - slot.start]
        return changed_in_place(call.definition, self.method, self.path_of(at), is_buffer)


def by_place(places: Sequence[int], tensors: Sequence[Any], size: int = 0) -> list[Any]:
    """The tensors at their indices among the inputs and results, with `None` for the others."""
    found: list[Any] = [None] * (size or max(places, default=0) + 1)
    for place, tensor in zip(places, tensors):
        if place != SEED:
            found[place] = tensor
    return found
