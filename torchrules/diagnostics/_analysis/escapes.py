"""Finds where values that left for Python or NumPy come back into torch. No op shows that, so the source is read.

Tagging the numbers themselves would change how they promote and print. The reading goes by name and ignores order,
so it errs towards a link: it serves to choose the cause of a symptom that was observed.
"""

import ast
import bisect
import functools
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from torchrules._words import word_set
from torchrules.diagnostics._analysis import syntax
from torchrules.diagnostics._analysis.graph import ancestry, by_age
from torchrules.diagnostics._analysis.syntax import Function
from torchrules.diagnostics._record.facts import Value
from torchrules.diagnostics._record.stacks import Site, Stack, user_sites

_STORING_METHODS = word_set("append appendleft extend insert add put update setdefault")
_CONVERSIONS = re.compile(r"from_numpy|from_dlpack|\w*Tensor")
_SHAPE_ATTRIBUTES = frozenset({"shape", "ndim", "dtype", "device"})
#: How many later ops are searched for the return of each value.
_MOST_ENTRIES = 1000


class SourceFlow:
    """The expressions and variables in some files that may hold the value of the given expressions."""

    def __init__(
        self, expressions: Iterable[ast.AST | None], sites: list[Site], files: Iterable[str]
    ) -> None:
        """`sites` holds the line where the first expression ran, and then the calls that it ran inside."""
        #: Expressions, and variables as (scope, name), ("attribute", name) or ("result", function name).
        self._holders: set[object] = set(expressions)
        self._callers = {
            inner.code.co_name: syntax.expression_at(outer) for inner, outer in itertools.pairwise(sites)
        }
        self._files = {tree: file for file in files if (tree := syntax.tree_of(file))}
        nodes = [node for tree in self._files for node in ast.walk(tree)]
        self._functions: dict[str, list[Function]] = {}
        for node in nodes:
            if isinstance(node, Function):
                self._functions.setdefault(node.name, []).append(node)
        size = 0  # Each round may find holders that an earlier statement uses.
        while size != len(self._holders):
            size = len(self._holders)
            for node in nodes:
                self._spread(node)

    @functools.cached_property
    def conversion(self) -> tuple[str, ast.Call] | None:
        """The file and the call that make a tensor of the value, if there is just one such call."""
        calls = [
            (file, node)
            for tree, file in self._files.items()
            for node in ast.walk(tree)
            if isinstance(node, ast.Call)
            and _CONVERSIONS.fullmatch(syntax.last_name(node.func))
            and any(map(self._holds, node.args))
        ]
        return calls[0] if len(calls) == 1 else None

    def reaches(self, site: Site) -> bool:
        """Whether the expression that ran at `site` may use the value."""
        node = syntax.expression_at(site)
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            node = syntax.parent_of(node)  # What is stored is on the other side of the assignment.
        return node is not None and self._holds(node)

    def _holds(self, expression: ast.AST) -> bool:
        nodes = [expression]
        for node in nodes:
            if node in self._holders:
                return True
            if isinstance(node, ast.Attribute) and node.attr in _SHAPE_ATTRIBUTES:
                continue
            if _holder_named_by(node) in self._holders:
                return True
            nodes += ast.iter_child_nodes(node)
        return False

    def _spread(self, node: ast.AST) -> None:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self._assign(target, node.value)
        elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
            self._assign(node.target, node.value)
        elif isinstance(node, ast.For | ast.comprehension):
            self._assign(node.target, node.iter)
        elif isinstance(node, ast.Return | ast.Yield) and node.value and self._holds(node.value):
            function = syntax.function_around(node)
            if function is not None:
                self._holders |= {("result", function.name), self._callers.get(function.name)}
        elif isinstance(node, ast.Call):
            self._call(node)

    def _assign(self, target: ast.AST, value: ast.AST) -> None:
        targets, values = _elements(target), _elements(value)
        if targets and len(targets) == len(values):
            for each_target, each_value in zip(targets, values):
                self._assign(each_target, each_value)
        elif self._holds(value):
            self._store(target)

    def _store(self, target: ast.AST) -> None:
        if isinstance(target, ast.Name):
            self._holders.add(_variable(target, target.id))
        elif isinstance(target, ast.Attribute):
            self._holders.add(("attribute", target.attr))
        elif isinstance(target, ast.Subscript | ast.Starred):
            self._store(target.value)
        elif isinstance(target, ast.Call) and isinstance(target.func, ast.Attribute):
            self._store(target.func.value)
        elif isinstance(target, ast.Tuple | ast.List):
            for element in target.elts:
                self._store(element)

    def _call(self, call: ast.Call) -> None:
        positions = [position for position, argument in enumerate(call.args) if self._holds(argument)]
        keywords = [keyword.arg for keyword in call.keywords if self._holds(keyword.value)]
        if positions and isinstance(call.func, ast.Attribute) and call.func.attr in _STORING_METHODS:
            self._store(call.func.value)
        for keyword in call.keywords:
            if positions and keyword.arg == "out":
                self._store(keyword.value)
        for function in self._functions.get(syntax.last_name(call.func), ()):
            names = [name for name in syntax.parameters_of(function) if name not in ("self", "cls")]
            given = [*(names[position] for position in positions if position < len(names)), *keywords]
            self._holders.update((function, name) for name in given)


