"""From a site or a piece of syntax to an underlined place in a report."""

import ast
import os
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from torchrules.diagnostics._findings._source.syntax import (
    ancestors,
    definition_of,
    expression_at,
    returns_in,
)
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import Site, Stack, user_site
from torchrules.diagnostics._sources import lines_of


@dataclass
class _Layered(Location):
    """The user's line, with the innermost line of a library that ran beneath it."""

    inside: Location | None = None


def beneath(outer: Location | None, inside: Location | None) -> Location | None:
    if outer is None or inside is None:
        return outer or inside
    return _Layered(**{**vars(outer), "inside": inside})


def layers_of(location: Location | None) -> list[Location]:
    """The place as a report holds it, and then the library's line beneath it, if there is one."""
    if not isinstance(location, _Layered) or location.inside is None:
        return [location] if location else []
    own = {name: value for name, value in vars(location).items() if name != "inside"}
    return [Location(**own), replace(location.inside, note=f"inside the library, {location.inside.note}")]


def locate(site: Site | None, note: str = "") -> Location | None:
    if site is None:
        return None
    node = expression_at(site)
    if isinstance(node, ast.With):
        node = node.items[0].context_expr
    return beneath(locate_node(site.code.co_filename, node, note, site.line), locate(site.inside, note))


def locate_stack(stack: Stack, note: str = "") -> Location | None:
    return locate(user_site(stack), note)


def locate_node(file: str, node: Any, note: str = "", line: int | None = None) -> Location:
    """Underlines the part of the node that is on one line: its first, unless another is given."""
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
    """`ast` counts bytes from 0, and a report counts characters from 1."""
    return len(line[:offset].decode(errors="ignore")) + 1


def locate_definition(code: CodeType, note: str = "") -> Location:
    function = definition_of(code)
    return locate_node(code.co_filename, function, note, None if function else code.co_firstlineno)


def locate_class(code: CodeType, note: str = "") -> Location:
    """The `class` line above this method."""
    for node in ancestors(definition_of(code)):
        if isinstance(node, ast.ClassDef):
            return locate_node(code.co_filename, node, note)
    return locate_definition(code, note)


def locate_return(code: CodeType, note: str = "") -> Location:
    """The function's last `return`."""
    last = max(returns_in(definition_of(code)), key=lambda node: node.lineno, default=None)
    return locate_node(code.co_filename, last, note) if last else locate_definition(code, note)


def line_of(location: Location | None) -> tuple[tuple[str, int], ...]:
    """What two places on the same line, over the same line of a library, have in common."""
    return tuple((each.file, each.line) for each in layers_of(location))
