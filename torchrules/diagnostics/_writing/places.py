"""The places in the source that findings point at."""

import ast
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from torchrules.diagnostics._analysis import Cut, graph, syntax
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import (
    Crash,
    LeafFacts,
    OptimizerFacts,
    Pass,
    RuleCall,
    RuleFacts,
    Value,
)
from torchrules.diagnostics._record.stacks import Site, Stack, user_site
from torchrules.diagnostics._sources import lines_of


@dataclass
class _Layered(Location):
    """The user's line, with the innermost line of a library that ran beneath it."""

    inside: Location | None = None


def beneath(outer: Location | None, inside: Location | None) -> Location | None:
    """The place `outer`, with the library's line `inside` attached to it."""
    if outer is None or inside is None:
        return outer or inside
    return _Layered(**{**vars(outer), "inside": inside})


def layers_of(location: Location | None) -> list[Location]:
    """The place as a report holds it, and then the library's line beneath it, if there is one."""
    if not isinstance(location, _Layered) or location.inside is None:
        return [location] if location else []
    own = {name: value for name, value in vars(location).items() if name != "inside"}
    return [Location(**own), replace(location.inside, note=f"inside the library, {location.inside.note}")]


def outermost(location: Location | None) -> Location | None:
    """The place without any library's line beneath it."""
    return next(iter(layers_of(location)), None)


def line_of(location: Location | None) -> tuple[tuple[str, int], ...]:
    """A key that is equal for two places on the same line, over the same line of a library."""
    return tuple((each.file, each.line) for each in layers_of(location))


def locate(site: Site | Stack | None, note: str = "") -> Location | None:
    """The expression at a site, or at the user's innermost line of a stack, with any library's line beneath it."""
    if isinstance(site, tuple):
        site = user_site(site)
    if site is None:
        return None
    node = syntax.expression_at(site)
    if isinstance(node, ast.With):
        node = node.items[0].context_expr
    return beneath(of_node(site.code.co_filename, node, note, site.line), locate(site.inside, note))


def of_node(file: str, node: Any, note: str = "", line: int | None = None) -> Location:
    """The part of a syntax node that is on one line: its first, unless `line` is given."""
    line = line or node.lineno
    text = "".join(lines_of(file)[line - 1 : line]).rstrip("\r\n")
    path = file if file.startswith("<") else os.path.abspath(file)
    location = Location(path, line, note, source=text or None)
    if node is not None and text and node.lineno <= line <= node.end_lineno:
        encoded = text.encode()
        start = node.col_offset if node.lineno == line else len(encoded) - len(encoded.lstrip())
        end = node.end_col_offset if node.end_lineno == line else len(encoded.rstrip())
        location.column, location.end_column = _column(encoded, start), _column(encoded, end)
        location.end_line = line
    return location


def _column(line: bytes, offset: int) -> int:
    """The column of an offset. `ast` counts bytes from 0, and a report counts characters from 1."""
    return len(line[:offset].decode(errors="ignore")) + 1


def of_function(code: CodeType, note: str = "") -> Location:
    """The `def` line of a function."""
    function = syntax.definition_of(code)
    return of_node(code.co_filename, function, note, None if function else code.co_firstlineno)


def of_class(code: CodeType, note: str = "") -> Location:
    """The `class` line above a method."""
    for node in syntax.ancestors(syntax.definition_of(code)):
        if isinstance(node, ast.ClassDef):
            return of_node(code.co_filename, node, note)
    return of_function(code, note)


def of_return(code: CodeType, note: str = "") -> Location:
    """The function's last `return`."""
    last = max(syntax.returns_in(syntax.definition_of(code)), key=lambda node: node.lineno, default=None)
    return of_node(code.co_filename, last, note) if last else of_function(code, note)


def of_assignment(cls: type, name: str, note: str) -> Location | None:
    """The line in a class that sets `self.name`."""
    for code, function in syntax.methods_of(cls):
        if stores := syntax.stores_to(function, name):
            return of_node(code.co_filename, syntax.parent_of(stores[0]), note)
    return None


def of_rule(rule: RuleFacts) -> Location | None:
    """The `class` line of a rule."""
    code = rule.methods.get("forward") or next(iter(rule.methods.values()), None)
    return of_class(code, f"{rule.name} is defined here") if code else None


def of_call(call: RuleCall) -> Location | None:
    return locate(call.stack, f"{call.rule.name} is applied here")


def of_first_call(rule: RuleFacts, note: str | None = None) -> Location | None:
    """The first line that applies the rule, preferring one with grad mode on."""
    recorded = (site for site, call in rule.calls.items() if not call.grad_off)
    site = next(recorded, None) or next(iter(rule.calls), None)
    return locate(site, note or f"{rule.name} is applied here")


def inside_rule(rule: RuleFacts, place: Location | None) -> Location | None:
    """A place in a rule's own code. For a library's rule it is shown beneath the user's line that applies it."""
    outer = of_first_call(rule, f"this applies {rule.name}")
    return beneath(outer, place) if rule.whose != "user" else place or outer


def of_derivative(rule: RuleFacts, note: str) -> Location | None:
    """The last `return` of the rule's derivative."""
    written = [rule.methods[name] for name in ("backward", "vjp", "partials", "jvp") if name in rule.methods]
    return inside_rule(rule, of_return(written[0], note) if written else None)


def of_backward(event: Pass | Crash | None) -> Location | None:
    """The call of `backward` that started a pass or led to a crash."""
    return locate(event.stack, "backward ran here") if event else None


def of_leaf(leaf: LeafFacts) -> Location | None:
    """The line that made a leaf."""
    return locate(leaf.born, "it is made here")


def of_freezing(leaves: Iterable[LeafFacts]) -> Location | None:
    return locate(next(filter(None, (leaf.events["frozen"].site for leaf in leaves)), None), "frozen here")


def of_step(optimizer: OptimizerFacts) -> Location | None:
    return locate(optimizer.step_site, "the optimizer steps here")


def of_clearing(
    optimizer: OptimizerFacts | None, note: str = "the gradients are cleared here"
) -> Location | None:
    return locate(optimizer.events["cleared"].site, note) if optimizer else None


def of_cut(cut: Cut) -> Location | None:
    return locate(cut.site, "the graph is cut here")


def of_reentry(cut: Cut) -> Location | None:
    """The line where a value that left torch at the cut comes back."""
    if not (hops := cut.hops):
        return None
    note, (escape, entry) = "the value returns here without it", hops[0]
    conversion = None if entry.op in ("tensor", "as_tensor") else cut.links.conversion(escape)
    return of_node(*conversion, note) if conversion else locate(entry.site, note)


def of_carrying(during: Pass, user: Value, old: Value) -> Location | None:
    """The line that made an earlier step's tensor, if that has not run again, or else the one that hands it on."""
    if graph.is_made_once(during, old):
        return locate(old.site, "this is computed once, and its graph is used in every step")
    return locate(user.handed_at or user.site, "this takes a tensor of an earlier step, with its graph")
