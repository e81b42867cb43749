"""One application of a rule: from the arguments of `apply` to a primitive, and on to its results."""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from torchrules import _events
from torchrules._errors import RuleError
from torchrules._rule import autocast, derivative, forward, in_place, inlining, projection
from torchrules._rule.opaque.forward import compute_opaquely
from torchrules._rule.primitives.active_override import standing_in
from torchrules._rule.primitives.announce import announced, here
from torchrules._rule.primitives.dispatch import bind
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.failures import Untraceable
from torchrules._rule.reading.proof import Does, is_plain_data
from torchrules._rule.reading.slots import CONSTANT_TYPES, Meta, Slot, is_size, meta_of, take, take_each
from torchrules._rule.record import Outcome, Record
from torchrules._rule.stale_attributes import attributes_in, stale_candidates
from torchrules._rule.watching.identity import known_inputs
from torchrules._rule.watching.stored import guard_at_each_level
from torchrules._rule.written_vmap import run_written_vmap
from torchrules._structures.appearance import appearance_of
from torchrules._structures.dtypes import is_inexact
from torchrules._structures.tree import named_parts
from torchrules._torch import compiler, eager, functorch
from torchrules._torch.reads import count_as_read
from torchrules._torch.saved_hooks import is_checkpointing


def take_arguments(definition: Definition, values: Sequence[Any]) -> tuple[list[Slot], list[Tensor]]:
    """Split one value for each of `definition.arguments` into slots and tensors. Dynamo traces this."""
    tensors: list[Tensor] = []
    slots = []
    for name, value in zip(definition.arguments, values):
        if name == definition.packed_input:
            slots.append(take_each(value, name, tensors))
        elif name in definition.inputs:
            slots.append(take(value, name, tensors))
        else:
            slots.append(take_option(value, name, tensors))
    return slots, tensors


def take_option(value: Any, name: str, tensors: list[Tensor]) -> Slot:
    try:
        return take(value, name, tensors)
    except RuleError:  # An option need not be rebuilt. Any tensor that it hides counts as captured.
        return Slot("constant", len(tensors), len(tensors), value)


