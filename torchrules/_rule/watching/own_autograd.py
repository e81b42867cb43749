"""Watch a derivative that differentiates code by itself, for what that code would not see as `forward` did.

A tensor that `forward` cached is a constant the second time, state that it advanced is one step ahead, and one
tensor that was passed twice is two.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.failures import one_step_ahead
from torchrules._rule.reading.ops import Op, OpKind, tensors_in
from torchrules._rule.reading.places import Change, Items, changed_keys
from torchrules._rule.reading.reach import Reach, may_advance
from torchrules._rule.record import Record
from torchrules._rule.watching.memory import aliases, is_same_memory
from torchrules._rule.watching.reruns import refuse_late_stores
from torchrules._rule.watching.run import MethodRun
from torchrules._rule.watching.writes import StructureArguments
from torchrules._structures.arguments import calls_under_way
from torchrules._torch import eager, functorch

_MAKES_A_VARIABLE = ("detach", "data", "view_as")


class OwnAutograd:
    """Raises if one run of a derivative differentiates code that could not repeat what `forward` did."""

    def __init__(self, call: Record, method: Method, given: Sequence[Any], places: Sequence[int]) -> None:
        self._call, self._method, self._given = call, method, given
        self._depth, self._was_dual = functorch.depth(), eager.in_dual_level()
        effects, present = call.outcome.effects, [(t, at) for t, at in zip(given, places) if t is not None]
        own = {id(functorch.raw(tensor)) for tensor, _ in present}
        known = {*call.state, *effects.moved}
        changeable = known.union(call.frozen())  # A norm updates its buffers unseen, and so undeclared.
        #: The indices of the tensors that `forward` has moved, or may have changed in place.
        self._places = {id(functorch.raw(t)): at for t, at in present if at in changeable}
        state = [functorch.raw(t) for t, at in present if at in changeable]
        left = [each for each in map(functorch.raw, effects.left) if id(each) not in own]
        cached = list(map(functorch.raw, effects.cached))
        self._cached = set(map(id, cached)) - own
        #: A parameter that was put into a cache stays there when a transform replaces it.
        self._aliased = {id(each) for each in cached if isinstance(each, torch.nn.Parameter)}
        for slot in call.structures() if cached else ():
            indices = slot.parameters()
            weights = (t for t, at in present if at in indices)
            self._aliased.update(
                id(t) for t in weights if any(is_same_memory(functorch.raw(t), each) for each in cached)
            )
        #: By id, each tensor that `forward` left or a copy of one; with that one, and its own first version.
        self._copies = {id(each): (each, each, eager.version(each)) for each in (*left, *state)}
        #: By id, what is computed from those, which is held; with the ids of its sources.
        self._computed: dict[int, tuple[Tensor, frozenset[int]]] = {}
        #: The ids of the sources that have gone into something that is being differentiated.
        self._used: set[int] = set()
        self._reassigned: set[int] = set()
        #: The buffers that `forward` can have changed only as a norm's running statistics.
        self._undeclared = {key for key, at in self._places.items() if at not in known}
        self._has_differentiated = self._has_transformed = False
        #: What it has differentiated by, and the tensors that the differentiated code has used as they are.
        self._by: list[Tensor] = []
        self._held: list[Tensor] = []
        self._tied = [(functorch.raw(t), at) for t, at in present if at in call.tied]
        #: For each of those, by index and level, the variable that was made of it.
        self._variables: dict[tuple[int, int], Tensor] = {}
        #: A cached tensor that was read with grad mode on, which is a fault only if autograd is then run.
        self._recorded: Tensor | None = None

    def see(self, op: Op, operands: list[Tensor], args: Sequence[Any], result: Any) -> None:
        """Take note of an op that has run."""
        is_engine = op.runs_engine(operands)
        if not operands or (op.kind is OpKind.AUTOGRAD and not (is_engine or self._tied or self._copies)):
            return
        is_transforming = op.kind is not OpKind.AUTOGRAD and self._is_transforming()
        self._has_differentiated |= is_engine or is_transforming
        self._has_transformed |= is_transforming or functorch.depth() > self._depth
        if self._call.ties and self._has_differentiated:
            again, first = next(iter(self._call.ties.items()))
            raise self._parted(
                "`{}` and `{}`".format(*(self._call.input_paths()[at] for at in (first, again)))
            )
        if is_engine or op.name.endswith("unpack_dual"):
            self._variables.clear()
        for tensor in [result] if op.makes_dual else () if is_engine else operands:
            if self._tied and (op.makes_dual or (tensor.requires_grad and tensor.is_leaf)):
                self._note_variable(tensor)
        if is_engine and self._recorded is not None:
            raise self._taken_for_constant(self._recorded)
        if op.name == "data=" and (entry := self._copies.get(id(functorch.raw(operands[0])))):
            self._reassigned.add(id(entry[1]))
        if is_engine or op.makes_dual:
            self._by += tensors_in(args[1:2]) if is_engine else [result]
        elif (
            op.kind is not OpKind.AUTOGRAD
            and op.name not in _MAKES_A_VARIABLE
            and (is_transforming or torch.is_grad_enabled())
        ):
            self._held += [each for each in operands if functorch.level_of(each) <= self._depth]
        if op.kind is OpKind.AUTOGRAD or not (self._copies or self._aliased):
            return
        sources: set[int] = set()
        for tensor in operands:
            sources.update(self._read(op, tensor, result, is_transforming))
        for each in tensors_in((result,)) if sources else ():
            self._computed[id(functorch.raw(each))] = functorch.raw(each), frozenset(sources)
            # Torch fails if a sparse one is asked for a tangent.
            if each.is_sparse or eager.is_tracked(each):
                self._used |= sources

    def without_statistics(self, operands: list[Tensor], norm: dict[str, Any]) -> list[Tensor]:
        """The operands of a norm but for the running statistics, which it updates uncounted and does not use."""
        statistics = tensors_in([norm.get("running_mean"), norm.get("running_var")])
        for bare in map(functorch.raw, statistics if norm.get("momentum") else ()):
            if id(bare) in self._copies:
                self._reassigned.add(source := id(self._copies[id(bare)][1]))
                self._undeclared.discard(source)
        return [each for each in operands if not any(each is other for other in statistics)]

    def _note_variable(self, variable: Tensor) -> None:
        """Raise if it is the second that the method has made of one tensor."""
        for at in (at for tensor, at in self._tied if is_same_memory(tensor, functorch.raw(variable))):
            is_new = functorch.level_of(variable) > self._depth or not any(variable is t for t in self._given)
            key = at, functorch.level_of(variable)
            if is_new and self._variables.setdefault(key, variable) is not variable:
                raise self._parted(f"the places of `{self._call.input_paths()[at]}`")

    def _read(self, op: Op, tensor: Tensor, result: Any, is_transforming: bool) -> frozenset[int]:
        """Raise if the operand is cached. Otherwise return the ids of the left tensors that it passes on."""
        bare, detaches = functorch.raw(tensor), op.name in ("detach", "data")
        if id(tensor) in self._aliased and is_transforming and not (detaches or op.makes_dual):
            raise self._taken_for_constant(tensor)
        _, sources = self._computed.get(id(bare), (None, frozenset[int]()))
        if id(bare) not in self._copies:
            return sources
        source = self._copies[id(bare)][1]
        # Whoever differentiates by that very tensor has its derivative in hand.
        is_variable = op.makes_dual or (
            tensor.requires_grad and tensor.is_leaf and not eager.only_claims_history(tensor)
        )
        if is_variable and not any(call.holds_in_a_structure(source) for call in calls_under_way()):
            return sources
        if op.makes_dual or op.name == "clone":
            copy = functorch.raw(result)
            self._copies[id(copy)] = copy, source, eager.version(copy)
            return frozenset()
        if id(source) in self._cached and not detaches:
            if is_transforming:
                raise self._taken_for_constant(source)
            if torch.is_grad_enabled():
                self._recorded = source
        return sources | {id(source)}

    def finish(
        self, run: MethodRun, structures: StructureArguments | None, writes: Sequence[Change], outside: Reach
    ) -> None:
        """Raise if the differentiated code took an input from a global, or advanced state that it used again."""
        if self._has_transformed and any(reach.has_workers for reach in run.reaches()):
            raise self._call.definition.error(
                self._method,
                "transforms code that may use another thread or process, where the transform would see nothing.",
                "Do that work on this thread, or in an opaque rule of its own.",
            )
        if not self._has_differentiated:
            return
        self._refuse_inputs_from_globals(run)
        if structures:
            self._refuse_records_in_copies(structures, writes)
            if structures.reach.may_ask_for_grad_mode() and not self._call.definition.is_converted:
                refuse_late_stores(run, writes)
        if may_advance(run.reaches()):
            raise one_step_ahead(self._call.definition, self._method, "an iterator")
        self._used -= self._undeclared
        if not self._used:
            return
        advanced = {id(functorch.raw(each)) for call in run.transformed for _, each in call.superseded()}
        advanced.update(
            self._reassigned, *(map(id, _superseded(change)) for change in (*writes, *outside.changes()))
        )
        for copy, source, version in self._copies.values():
            if id(source) in self._used and (id(source) in advanced or eager.version(copy) != version):
                raise one_step_ahead(self._call.definition, self._method, self._name(source))

    def _refuse_inputs_from_globals(self, run: MethodRun) -> None:
        """Raise if it differentiated by a copy of an input, in code that also finds the input itself elsewhere."""
        held = {id(each): each for each in self._held if each.is_leaf and each.requires_grad}
        shadowed = [
            each
            for each in held.values()
            if any(aliases(each, other) for other in self._by)
            and not any(each is other for other in self._by)
        ]
        if not shadowed:
            return
        for tensor in self._outside_reach().tensors:
            places = [
                at for own, at in zip(run.given, run.places) if own is not None and aliases(own, tensor)
            ]
            if places and any(tensor is each for each in shadowed):
                raise self._call.definition.error(
                    self._method,
                    f"differentiates code that also takes `{self._call.input_paths()[places[0]]}` from a global "
                    "or from a tensor's attribute, where it would count as a constant.",
                    "Have that code use the input, or an attribute of the module that is passed in.",
                )

    def _refuse_records_in_copies(self, structures: StructureArguments, writes: Sequence[Change]) -> None:
        """Raise if its code stored a tensor in the copy of a container that it also reaches by another way."""
        changed = {
            id(place.owner)
            for place, before, after in writes
            if not isinstance(place.owner, torch.nn.Module) and tensors_in(place.new_values(before, after))
        }
        copies = [each for each in structures.copies() if id(each[1]) in changed] if changed else []
        owners = {id(place.owner) for place, _ in self._outside_reach().contents} if copies else ()
        for path, _, original in copies:
            if self._call.part_ids.get(path, id(original)) in owners:
                raise self._call.definition.error(
                    self._method,
                    f"differentiates code that stores a tensor in its copy of `{path}`, and may look for it in the "
                    "original.",
                    "Have that code read it through the argument.",
                )

    def _outside_reach(self) -> Reach:
        """What the method and the code in its arguments can get hold of, other than through those arguments."""
        code = [self._method.function, *(each for slot in self._call.slots for each in slot.code())]
        attributes = [held for _, held in self._call.appearances.values()]
        return Reach(code, self._call.definition.homes, attributes)

    def _is_transforming(self) -> bool:
        """Whether the method has opened a transform that differentiates."""
        if (depth := functorch.depth()) > self._depth and functorch.innermost().key() != functorch.VMAP:
            return True
        opened = functorch.stack()[self._depth :] if depth > self._depth else ()
        is_dual = eager.in_dual_level() and not self._was_dual
        return is_dual or any(transform.key() != functorch.VMAP for transform in opened)

    def _parted(self, what: str) -> RuleError:
        return self._call.definition.error(
            self._method,
            f"differentiates by itself, which takes {what} for two tensors, "
            "but they are one and the rule's code compares with `is`.",
            "Say by an option that they are the same, or pass a clone as one of them.",
        )

    def _taken_for_constant(self, cached: Tensor) -> RuleError:
        return self._call.definition.error(
            self._method,
            f"differentiates code that reads {self._name(cached)}, which forward took or computed from its "
            "inputs and cached, so it would count as a constant.",
            "Fill the cache before you apply the rule, or do not cache it. If it is a constant, detach it.",
        )

    def _name(self, tensor: Tensor) -> str:
        slots = (slot for each in self._call.outcome.effects.edited.values() for slot in each.parts())
        paths = (
            layout.name + path
            for layout, sources, _ in (slot.rest for slot in slots if slot.kind == "edited")
            for path, source in zip(layout.paths, sources)
            if type(source) is not int and functorch.raw(source) is tensor
        )
        at = self._places.get(id(tensor))
        path = next(paths, None if at is None else self._call.input_paths()[at])
        return f"`{path}`" if path else "a tensor"


def _superseded(change: Change) -> Iterator[Any]:
    """The values that the change took out, or put others in place of or after."""
    place, before, after = change
    if isinstance(place, Items):
        yield from before if place.new_values(before, after) else place.new_values(after, before)
    elif isinstance(before, dict):
        for key in changed_keys(before, after):
            yield from tensors_in([before.get(key)]) if after.get(key) is not None else ()
