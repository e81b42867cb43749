"""The op that stands for a rule in an exported program and keeps its derivative, or is replaced by its `forward`."""

import contextlib
import functools
import itertools
import json
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule import autocast, in_place, keys
from torchrules._rule.by_autograd import plain_forward
from torchrules._rule.call import Call, holds_plain_data
from torchrules._rule.primitives.active_override import under_override
from torchrules._rule.primitives.deferred import library, tied_to
from torchrules._rule.primitives.tripwire import tripwire
from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.failures import explain_failure
from torchrules._rule.reading.ops import tensors_in
from torchrules._rule.reading.places import Change, Entries, changed_keys
from torchrules._rule.reading.reach import Reach, undone
from torchrules._rule.reading.settings import Settings
from torchrules._rule.reading.slots import SYMBOLS, Slot, is_size, meta_of, originals_in, take
from torchrules._rule.reading.symbols import on_the_record
from torchrules._structures.appearance import appearance_of, with_appearance
from torchrules._structures.classes import reaches_tensors
from torchrules._structures.dtypes import is_coarse, is_inexact
from torchrules._structures.layout import Constant
from torchrules._torch import compiler, dispatcher, dynamo, functorch
from torchrules._torch.eager import is_tracked
from torchrules._torch.frames import traced_whole_or_not_at_all
from torchrules._torch.probes import unobserved

#: The op returns only tensors. Its kernel leaves here how they fit together.
_latest = threading.local()


def apply_as_op(
    rule: type,
    slots: Sequence[Slot],
    tensors: list[Tensor],
    stays: bool = False,
    attributes: Sequence[keys.Attribute] = (),
) -> tuple[list[Tensor], Slot]:
    """Apply a rule as one op. With `stays`, even a compiler leaves that in its graph, unless it differentiates it."""
    key, sizes = keys.encode(rule, slots, stays, attributes)
    definition = rule._runner.definition  # type: ignore[attr-defined]
    forward = definition.forward
    is_told = forward.opaque and "output_like" in definition.methods
    may_vary = torch.compiler.is_exporting() and not forward.opaque and forward.proof().may_read_settings
    if compiler.tracing() and (is_told or may_vary):
        with compiler.off_the_record(), unobserved():
            _open(key, [meta_of(tensor).zeros() for tensor in tensors] if is_told else tensors, sizes)
        key = keys.with_numbers(key, numbers) if (numbers := _numbers_in(_latest.out)) else key
    if compiler.tracing() and torch.compiler.is_exporting():
        _refuse_passing_settings(definition)
    _latest.written = []
    results, out = torch.ops.torchrules.apply(key, tensors, sizes), _latest.out
    if _latest.written:
        _follow_writes(definition, _latest.written)
    for at, index in _latest.changed:
        old, new = tensors[index], results[at]
        # Lowering turns `copy_` into an op that has no derivative.
        is_trained = at < out.stop and is_inexact(new) and not is_coarse(new)
        results[at] = old.fill_(-0.0).add_(new) if is_trained else old.copy_(new)
    return results[: out.stop], on_the_record(out, [*tensors, *results], sizes)


@functools.lru_cache(maxsize=1024)
def _fields(key: str) -> dict[str, Any]:
    return json.loads(key)  # type: ignore[no-any-return]


