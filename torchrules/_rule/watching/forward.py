"""Watch `forward`: for tensors that reach it other than as inputs, and for what it leaves behind."""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchrules._errors import RuleError
from torchrules._rule import autocast
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.ops import (
    CASTS,
    ESCAPES,
    PIECEWISE_CONSTANT,
    ROUTINE,
    Op,
    OpKind,
    norm_arguments,
    op_of,
    tensors_in,
)
from torchrules._rule.reading.places import Change, Elements, Entries, Place, changes, keys_of
from torchrules._rule.reading.proof import Does
from torchrules._rule.reading.reach import Reach, may_advance
from torchrules._rule.reading.slots import CONSTANT_TYPES, Edited, Slot, holds_real_numbers
from torchrules._rule.record import NO_EFFECTS, Effects, Record
from torchrules._rule.watching.advanced import advances
from torchrules._rule.watching.buffers import filled_by, memoized_by
from torchrules._rule.watching.identity import refuse_stand_ins_as_keys
from torchrules._rule.watching.memory import aliases, base_of
from torchrules._rule.watching.reruns import written_by
from torchrules._rule.watching.watcher import Watcher, enclosing, is_inside_a_module
from torchrules._structures.dtypes import is_inexact
from torchrules._structures.layout import without_originals
from torchrules._structures.tree import flatten
from torchrules._torch import eager, functorch, triton_kernels
from torchrules._torch.compiler import tracing
from torchrules._torch.eager import autocast_active, grad_mode_block, is_tracked
from torchrules._torch.frames import never_compile

_TENSORS = (Tensor, torch.nn.Parameter)
#: Arguments of an op by which no real number can come back from Python.
_NO_VALUES = (Tensor, int, str, type(None), torch.Size, torch.dtype, torch.device)