class Call(Record):
    """One application of a rule, as the primitive that autograd and the transforms see."""

    quiet = False
    #: Makes a context for the runs that are still to come. An `override` sets it.
    surround: Callable[[], AbstractContextManager[Any]] | None = None

    def apply(self, tensors: Sequence[Tensor], values: Sequence[Any] = ()) -> list[Tensor]:
        """The tensors of the output. `values` are the caller's own arguments, where those are at hand."""
        inputs = self._prepare(tensors, values)
        try:
            outputs = bind(self, inputs)[: self.output_count]
        finally:
            if self.originals:
                self._let_go()
        if self.is_transformed and self.stored:
            guard_at_each_level(self, inputs)
        if self.callers:
            self.remember(tensors)
        if self.outcome.effects.draws and self.is_transformed and not self.random:
            self._refuse_undeclared_draws(tensors)
        for at in self.outcome.constants:
            outputs[at] = outputs[at].detach()
        if self.writable:
            in_place.write_back(self, tensors, inputs, outputs)
        return self.with_attributes(outputs) if self.outcome.attributes else outputs

    def with_attributes(self, outputs: list[Tensor]) -> list[Tensor]:
        """The outputs, with the attributes that `forward` gave those that they stand for."""
        for at, attributes in self.outcome.attributes:
            if at < self.output_count:
                vars(outputs[at]).update(attributes)
        return outputs

    def _prepare(self, tensors: Sequence[Tensor], values: Sequence[Any]) -> list[Tensor]:
        """Note the circumstances of the call. Returns its tensors, with those that are constants detached."""
        definition = self.definition
        self.quiet, self.traced, self.grad_enabled = here.quiet, compiler.tracing(), torch.is_grad_enabled()
        self.autocast = autocast.state() if eager.autocast_active() else ()
        self.is_transformed = functorch.innermost() is not None or eager.in_dual_level()
        self.subclasses_dispatch = eager.subclasses_dispatch() and not definition.is_converted
        self.stored = {}
        if self.is_transformed and eager.function_mode_active():
            count_as_read(tensors)
        self.has_plain_arguments = self.carried is None and all(map(_is_plain, self.slots))
        self.has_plain_data = self.has_plain_arguments or (
            self.carried is None and all(map(holds_plain_data, self.slots))
        )
        if self.traced:
            self.defers_forward, self.defers_derivative = inlining.choose(self)
        else:
            self._note_appearances(tensors)
        # A module may hold what it stored under an earlier transform.
        inputs = list(tensors if self.has_plain_arguments else map(functorch.without_dead_wrappers, tensors))
        if values and not self.has_plain_arguments:
            self.leaves, self.originals = tensors, {}
            for slot, value in zip(self.slots, values):
                _note_originals(slot, value, self.originals)
            if self.grad_enabled and not (self.traced or eager.in_dual_level() or self.has_plain_data):
                self.maybe_stale = stale_candidates(self.structures(), list(map(functorch.raw, inputs)))
        if definition.is_converted:
            self.random = any(randomness != "error" for _, randomness in functorch.open_vmaps())
        if definition.stored:
            self._detach_stored(tensors, inputs)
        if definition.options or definition.nondifferentiable or self.carried:
            self._detach_constants(inputs)
        if definition.mutates:
            in_place.prepare(self, tensors, inputs)
        tied = (
            ()
            if self.has_plain_arguments
            else [s.start + at for s in self.structures() for at in s.rest.tied]
        )
        has_ties = tied or len(set(map(id, inputs))) < len(inputs)
        if has_ties and definition.reach(self.brought()).compares_identity:
            ids, self.tied = list(map(id, inputs)), tied
            self.ties = {at: first for at, each in enumerate(ids) if (first := ids.index(each)) < at}
        does = list(map(self.does, definition.methods.values()))  # `forward` is the first.
        if max(does) > Does.PURE or not self.has_plain_arguments:
            self.themselves, self.callers = known_inputs(self, tensors), list(map(id, tensors))
        if does[0] > Does.NUMBERS or self.state:
            self.tracked = [at for at, tensor in enumerate(inputs) if eager.is_tracked(tensor)]
            self.computed = [at for at, tensor in enumerate(tensors) if not tensor.is_leaf]
        return inputs

    def remember(self, tensors: Sequence[Tensor]) -> None:
        """Keep those of the caller's tensors that the derivative asks for, and may know once `forward` has run."""
        known = {} if self.traced or not self.differentiated else known_inputs(self, tensors)
        # A Function is given all its inputs as themselves, but a checkpoint must be able to free the computed ones.
        held = [
            at
            for at in known
            if not self.definition.is_converted or (known[at].is_leaf and known[at].requires_grad)
        ]
        self.themselves = {at: known[at] for at in held if at in self.kept and at not in self.state}

    def _note_appearances(self, tensors: Sequence[Tensor]) -> None:
        self.appearances = dict(enumerate(map(appearance_of, tensors)))
        for cls, attributes in self.appearances.values():
            if attributes:
                self.attributes = self.attributes.union(attributes)
            if cls is not Tensor and cls is not torch.nn.Parameter:
                self.has_plain_arguments = self.has_plain_data = False

    def _detach_stored(self, tensors: Sequence[Tensor], inputs: list[Tensor]) -> None:
        """Make constants of what earlier calls stored, unless the caller passes it as an input by itself."""
        bare = {part.start for slot in self.input_slots for part in slot.parts() if part.kind == "tensor"}
        for at, tensor in enumerate(tensors):
            if at not in bare and id(tensor) in self.definition.stored:
                inputs[at] = inputs[at].detach()

    def _detach_constants(self, tensors: list[Tensor]) -> None:
        definition, forbidden = self.definition, []
        named = [*zip(definition.arguments, self.slots), *([("", self.carried)] if self.carried else [])]
        for name, slot in named:
            is_option = name not in definition.inputs
            for index in slot.indices if is_option or name in definition.nondifferentiable else ():
                if is_option and eager.is_tracked(tensors[index], self.grad_enabled):
                    if slot.kind == "tensor":
                        raise definition.error(
                            definition.forward,
                            f"got a tensor that needs a gradient as the option `{name}`. Options get none.",
                            f"Make `{name}` a positional parameter and return its gradient, or pass {name}.detach().",
                        )
                    forbidden.append(index)
                if self.is_transformed and torch.is_inference_mode_enabled():  # A wrapper has no alias there.
                    tensors[index] = functorch.outside_inference_mode(tensors[index].detach)
                elif self.is_transformed or tensors[index].requires_grad:
                    tensors[index] = tensors[index].detach()
        self.forbidden = forbidden

    def _let_go(self) -> None:
        """Hold the caller's inputs only weakly from now on, since the graph must not keep them alive."""
        self.leaves, kept = (), {}
        for layout in (slot.rest for slot in self.structures()) if self.outcome.effects.written else ():
            parts = named_parts(layout, self.originals[layout.name]())
            self.part_ids = {**self.part_ids, **{path: id(each) for path, each in parts.items()}}
        for name, original in self.originals.items():
            if name in self.definition.options:
                kept[name] = original
            elif type(value := original()).__weakrefoffset__:
                kept[name] = weakref.ref(value)
        self.originals = kept

    def _refuse_undeclared_draws(self, tensors: Sequence[Tensor]) -> None:
        batched = set().union(*map(functorch.batch_levels, tensors))
        for level, randomness in functorch.open_vmaps():
            is_looped = level in batched and self.definition.forward.opaque
            if (randomness == "different" and level not in batched) or (randomness == "same" and is_looped):
                raise self.definition.error(
                    self.definition.forward,
                    f"draws random numbers without saying so, and so cannot follow randomness={randomness!r}.",
                    "Declare `random = True`.",
                )

    def run(self, mode: _events.Mode, work: Callable[[], Seeds]) -> Seeds:
        if _events.observers and not self.quiet:
            work = functools.partial(announced, self.definition.rule, mode, work, lambda: self.output_count)
        if not self.traced and self.surround is None:
            return work()
        with (
            (self.surround or nullcontext)(),
            compiler.real_tensors_allowed() if self.traced else nullcontext(),
        ):
            return work()

    def will_differentiate(self, wanted: Sequence[bool]) -> None:
        self.differentiated = True
        if self.definition.takes_needs:
            self.needed = [at for at, is_wanted in enumerate(wanted) if is_wanted or at in self.needed]

    def returns_views(self) -> bool:
        return standing_in.for_a_view is self.definition.rule and not (self.is_transformed or self.traced)

    def incidental(self, inputs: Sequence[Tensor], is_checkpointed: bool) -> set[int]:
        parts = (
            set() if self.has_plain_arguments else {at for slot in self.structures() for at in slot.indices}
        )
        if not is_checkpointed:  # What a validation pass left on a module cannot be saved.
            return {
                *dict(self.outcome.unread),
                *(at for at in parts if functorch.raw(inputs[at]).is_inference()),
            }
        parts -= {index for _, index in self.outcome.kept_inputs}  # A residual is there both times.
        loose = {at for slot in self.structures() for at in attributes_in(slot) if inputs[at].is_leaf}
        loose.update(self.unlinked)
        return {*self.state, *(at for at in parts if _may_be_left_over(inputs[at]) or at in loose)}

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        found = run_written_vmap(self, inputs) if "vmap" in self.definition.methods else None
        return self.conclude(inputs, *(found or self._compute(inputs)))

    def _compute(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Outcome]:
        if not (self.definition.forward.opaque or self.defers_forward):
            try:
                return forward.compute(self, inputs)
            except Untraceable:
                # A closed one has left nothing behind, and can start again with one example at a time.
                may_loop = self.is_closed(self.definition.forward) and not (self.traced or self.writable)
                if not (may_loop and functorch.open_vmaps()):
                    raise
        return compute_opaquely(self, inputs)

    def conclude(self, inputs: Sequence[Tensor], results: list[Tensor], outcome: Outcome) -> list[Tensor]:
        """Record and check what `forward` gave, and return its results."""
        self.describe(list(map(meta_of, inputs)), list(map(meta_of, results)), outcome)
        if self.differentiated and not (self.has_plain_arguments or self.traced) and is_checkpointing():
            held = self.incidental(inputs, True).intersection(self.kept).difference(self.state)
            self.held = {at: eager.version(inputs[at]) for at in held}
        if self.definition.partials:
            projection.check_elementwise(self)
        if self.differentiated and not any(map(is_inexact, results[: self.output_count])):
            self._refuse_exact_output()
        if self.writable:
            in_place.conclude(self, inputs, results)
        return results

    def _refuse_exact_output(self) -> None:
        definition = self.definition
        if not (definition.is_converted or definition.constant_outputs):
            raise definition.mistake(
                definition.forward,
                f"returned only {self.result_metas[0].dtype}, which has no gradient, so no derivative would run.",
                'Cast it, as in `.to(x.dtype)`. If no gradient is meant, declare `nondifferentiable = ("out",)`.',
            )

    def describe(self, input_metas: list[Meta], result_metas: list[Meta], outcome: Outcome) -> None:
        """Record the shapes and the outcome of `forward`, and choose the tensors to save for the derivative."""
        definition, count = self.definition, len(input_metas)
        self.input_metas, self.result_metas, self.outcome = input_metas, result_metas, outcome
        self.output_count = outcome.out.stop
        kept: list[int] = []
        for name, slot in zip(definition.arguments, self.slots):
            if definition.saves(name, outcome.residuals):
                kept += range(slot.start, slot.stop)
        kept += self.carried.indices if self.carried else ()
        kept += range(
            count + (0 if "out" in definition.requested else self.output_count), count + len(result_metas)
        )
        if replaced := dict(outcome.kept_inputs):
            kept = sorted({*(at for at in kept if at - count not in replaced), *replaced.values()})
        self.kept = kept

    vjp, jvp = derivative.vjp, derivative.jvp


def _may_be_left_over(tensor: Tensor) -> bool:
    return not tensor.requires_grad or (tensor.is_leaf and not isinstance(tensor, torch.nn.Parameter))


def _is_plain(slot: Slot) -> bool:
    if slot.kind == "tuple":
        return all(map(_is_plain, slot.rest))
    is_constant = slot.kind == "constant"
    return slot.kind == "tensor" or (
        is_constant and (type(slot.rest) in CONSTANT_TYPES or is_size(slot.rest))
    )


def holds_plain_data(slot: Slot) -> bool:
    """Whether an argument is made only of tensors, immutable constants, built-in containers and records."""
    if slot.kind == "tuple":
        return all(map(holds_plain_data, slot.rest))
    return is_plain_data(slot.rest.root) if slot.kind == "structure" else _is_plain(slot)


def _note_originals(slot: Slot, value: Any, originals: dict[str, Callable[[], Any]]) -> None:
    if slot.kind == "structure":
        originals[slot.rest.name] = lambda: value
    for part, item in zip(slot.rest, value) if slot.kind == "tuple" else ():
        _note_originals(part, item, originals)