def _holder_named_by(node: ast.AST) -> object:
    if isinstance(node, ast.Name):
        return _variable(node, node.id)
    if isinstance(node, ast.Attribute):
        return "attribute", node.attr
    return ("result", syntax.last_name(node.func)) if isinstance(node, ast.Call) else node


def _elements(node: ast.AST) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else []


def _variable(node: ast.AST, name: str) -> tuple[ast.AST | None, str]:
    """A key for a variable: the function whose local it is, or `None` for a global, and its name."""
    scopes = (each for each in syntax.ancestors(node) if isinstance(each, Function))
    return next((scope for scope in scopes if name in _bound_in(scope)), None), name


@functools.lru_cache(maxsize=4096)
def _bound_in(function: Function) -> frozenset[str]:
    bound, outer = set(), set()
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bound.add(node.id)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            outer.update(node.names)
    return frozenset(bound - outer)


class SourceLinks:
    """Tells from the source whether a value that left torch is an operand of a later op. It caches its answers."""

    def __init__(self) -> None:
        self._flows: dict[tuple[Site | None, frozenset[str]], SourceFlow] = {}
        self._answers: dict[tuple[Site, Stack], bool] = {}

    def connects(self, escape: Value, entry: Value, *, surely: bool = False) -> bool:
        """Whether the source passes `escape` to the op `entry`. Unless `surely`, a call around that op counts too."""
        if escape.site is None or escape.serial > entry.serial:
            return False
        library = escape.site.inside.code.co_filename if escape.site.inside else escape.site.code.co_filename
        leaving, entering = (
            [site for site in stack if site.whose == "user" or site.code.co_filename == library]
            for stack in (escape.stack, entry.stack)
        )
        # A tensor made from an array is first seen where it is used, which may be some calls further in.
        candidates = tuple(entering if entry.foreign == "data" and not surely else entering[:1])
        if surely and next((site for site in entry.stack if site.whose != "torch"), None) not in candidates:
            return False
        key = escape.site, candidates
        if key not in self._answers:
            flow = self._flow(escape, leaving, entering)
            self._answers[key] = any(flow.reaches(site) for site in candidates if site not in leaving[1:])
        return self._answers[key]

    def _flow(self, escape: Value, leaving: list[Site], entering: list[Site]) -> SourceFlow:
        files = frozenset(site.code.co_filename for site in (*leaving, *entering))
        if (escape.site, files) not in self._flows:
            # What a library does with the value is not all read, so its result may hold it too.
            sources = map(syntax.expression_at, [*leaving[:1], *user_sites(escape.stack)[:1]])
            self._flows[escape.site, files] = SourceFlow(sources, leaving, files)
        return self._flows[escape.site, files]

    def conversion(self, escape: Value) -> tuple[str, ast.Call] | None:
        """The file and the call, such as `torch.from_numpy`, that make a tensor of the escaped value again."""
        flows = (flow for (site, _), flow in self._flows.items() if site is escape.site)
        return next((flow.conversion for flow in flows if flow.conversion), None)


@dataclass
class Reentries:
    """Where the values that left torch are first used by an op again."""

    #: For each op, the values that had left for Python and are first used again there.
    by_entry: dict[Value, list[Value]] = field(default_factory=dict)
    #: Those whose way back is not in the source, and was inferred from the order of events.
    guessed: set[Value] = field(default_factory=set)


def find_reentries(escapes: list[Value], known: list[Value], links: SourceLinks) -> Reentries:
    """Find which escaped values come back into the `known` values, directly or through other escapes."""
    reentries, waiting = Reentries(), escapes
    for guessing in (False, True):
        while waiting and (found := _entries_for(waiting, known, links, guessing)):
            for escape, entry in found.items():
                reentries.by_entry.setdefault(entry, []).append(escape)
            if guessing:
                reentries.guessed.update(found)
            waiting = [escape for escape in waiting if escape not in found]
            known = ancestry([*known, *found])
    return reentries


def _entries_for(
    escapes: list[Value], known: list[Value], links: SourceLinks, guessing: bool
) -> dict[Value, Value]:
    entries = sorted((value for value in known if value.foreign), key=by_age)
    is_entry = _could_take_array if guessing else links.connects
    found = {}
    for escape in filter(_is_fresh, escapes) if guessing else escapes:
        first = bisect.bisect(entries, escape.serial, key=by_age)
        later = entries[first : first + _MOST_ENTRIES]
        if entry := next((each for each in later if is_entry(escape, each)), None):
            found[escape] = entry
    return found


def _could_take_array(escape: Value, entry: Value) -> bool:
    return not escape.scalar and entry.foreign == "data" and entry.epoch == escape.epoch


def _is_fresh(escape: Value) -> bool:
    """Whether the value that left has a graph of the same step, and is not only an earlier one's result."""
    sources = [each for each in ancestry([escape], lambda value, _: not value.tracked) if each.tracked]
    return not sources or any(each.leaf or each.epoch == escape.epoch for each in sources)