class ForwardWatcher(Watcher):
    """Watches `forward`, and tells the tensors that it computes from those that it captures."""

    #: The tensors from outside that ops have used, by id, each with its version at that time.
    _outsiders: dict[int, tuple[Tensor, int]] = {}
    #: The ids of what it has computed from no input.
    _constants: set[int] = set()
    #: Where every op is seen, the ids of what does not vary with an input that is being differentiated.
    _steady: set[int] | None = None
    #: There, the other tensors that ops have made. One that outlives the run is in a cache, perhaps one of torch's.
    _varying: list[weakref.ref[Tensor]]
    #: There, whether an op has run that may change a tensor without returning it, as a norm does its statistics.
    _may_write_unseen = False
    _survivors: Sequence[Tensor] = ()
    #: There, the blocks that are open in which a module has switched grad mode off.
    _without_grad: Sequence[object] = ()
    #: Outsiders that it has written to.
    _written: Sequence[Tensor] = ()
    #: The parts of outsiders that it has changed, or given to code that may.
    _targets: Sequence[Tensor] = ()
    #: The ids of the constants into which it has written derived values, and so into every view of them.
    _filled: set[int] = set()
    #: Arrays and outsiders, with what they held before any value left torch.
    _values: Sequence[tuple[Place, Any]] = ()
    _usage: autocast.Usage | None = None
    #: Whether it has opened a transform, whose wrappers and views no op shows being made.
    _has_transformed = False
    _depth = 0
    #: The changes to what it reaches that were made before any value left torch.
    _earlier: Sequence[Change] = ()

    def __init__(
        self,
        call: Record,
        method: Method,
        tensors: Sequence[Any],
        places: Sequence[int],
        wanted: Sequence[int] = (),
    ) -> None:
        Watcher.__init__(self, call, method, tensors, places, wanted)
        #: The ids of the inputs and of what is computed from them. A captured tensor is older, so it has none.
        self.derived = set(map(id, self.given))
        if (self.structures or call.saved_state()) and wanted:
            self.is_careful = True
            self._steady = {id(own) for own, place in zip(self.given, places) if place not in wanted}
            self._varying = []
        self.is_careful |= call.definition.keeps_noise  # `ones_like(x)` must not count as derived.
        if call.autocast or call.is_transformed:
            self._depth = functorch.depth()
            self._usage = autocast.Usage(call.autocast) if call.autocast else None
            self.is_careful |= bool(call.autocast)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or self.inside_op:
            return func(*args, **(kwargs or {}))
        if func in ROUTINE and not (self.is_careful or autocast_active()):
            # The common case: arithmetic on what is its own.
            derived, is_derived = self.derived, False
            for arg in (*args, *kwargs.values()) if kwargs else args:
                if type(arg) in _TENSORS and id(arg) in derived:
                    is_derived = True
                elif type(arg) not in CONSTANT_TYPES:
                    break
            else:
                if is_derived:
                    result = func(*args, **kwargs) if kwargs else func(*args)
                    if type(result) is Tensor:
                        derived.add(id(result))
                    else:
                        derived.update(map(id, tensors_in((result,))))
                    return result
        op = op_of(func)
        if op.kind is OpKind.METADATA:
            if func is eager.set_grad_enabled and self._steady is not None:
                self._note_grad_mode(args[0])
            return func(*args, **(kwargs or {}))
        return self.as_one_op(op, func, args, kwargs or {})

    def note_start(self) -> None:
        if self.method.opaque:
            self._note_values()
            self.left_torch = True

    def see(
        self, op: Op, operands: list[Tensor], func: Callable[..., Any], args: Sequence[Any], kwargs: Any
    ) -> Any:
        self._has_transformed |= functorch.depth() != self._depth
        on_purpose = self.detaches(op)
        for tensor in operands:
            if (bare := self._admit(tensor, on_purpose)) is not tensor:
                args = _replaced(args, tensor, bare)
                kwargs = dict(zip(kwargs, _replaced(tuple(kwargs.values()), tensor, bare)))
        is_derived = any(map(self._is_derived, operands)) or (
            self.left_torch and not all(isinstance(arg, _NO_VALUES) for arg in (*args, *kwargs.values()))
        )
        if op.kind in ESCAPES and operands:
            self._note_escape(op, operands[0])
        versions = eager.versions(operands) if self._outsiders else ()
        result = Watcher.see(self, op, operands, func, args, kwargs)
        if changed := [each for each, old in zip(operands, versions) if eager.version(each) != old]:
            self._note_targets(op, args, changed)
        results = tensors_in((args[0] if op.name in ("__setitem__", "requires_grad=", "data=") else result,))
        if op.name == "data" and operands and id(operands[0]) in self._outsiders:
            self._note_outsider(result)
        if self._steady is not None:
            self._note_steady(self._steady, op, operands, results)
            self._may_write_unseen |= op.kind is OpKind.UNKNOWN or bool(
                norm_arguments(op, func, args, kwargs)
            )
        for tensor in results:
            is_in_place = any(tensor is operand for operand in operands)
            if is_derived and is_in_place and any(aliases(tensor, other) for other in self.outsiders()):
                self._written = [*self._written, tensor]
            if is_derived and is_in_place and not self._is_derived(tensor):
                self._filled = self._filled or set()
                self._filled.add(id(base_of(tensor)))
            if is_derived:
                self.derived.add(id(tensor))
            elif not is_in_place or op.kind is OpKind.AUTOGRAD:
                self.derived.discard(id(tensor))
                self._constants = self._constants or set()
                self._constants.add(id(tensor))
        if (self._usage or autocast_active()) and op.name not in CASTS and is_derived:
            self._note_precision(results)
        return result

    def _note_grad_mode(self, enabled: bool) -> None:
        """Follow the `no_grad` blocks of modules, which change nothing here, since grad mode is off already."""
        if (block := grad_mode_block(sys._getframe(2))) is None or self.call.is_transformed:
            return
        manager, is_entering = block
        others = [each for each in self._without_grad if each is not manager]
        is_off = is_entering and not enabled and is_inside_a_module()
        self._without_grad = [*others, manager] if is_off else others

    def _note_steady(self, steady: set[int], op: Op, operands: list[Tensor], results: list[Tensor]) -> None:
        is_steady = (
            self.detaches(op)
            or (self._without_grad and not torch.is_grad_enabled())
            or op.name in PIECEWISE_CONSTANT
            or all(
                id(each) in steady or not (is_inexact(each) and self._is_derived(each)) for each in operands
            )
        )
        if is_steady:
            steady.update(map(id, results))
            return
        self._varying += map(weakref.ref, results)
        if any(id(each) in steady and id(each) in map(id, operands) for each in results):
            steady.clear()  # It has written to one, which may be a view of any other.
        else:
            steady.difference_update(map(id, results))

    def lacks_history(self, tensor: Tensor) -> bool:
        varies = self._steady is not None and id(tensor) not in self._steady and self._is_door(tensor)
        return varies and Watcher.lacks_history(self, tensor)

    @property
    def changes_state(self) -> bool:
        has_written = any(eager.version(each) != version for each, version in self._outsiders.values())
        # It may draw from a generator that is out of sight, such as one that it seeds from the clock.
        is_random = self.call.definition.random or any(each.may_make_generator for each in self.reaches())
        may_draw = is_random and self.call.does(self.method) is Does.ANYTHING
        return bool(self.call.state or self.changes or has_written or may_draw or may_advance(self.reaches()))

    def outsiders(self) -> Sequence[Tensor]:
        return [tensor for tensor, _ in self._outsiders.values()]

    def _is_derived(self, tensor: Tensor) -> bool:
        if id(tensor) in self.derived or (self._has_transformed and id(tensor) not in self._constants):
            return True
        return bool(self._filled) and id(base_of(tensor)) in self._filled

    def _admit(self, tensor: Tensor, on_purpose: bool) -> Tensor:
        """The tensor as `forward` can use it. Raises if it is a captured one that is being differentiated."""
        bare = functorch.raw(tensor)
        if id(tensor) in self.derived or id(tensor) in self._constants:
            return tensor
        is_foreign_wrapper = bare is not tensor and not self._has_transformed
        if is_foreign_wrapper and functorch.is_batched_anywhere(tensor):
            raise self.captured(f"{_name_of(tensor)}, which vmap has batched")
        if not is_foreign_wrapper and (id(bare) in self._constants or self._owns(bare)):
            self.derived.add(id(tensor))
            return tensor
        on_purpose = on_purpose or id(tensor) in self.call.definition.stored
        if not on_purpose and is_tracked(tensor if is_foreign_wrapper else bare, self._is_recording()):
            raise self.captured(f"{_name_of(tensor)}, which needs a gradient")
        self._note_outsider(bare)
        self.is_careful = True  # A write to one of its views must be seen.
        return bare if is_foreign_wrapper else tensor

    def _note_outsider(self, tensor: Tensor) -> None:
        if id(tensor) not in self._outsiders:
            self._outsiders = {**self._outsiders, id(tensor): (tensor, eager.version(tensor))}

    def _owns(self, bare: Tensor) -> bool:
        outer = enclosing()
        is_view = bare.requires_grad and self._has_transformed and self.position_of(bare) is not None
        return (
            id(bare) in self.derived
            or is_view
            or (isinstance(outer, ForwardWatcher) and id(bare) in outer.derived)
        )

    def _is_recording(self) -> bool:
        """Whether autograd follows the call. Inside another rule's `forward`, that rule's call counts."""
        outer = enclosing()
        return self.call.grad_enabled or (isinstance(outer, ForwardWatcher) and outer.call.grad_enabled)

    def _note_escape(self, op: Op, tensor: Tensor) -> None:
        if not self.left_torch:
            # Nothing that has changed so far can be a number that came from a tensor.
            self._earlier, self.reach = self.reach.changes(), self.call.definition.reach()
            self._note_values()
        is_outsider = any(aliases(tensor, other) for other in self.outsiders())
        if (
            op.kind is OpKind.NUMBERS
            or op.name == "data"
            or not is_outsider
            or triton_kernels.only_reads(tensor)
        ):
            return
        self._targets = [*self._targets, tensor]
        if not self._may_leave_doors():
            return
        if tensor.is_cpu:
            self._values = [*self._values, (place := Elements(tensor, tensor), place.read())]
        else:  # Comparing would stall the device.
            self._written = [*self._written, tensor]

    def _note_values(self) -> None:
        if self._may_leave_doors() and not self._values:
            self._values = [pair for reach in self.reaches() for pair in reach.values()]

    def _may_leave_doors(self) -> bool:
        """Whether a derivative that can be differentiated might find a tensor that `forward` leaves outside."""
        derivatives = self.call.definition.derivatives
        return self.call.differentiated and not tracing() and not all(method.opaque for method in derivatives)

    def _note_precision(self, results: list[Tensor]) -> None:
        if self._usage is None:  # It has switched autocast on by itself.
            self._usage, self.is_careful = autocast.Usage(autocast.state()), True
            self._usage.has_island = len(self.derived) > len(self.given) + len(results)
        self._usage.note(results)
        if autocast_active() and not self._usage.has_module:
            self._usage.has_module = is_inside_a_module()

    def absorb(self, inner: Watcher) -> None:
        Watcher.absorb(self, inner)
        if self._usage and isinstance(inner, ForwardWatcher) and inner._usage:
            self._usage.has_island |= inner._usage.has_island

    def finish(self, results: list[Any]) -> list[Any]:
        # A captured tensor that is returned as it is meets no op.
        returned, results = results, [self._admit(result, False) for result in results]
        if self.structures:
            self.read.update(id(functorch.raw(result)) for result in results)
        if self._steady is not None:
            known = set(map(id, (*results, *self.given, *returned)))
            alive = (reference() for reference in self._varying)
            self._survivors = [each for each in alive if each is not None and id(each) not in known]
        if self.is_eventful and self.is_blind:
            for tensor in self.reach.tensors:
                if id(tensor) not in self._outsiders and self.position_of(tensor) is None:
                    self._admit(tensor, False)
        return Watcher.finish(self, results)

    def precision(self, results: Sequence[Tensor]) -> autocast.Precision:
        if (usage := self._usage) is None:
            return autocast.Precision()
        may_be_mixed = usage.has_module or (usage.has_island and usage.lowered)
        if may_be_mixed and self.call.definition.repeats_precision():
            # In any other precision it would differentiate another function.
            return autocast.Precision(self.call.autocast)
        return usage.precision([*self.given, *results])

    def has_read(self, index: int) -> bool:
        return id(functorch.raw(self.given[index])) in self.read

    def idle_parameters(self) -> tuple[int, ...]:
        """The indices of the parameters in the structures that it is known not to have read."""
        if self._steady is None or self.is_blind:
            return ()
        parts = (at for slot in self.call.structures() for at in slot.indices)
        return tuple(at for at in parts if not self.has_read(at) and self.is_parameter(at))

    def unread_state(self) -> tuple[tuple[int, int], ...]:
        """The buffers and parameters in the arguments that it did not read, which other code is free to change."""
        call = self.call
        if call.has_plain_data or call.traced or not call.differentiated or self.is_blind:
            return ()
        frozen, parts = set(call.frozen()), (at for slot in call.structures() for at in slot.indices)
        unread = (at for at in parts if not self.has_read(at) and at not in call.writable)
        return tuple(
            (at, eager.version(self.tensors[at])) for at in unread if at in frozen or self.is_parameter(at)
        )

    def varied_state(self) -> tuple[int, ...]:
        """The state that the derivative may read, and that may now vary with what is being differentiated."""
        state = [at for at in self.call.saved_state() if is_inexact(self.given[at])]
        is_seen = not (self.left_torch or self.is_blind or self._may_write_unseen)
        return tuple(at for at in state if not (is_seen and id(self.given[at]) in (self._steady or ())))

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether it is known to have made the tensor from the values of no input."""
        is_seen = not (self.left_torch or self._filled or self.is_blind)
        return is_seen and id(tensor) in self._constants and not self._is_derived(tensor)

    def effects(self, marked: Sequence[Tensor]) -> tuple[Effects, bool]:
        """What `forward` did that bears on the derivative, and whether it left Python values for that to find.

        The `marked` results are those that it gave attributes.
        """
        call = self.call
        found = [*self.reach.changes(), *self.writes, *self._written_values()]
        refuse_stand_ins_as_keys(self, [*self._earlier, *found])
        if not self.structures:  # Then the inputs had no attributes.
            found += [
                Change(Entries(t, vars(t)), {}, vars(t)) for t in self.given if vars(t) and not tracing()
            ]
        self.changes = [*self._earlier, *found]
        if marked and not tracing():
            found += self._attribute_changes(marked)
        is_open = (
            call.differentiated
            and not (tracing() or call.definition.is_converted)
            and not all(map(call.is_closed, call.definition.derivatives))
        )
        read = [
            (t, version) for t, version in self._outsiders.values() if is_open and eager.version(t) == version
        ]
        targets = self.outsiders() if self.reach.has_extension else self._targets
        filled = filled_by(self, targets, self._constants) if is_open else []
        memoized = memoized_by(self, self._constants.union(self._outsiders)) if is_open else []
        evaluations = self.evaluations.recorded(bool(self.changes or call.state)) if self.evaluations else {}
        if not call.differentiated or not (
            found or self._earlier or self._written or self._survivors or read or filled or memoized
        ):
            has_any = self.draws or evaluations
            return Effects(self.draws, evaluations=evaluations) if has_any else NO_EFFECTS, False
        left = [value for change in found for value in change.place.new_values(change.before, change.after)]
        fresh = Reach((), frozenset(), left)
        tensors = [
            *self._written,
            *fresh.tensors,
            *(c.place.holder for c in found if type(c.place) is Elements),
        ]
        doors = [t for t in tensors if isinstance(t, Tensor) and self._is_door(t)]
        earlier = [
            value for place, before, after in self._earlier for value in place.new_values(before, after)
        ]
        doors += [tensor for tensor in Reach((), frozenset(), earlier).tensors if id(tensor) in self.derived]
        why = "a tensor that forward left outside its results under vmap, where it belongs to no example"
        self._refuse_kept_copies(doors)
        computed = [t for t in (*doors, *self._survivors) if is_inexact(t)]
        cached = [t for t in computed if id(t) not in (self._steady or ())]
        stored = [t for t in (*computed, *fresh.tensors) if is_inexact(t)]
        unreadable = [(t, why) for t in doors if functorch.is_batched_anywhere(t)]
        effects = Effects(self.draws, doors, stored, cached, unreadable=unreadable, memoized=memoized)
        if is_open:
            effects.evaluations = evaluations
            effects.advanced, effects.read = advances(self.changes, self.parts), read
            effects.filled, effects.written = filled, written_by(self) if self.structures else ()
        if self.structures and self.writes:
            self._note_edits(effects)
        if not (
            effects.draws
            or effects.side_doors
            or effects.edited
            or effects.cached
            or effects.advanced
            or effects.written
            or effects.read
            or effects.memoized
            or effects.filled
            or effects.evaluations
        ):
            effects = NO_EFFECTS
        return effects, self.left_torch and self._leaves_numbers(found, marked)

    def _attribute_changes(self, marked: Sequence[Tensor]) -> list[Change]:
        """The attributes of these results, apart from the arguments that are constants."""
        constants = {id(own) for at, own in enumerate(self.given) if not self.is_differentiated(at)}
        return [
            Change(
                Entries(each, vars(each)), {}, {k: v for k, v in vars(each).items() if id(v) not in constants}
            )
            for each in marked
        ]

    def _note_targets(self, op: Op, args: Sequence[Any], changed: list[Tensor]) -> None:
        """Note the parts of outsiders that an op has changed. Each layer may have a row of its own in one tensor."""
        for tensor in (each for each in changed if any(aliases(each, other) for other in self.outsiders())):
            part = tensor[args[1]] if op.name == "__setitem__" and not tensors_in(args[1:2]) else tensor
            self._targets = [*self._targets, part if aliases(part, tensor) else tensor]

    def _refuse_kept_copies(self, doors: list[Tensor]) -> None:
        """Raise if `forward` has stored the copy that it got of a structure's tensor, which would go stale."""
        call = self.call
        for at in (at for slot in call.structures() for at in slot.indices if at in call.copied):
            if any(aliases(door, self.given[at]) for door in doors):
                raise call.definition.error(
                    self.method,
                    f"stores `{self.path_of(at)}` or a view of it, but under `mutates` it has only a copy of that.",
                    "Store it before you apply the rule, or keep what forward changes in an argument of its own.",
                )

    def _written_values(self) -> list[Change]:
        """The outside arrays that `forward` has ever written to, since writing equal values leaves no trace."""
        scratch = self.call.definition.scratch
        scratch.update({id(change.place.holder): change.place.holder for change in changes(self._values)})
        return [Change(place, held, held) for place, held in self._values if id(place.holder) in scratch]

    def _is_door(self, tensor: Tensor) -> bool:
        may_be_unseen = self.left_torch or self.reach.is_blind
        return self._is_derived(tensor) or (may_be_unseen and id(tensor) not in self._constants)

    def _leaves_numbers(self, found: list[Change], marked: Sequence[Tensor]) -> bool:
        """Whether real numbers that are no tensor were put where a derivative can look."""
        definition = self.call.definition
        written = [c for c in found if any(map(holds_real_numbers, c.place.new_values(c.before, c.after)))]
        if not written:
            return False
        asked = (
            [value for slot, value in self.structures.lent if self._is_asked(slot)] if self.structures else []
        )
        asked += [vars(tensor) for tensor in (*self.given, *marked)]
        seen = Reach([method.function for method in definition.derivatives], definition.homes, asked)
        return any(
            seen.covers(change) and not seen.only_writes(change.place, key)
            for change in written
            for key in keys_of(change)
        )

    def _is_asked(self, slot: Slot) -> bool:
        pairs = zip(self.call.definition.arguments, self.call.slots)
        return any(name in self.call.definition.requested and slot in own.parts() for name, own in pairs)

    def _note_edits(self, effects: Effects) -> None:
        """Record the structures as `forward` left them, which is how the derivative will see them."""
        named = enumerate(zip(self.call.definition.arguments, self.call.slots))
        effects.edited = {
            at: self._edited(slot, effects)
            for at, (name, slot) in named
            if name in self.call.definition.requested
        }

    def _edited(self, slot: Slot, effects: Effects) -> Slot:
        if slot.kind == "tuple":
            return slot._replace(rest=tuple(self._edited(part, effects) for part in slot.rest))
        if slot.kind != "structure":
            return slot
        assert self.structures
        value = next(value for own, value in self.structures.lent if own is slot)
        indices = {id(tensor): index for index, tensor in enumerate(self.given)}
        try:
            leaves, layout = flatten(value, slot.rest.name)
            # A write to what was only a copy would not reach the caller.
            copies = {id(part) for _, part, _ in self.structures.copies()}
            layout = layout._replace(root=without_originals(layout.root, copies))
        except RuleError:
            if slot.indices:
                raise
            return slot._replace(kind="constant", rest=value)  # As `take_option` would find.
        sources: list[Any] = []
        replaced: dict[int, int] = {}
        for leaf, path in zip(leaves, layout.paths):
            old = slot.start + slot.rest.paths.index(path) if path in slot.rest.paths else None
            old = old if old is not None and self.has_read(old) else None
            is_batched = functorch.is_batched_anywhere(leaf)
            if indices.get(id(leaf), -1) in slot.indices:
                sources.append(index := indices[id(leaf)])
                if slot.rest.paths[index - slot.start] != path:
                    effects.moved = [*effects.moved, index]
            elif is_batched or old is not None:
                with functorch.Outside():
                    sources.append(torch.zeros(leaf.shape, dtype=leaf.dtype, device=leaf.device))
                if (
                    old is not None
                    and old in self.wanted
                    and not any(each is self.given[old] for each in leaves)
                ):
                    replaced[len(sources) - 1] = old
                how = "assigned under vmap" if is_batched else "both used and replaced"
                why = f"`{layout.name}{path}`, which forward {how}, so it is unclear which value is meant"
                effects.unreadable = [*effects.unreadable, (sources[-1], why)]
            else:
                sources.append(leaf)
        inputs = [each if type(each) is int else replaced.get(at) for at, each in enumerate(sources)]
        return slot._replace(kind="edited", rest=Edited(layout, sources, inputs))


never_compile(ForwardWatcher.__torch_function__)


def _replaced(value: Any, old: Tensor, new: Tensor) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_replaced(item, old, new) for item in value)
    return new if value is old else value


def _name_of(tensor: Tensor) -> str:
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").split(".")[0] not in ("torch", "torchrules"):
            for name, value in (*frame.f_locals.items(), *frame.f_globals.items()):
                if value is tensor:
                    return f"the captured tensor `{name}`"
            break
        frame = frame.f_back
    return "a captured tensor"
