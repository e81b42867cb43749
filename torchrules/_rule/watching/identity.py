"""Inputs that a rule's code knows by their identity, as it does a parameter that is a key of `optimizer.state`.

A method often gets a stand-in, which such a lookup would miss. It is given the caller's tensor, or is refused.
"""

import functools
from collections.abc import Sequence

from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.failures import Untraceable
from torchrules._rule.reading.places import ABSENT, Change, Entries, changed_keys
from torchrules._rule.record import Record
from torchrules._rule.watching.run import MethodRun
from torchrules._rule.watching.writes import StructureArguments
from torchrules._structures.keys import identities_of
from torchrules._torch import compiler, dynamo, eager, functorch


def known_inputs(call: Record, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    """By index, those of the caller's tensors that the methods must get as themselves."""
    definition = call.definition
    if call.traced:
        return _refuse_in_a_graph(call, tensors)
    if definition.is_converted and not call.is_transformed:
        return dict(enumerate(tensors))  # As autograd would pass them.
    known = definition.reach(call.brought()).identities
    known = known if call.has_plain_arguments else known | identities_of(call.keys())
    return {at: each for at, each in enumerate(tensors) if id(each) in known} if known else {}


def with_saved_as_themselves(call: Record, saved: Sequence[Tensor]) -> Record:
    """A plain call of a converted Function, whose backward gets the inputs that it saved with their histories."""
    if call.traced or call.is_transformed:
        return call
    computed = {
        at: each for at, each in zip(call.kept, saved) if at in call.computed and at not in call.state
    }
    return call.replace(themselves={**computed, **call.themselves}) if computed else call


def _refuse_in_a_graph(call: Record, tensors: Sequence[Tensor]) -> dict[int, Tensor]:
    """Raise if the code knows a tensor that a graph would pass by value. Recompile if it comes to."""
    if not call.defers_derivative:
        return {}
    reals = [id(compiler.real_behind(functorch.raw(each))) for each in tensors]
    is_unknown = functools.partial(_knows_none, call.definition, call.brought(), reals)
    keys = call.keys()
    if not is_unknown() or identities_of(keys, numbers=False) or not identities_of(keys).isdisjoint(reals):
        raise Untraceable(
            f"{call.name} may look an input up by its identity, which a compiled graph does not keep.\n"
            "Look it up outside the rule, and pass what you find as an option."
        )
    if dynamo.dynamo_is_tracing():
        dynamo.guard_graph(call.name, object(), is_unknown)
    return {}


def _knows_none(definition: Definition, brought: Sequence[object], identities: list[int]) -> bool:
    reach = definition.reach(brought)
    # The graph may be used again with other tensors, of which any could be a key.
    return not reach.has_tensor_keys and reach.identities.isdisjoint(identities)


def give_themselves(run: MethodRun, keeps_history: bool) -> list[Tensor]:
    """What the method gets, with the caller's own tensors in place of the stand-ins for those that it knows."""
    call, given = run.call, list(run.given)
    for at, place in enumerate(run.places):
        own = call.themselves.get(place)
        if own is None or given[at] is own:
            continue
        *wrappers, bare = functorch.layers(run.tensors[at])
        is_moving = any(each.requires_grad or functorch.is_batched(each) for each in wrappers)
        is_constant = keeps_history and own.requires_grad and not bare.requires_grad
        if is_moving or is_constant or place in call.copied or eager.tangent_levels(run.tensors[at]):
            raise _only_a_stand_in(run, run.path_of(at), "may look")
        given[at] = own
    return given


def refuse_variables_of_known(run: MethodRun, operands: Sequence[Tensor], depth: int) -> None:
    """Raise if a transform that the method has opened has wrapped an input that its code may look up."""
    inner = {id(functorch.raw(each)) for each in operands if functorch.level_of(each) > depth}
    for at, place in enumerate(run.places) if inner else ():
        if place in run.call.themselves and id(run.call.themselves[place]) in inner:
            raise _only_a_stand_in(run, run.path_of(at), "may look")


def refuse_copies_of_known(run: MethodRun, structures: StructureArguments) -> None:
    """Raise if the method has only a copy of a module or another object that its code may look up."""
    reaches = [reach for reach in run.reaches() if reach.known or reach.identities]
    copies = list(structures.copies()) if reaches else []
    own = {id(part) for _, part, _ in copies}
    for reach in reaches:
        classes = {cls for identity, cls in reach.known.items() if identity not in own}
        for path, part, original in copies:
            is_known = id(original) in reach.known or id(original) in reach.identities
            if is_known or (original is ABSENT and type(part) in classes):
                raise _only_a_stand_in(run, path, "may look")


def refuse_stand_ins_as_keys(run: MethodRun, found: Sequence[Change]) -> None:
    """Raise if the method has filed something under a stand-in, where nothing will find it again."""
    keys: list[object] = []
    for place, before, after in found:
        if isinstance(place, Entries):
            keys += changed_keys(before, after)
        elif isinstance(place.holder, set):
            keys += place.new_values(before, after)
    known = identities_of(keys)
    for at, own in enumerate(run.given) if known else ():
        if id(own) in known and run.is_input(at) and id(own) not in run.call.callers:
            raise _only_a_stand_in(run, run.path_of(at), "files something to look")


def _only_a_stand_in(run: MethodRun, path: str, does: str) -> RuleError:
    return run.call.definition.error(
        run.method,
        f"{does} `{path}` up by its identity, but has only a stand-in for it here.",
        "Look it up outside the rule, and pass what you find as an option.",
    )