@traced_whole_or_not_at_all
def _open(key: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    rule, slots = keys.decode(_fields(key), sizes)
    runner = rule._runner  # type: ignore[attr-defined]
    if dynamo.dynamo_is_tracing():
        dynamo.keep_out_of_disk_cache()
    if compiler.tracing() and not torch.compiler.is_exporting():
        runner.announce_traced()
    tensors = _with_attributes(rule, _fields(key), tensors, may_lack=compiler.tracing())
    state = keys.autocast_of(_fields(key)) or autocast.state()
    apply: Callable[..., list[Tensor]] = functools.partial(autocast.under(state, _apply), rule)
    has_override = len(slots) > len(runner.definition.arguments)
    # The program runs `forward` itself. What this trace left in a count or a cache would be false.
    is_trial = compiler.tracing() and torch.compiler.is_exporting()
    with _leaving_nothing(runner.definition, slots) if is_trial else contextlib.nullcontext():
        results = under_override(apply, slots, tensors) if has_override else apply(slots, tensors)
    told = _fields(key).get("numbers", ())
    for expected, number in zip(told, _numbers_in(_latest.out) if told else ()):
        if None not in (expected, number) and expected != number:
            raise runner.definition.error(
                runner.definition.forward,
                f"returned the number {number}, but the program was exported for {expected}.",
                "Return a number that depends on values, or on a setting that changes, as a tensor.",
            )
    return results


@contextlib.contextmanager
def _leaving_nothing(definition: Definition, slots: Sequence[Slot]) -> Iterator[None]:
    """Undo what `forward` writes in an export. Raise if it stores a tensor in an argument."""
    reaches = [definition.reach(), arguments := Reach((), frozenset(), originals_in(slots))]
    with (
        undone(reaches) as written,
        dispatcher.writes_simulated() if reaches[0].tensors else contextlib.nullcontext(),
    ):
        yield
        if any(reaches_tensors(place.new_values(old, new)) for place, old, new in arguments.changes()):
            raise _stores_a_tensor(definition)
    _latest.written = written


def _follow_writes(definition: Definition, written: list[Change]) -> None:
    """Show the model the numbers that `forward` wrote, until its trace ends. Raise then if it holds a stale value."""
    entries = [change for change in written if isinstance(change.place, Entries)]
    replaced = tensors_in(place.new_values(new, old) for place, old, new in entries)

    def refuse_old_tensors(used: Any) -> None:
        if any(id(each) in used for each in replaced):
            raise _stores_a_tensor(definition)

    def refuse_old_values(used: Any) -> None:
        refuse_old_tensors(used)
        for read, (place, before, after) in itertools.product(definition.reach().among(used)[0], entries):
            if read.holder is place.holder and read.read().keys() & changed_keys(before, after):
                raise definition.error(
                    definition.forward,
                    "changes something that the model reads too, which a strict export would not follow.",
                    "Return the new value from forward, and pass it on.",
                )

    if dynamo.dynamo_is_tracing():
        dynamo.when_traced(refuse_old_values)
        return
    compiler.when_recorded(refuse_old_tensors)
    # A flag may say that a tensor is filled, which it is not, and a trace that fails takes nothing back.
    if definition.reach().tensors or any(reaches_tensors(p.new_values(old, new)) for p, old, new in written):
        return
    for change in written:
        if compiler.when_recorded(functools.partial(_take_back, change)):
            change.place.patch(change.before, change.after)


def _take_back(change: Change, used: object) -> None:
    change.place.patch(change.after, change.before)


def _stores_a_tensor(definition: Definition) -> RuleError:
    return definition.error(
        definition.forward,
        "stores a tensor where the model can read it, which an exported graph would not follow.",
        "Return that tensor from forward, and pass it on.",
    )


def _with_attributes(
    rule: type, fields: dict[str, Any], tensors: list[Tensor], may_lack: bool
) -> list[Tensor]:
    """The tensors, with the Python attributes that they had in the export. Saving a program drops those."""
    tensors = list(tensors)
    for at, name, *stored in fields.get("attributes", ()):
        cls, own = appearance_of(tensors[at])
        real = appearance_of(compiler.real_behind(tensors[at]))[1] if compiler.tracing() else {}
        if name not in own and (name in real or stored):
            value = real[name] if name in real else stored[0]
            tensors[at] = with_appearance(tensors[at].view_as(tensors[at]), (cls, {**own, name: value}))
        elif name not in own and not may_lack:
            raise RuleError(
                f"{rule.__name__} may read the attribute `{name}` of a tensor, which is lost when a program is "
                "saved or decomposed.\nSet it again after loading, or pass that value as an option."
            )
    return tensors


def _numbers_in(out: Slot) -> list[Any]:
    """The Python numbers in an output, with `None` for one that is symbolic."""
    values = [node.value for node in out.nodes() if isinstance(node, Constant)]
    flat = [each for value in values for each in (value if type(value) in (tuple, torch.Size) else [value])]
    return [
        None if isinstance(each, SYMBOLS) else each
        for each in flat
        if isinstance(each, (int, float, *SYMBOLS))
    ]


def _refuse_passing_settings(definition: Definition) -> None:
    """Raise when the model's trace ends, if a setting of this call has changed by then. A program keeps none."""
    before = Settings(definition.reach().readable(), ())

    def check(constants: Collection[int]) -> None:
        reach = definition.reach()
        for key, change in before.changes(reach.readable()):
            if isinstance(key, str) and reach.may_load(key, change.place):
                raise RuleError(
                    f"{definition.name} reads `{key}`, which this model changes around the call. An exported "
                    "program reads it when it runs, and makes no such change.\nPass that value as an option."
                )

    if before.has_contents:
        compiler.when_recorded(check)


def _apply(rule: Any, slots: Sequence[Slot], tensors: list[Tensor]) -> list[Tensor]:
    runner = rule._runner
    call = Call(runner.definition, runner.attach, slots)
    # The op changes nothing. It works on copies, and returns those after the outputs.
    copies = {index: tensors[index].clone() for index in in_place.declared(runner.definition, slots)}
    outputs = call.apply([copies.get(index, tensor) for index, tensor in enumerate(tensors)])
    # One layout on every path, since the graph around the op was traced for it.
    results = [result.contiguous() for result in (*outputs, *(c.detach().clone() for c in copies.values()))]
    if compiler.tracing() and call.outcome.out.kind != "tensor":
        _refuse_unknown_numbers(call, results)
    state = set(call.state).difference(index for _, index in call.outcome.changed)
    _latest.out = call.outcome.out
    _latest.changed = [*call.outcome.changed, *(p for p in enumerate(copies, len(outputs)) if p[1] in state)]
    sources = [functorch.raw(tensor) for tensor in tensors if is_inexact(tensor)]
    if sources and ((_is_lowering() and functorch.depth()) or compiler.recording_for_others()):
        # Here the op could not stay whole. What replaces it must refuse to be trained.
        with functorch.Outside():
            zero = torch.ops.torchrules.lowered(rule.__name__, sources)
        results = [tied_to(zero, result) for result in results]
    return results


def _refuse_unknown_numbers(call: Call, results: list[Tensor]) -> None:
    """Raise if the output holds a number that depends on values, since the op returns only tensors."""
    numbers = [
        each
        for value in call.outcome.out.code()
        for each in (value if is_size(value) and isinstance(value, tuple) else [value])
    ]
    sizes = [size for result in results for size in result.shape]
    if compiler.unknowns_in(numbers, SYMBOLS) - compiler.unknowns_in(sizes):
        raise call.definition.error(
            call.definition.forward,
            "returns a Python number that depends on values, which an exported rule cannot pass on.",
            "Return it as a tensor, and call `.item()` outside the rule.",
        )


def decompositions() -> Any:
    """A table for `program.run_decompositions`: torch's default one, with each rule replaced by its `forward`.

    The program that results is for inference, and runs without torchrules.
    """
    table = torch.export.default_decompositions()
    table[torch.ops.torchrules.apply.default] = _erased
    table[torch.ops.torchrules.lowered.default] = _zero
    return table


def _erased(key: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """What the op returns, from `forward` alone."""
    rule, slots = keys.decode(fields := _fields(key), sizes)
    definition = rule._runner.definition  # type: ignore[attr-defined]
    tensors = _with_attributes(rule, fields, tensors, may_lack=False)
    copies = {index: tensors[index].clone() for index in in_place.declared(definition, slots)}
    apply = autocast.under(keys.autocast_of(fields) or autocast.state(), apply_erased)
    with dispatcher.constants_spelt_out():
        outputs, _ = apply(definition, slots, [copies.get(at, tensor) for at, tensor in enumerate(tensors)])
    return [result.contiguous() for result in (*outputs, *copies.values())]


def _is_lowering() -> bool:
    return torch.compiler.is_exporting() and compiler.tracing()


def _autograd(key: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    if compiler.tracing() and is_erasing():  # Here its ops are still to be made functional.
        return _erased(key, tensors, sizes)
    # Lowering an exported program must not replace the rule by its forward: it may yet be trained.
    stays = (
        _is_lowering() or compiler.recording_for_others() or (_fields(key)["stays"] and compiler.tracing())
    )
    if stays and not any(is_tracked(tensor, torch.is_grad_enabled()) for tensor in tensors):
        if state := autocast.state():  # At this level, a graph holds autocast's casts and not its blocks.
            key = keys.with_autocast(key, state)
        with compiler.below_autograd():
            return torch.ops.torchrules.apply(key, tensors, sizes)  # type: ignore[no-any-return]
    return _open(key, tensors, sizes)


def _without_autograd(key: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    with torch.no_grad(), compiler.autograd_restored():
        return _open(key, tensors, sizes)


def _fake(key: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    return compiler.hiding_inner_unknowns(functools.partial(_without_autograd, key, tensors, sizes))


def _lowered(rule: str, sources: list[Tensor]) -> Tensor:
    if compiler.tracing() and is_erasing():
        return _zero(rule, sources)
    if (_is_lowering() or compiler.recording_for_others()) and not functorch.depth():
        with compiler.below_autograd():
            return torch.ops.torchrules.lowered(rule, sources)  # type: ignore[no-any-return]
    message = (
        f"{rule} was being transformed or differentiated when this graph was made, which lost its derivative.\n"
        "Train an exported program as it was before run_decompositions(), and give make_fx tensors that need no "
        "gradient, or a function that takes the gradient itself."
    )
    return tripwire(rule, sources, lambda: RuleError(message))


def _zero(rule: str, sources: list[Tensor]) -> Tensor:
    return sources[0].new_zeros((), dtype=torch.float32)


library.define("lowered(str rule, Tensor[] sources) -> Tensor")
library.impl("lowered", _lowered, compiler.BEFORE_TRANSFORMS)
library.impl("lowered", _lowered, "Autograd")
library.impl("lowered", _zero, "CompositeExplicitAutograd")

library.define("apply(str key, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
library.impl("apply", _open, compiler.BEFORE_TRANSFORMS)
library.impl("apply", _autograd, "Autograd")
library.impl("apply", _without_autograd, "CompositeExplicitAutograd")
torch.library.register_fake("torchrules::apply", _fake, lib=library)


def is_erasing() -> bool:
    """Whether the graph that is being made is for ONNX, or is being given `decompositions()`."""
    is_for_onnx = "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
    return is_for_onnx or compiler.is_decomposed(torch.ops.torchrules.apply.default)


def apply_erased(
    definition: Definition, slots: Sequence[Slot], tensors: list[Tensor]
) -> tuple[list[Tensor], Slot]:
    """The output's tensors and how they fit together, from `forward` alone."""
    if len(slots) > len(definition.arguments):
        return under_override(functools.partial(apply_erased, definition), slots, tensors)
    if definition.forward.opaque:
        raise definition.error(
            definition.forward,
            "is opaque, so it cannot be turned into torch's ops for ONNX or for decompositions().",
            "Export a model that calls the Function itself."
            if definition.is_converted
            else "Export a rule whose forward is written in torch ops or registered custom ops, and is not opaque.",
        )
    for tensor, real in zip(tensors, map(compiler.real_behind, tensors)):
        if real is not tensor:
            with_appearance(tensor, appearance_of(real))
    values: list[Any] = [slot.build(tensors) for slot in slots]
    call = Call(definition, tuple, slots).replace(has_plain_data=all(map(holds_plain_data, slots)))
    try:
        with torch.no_grad(), compiler.real_tensors_allowed(), call.with_plain_numbers(definition.forward):
            out = plain_forward(definition, values, definition.no_needs)
    except RuntimeError as error:
        explain_failure(definition, definition.forward, error)
        raise
    results: list[Tensor] = []
    slot = take(out, "out", results, ties=False)
    # As ever, changing an output in place must change no other tensor.
    own = {id(tensors[at]) for at in in_place.declared(definition, slots)}
    return [result if id(result) in own else result.clone() for result in results], slot
