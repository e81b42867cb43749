"""Which of a rule's methods torch.compile may turn into ops, and which it must run as Python on every call.

Dynamo does not read the methods, so it has no guard on what they use. One that is proved pure is guarded on the
facts of its proof. Any other runs in the graph as an op of ours, so nothing that it reads can go stale.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.proof import Does, Proof, is_container
from torchrules._rule.reading.slots import Slot
from torchrules._rule.record import Record
from torchrules._structures.layout import Branch, Constant, Node
from torchrules._torch import compiler, dynamo

#: After this many recompilations a rule's settings count as a schedule, and it runs as Python instead.
_MOST_SETTINGS = 4


def choose(call: Record) -> tuple[bool, bool]:
    """Whether the tracer that is running must defer `forward`, and whether the derivative."""
    definition = call.definition
    is_opaque = any(method.opaque for method in definition.derivatives)
    if not compiler.compiling():  # Other tracers take all Python as it is now, and are asked to.
        return False, is_opaque
    arguments = list(argument_proofs(call.slots))
    forward = [
        method.proof() for method in definition.methods.values() if method not in definition.derivatives
    ]
    derivatives = [method.proof() for method in definition.derivatives]
    definition.compiled_with.add(repr([proof.settings for proof in (*forward, *derivatives)]))
    is_scheduled = len(definition.compiled_with) > _MOST_SETTINGS
    # Whether the derivative repeats a draw shows only when both have run.
    may_redraw = _may_draw([definition.forward.proof(), *arguments]) and (
        definition.recompute or _may_draw([*derivatives, *arguments])
    )
    needs_python = call.defers_forward or is_scheduled or may_redraw or bool(call.carried)
    defers_forward = needs_python or definition.makes_text or _is_open([*forward, *arguments])
    defers_derivative = defers_forward or is_opaque or _is_open(derivatives)
    inlined = [] if defers_forward else [*arguments, *forward, *([] if defers_derivative else derivatives)]
    guard(
        definition, [*inlined, *(m.proof() for m in definition.methods.values() if m.name == "output_like")]
    )
    return defers_forward, defers_derivative


def guard(definition: Definition, proofs: Sequence[Proof]) -> None:
    """Have the graph that is being compiled recompile once the rule is redefined, or a proof fails."""
    dynamo.guard_graph(definition.name, id(definition), definition.is_current)
    for proof in proofs:
        if proof.facts:
            dynamo.guard_graph(definition.name, id(proof), proof.holds)


def reads_attributes(definition: Definition, slots: Sequence[Slot]) -> set[str] | None:
    """The attributes that the methods may read from tensors, or `None` if that is not known."""
    proofs = [*(method.proof() for method in definition.methods.values()), *argument_proofs(slots)]
    return None if _is_open(proofs) else set().union(*(proof.attributes for proof in proofs))


def argument_proofs(slots: Sequence[Slot]) -> Iterator[Proof]:
    """The proofs for the code that the arguments bring with them."""
    for slot in (part for each in slots for part in each.parts()):
        if slot.kind == "structure":
            yield from _proofs_in(slot.rest.root)
        elif slot.kind == "constant":
            yield Proof(slot.rest)


def _proofs_in(node: Node) -> Iterator[Proof]:
    if isinstance(node, Constant):
        yield Proof(node.value)
    elif isinstance(node, Branch):
        if node.kind == "function":
            yield Proof(node.context)
        elif node.kind != "partial" and not is_container(node):
            yield _OPEN
            return
        for child in node.children:
            yield from _proofs_in(child)


_OPEN = Proof(object())


def _is_open(proofs: Sequence[Proof]) -> bool:
    return any(proof.does is Does.ANYTHING or proof.catches for proof in proofs)


def _may_draw(proofs: Sequence[Proof], seen: tuple[Any, ...] = ()) -> bool:
    rules = tuple({rule for proof in proofs for rule in proof.rules if rule not in seen})
    nested = [rule._runner.definition.forward.proof() for rule in rules]
    return any(proof.does >= Does.RANDOM for proof in proofs) or (
        bool(rules) and _may_draw(nested, seen + rules)
    )
