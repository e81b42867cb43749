"""What a function's bytecode names, and facts about those names that are cheap to check again."""

import dis
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

#: A step from one object to the next: ("attribute", name) or ("item", key).
Step = tuple[str, Any]

_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
#: One of these comes before the load in `owner.count += 1`.
_DUPLICATES = ("COPY", "DUP_TOP")
#: One of these follows the key in `table["key"] = 1` and in `table["key"] += 1`.
_ASSIGNS_AN_ITEM = ("STORE_SUBSCR", "COPY", "DUP_TOP_TWO")
_NAMING = frozenset({*dis.hasname, *(code for name, code in dis.opmap.items() if name.endswith("_DEREF"))})
_LOADS_A_KEY = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_FAST_BORROW")
_BY_VALUE = (int, float, complex, str, bytes, tuple, types.MethodType)


class Code(NamedTuple):
    """A code object together with those nested in it."""

    #: Each global or outer variable that is loaded: whether it is global, its name, and the steps taken from it.
    chains: tuple[tuple[bool, str, tuple[Step, ...]], ...]
    #: The attributes that are read from anything else.
    attributes: frozenset[str]
    #: Whether it uses a name in any other way: to import, or to assign to an attribute or an outer variable.
    has_effects: bool
    #: Whether it assigns to an item or uses an operator such as `+=`, and so may change a list or a dict.
    may_mutate: bool
    #: Every name in it, and every string.
    names: frozenset[str]
    #: Those of them that it uses other than to assign to an attribute, as with `=` or `+=`.
    loaded: frozenset[str]
    #: Whether it calls `id`, or has an `is` whose right side is no literal, global or metadata of a tensor.
    compares_identity: bool
    #: The names, of variables too, that it loads other than to append to their value or to an item of that.
    opened: frozenset[str]
    #: The attributes, literal keys, and global or outer variables that it assigns to.
    assigned: frozenset[str]
    #: The names and literal keys whose value it uses other than to look up a literal key.
    unkeyed: frozenset[str]
    #: The globals that it compares with `is`.
    compared: frozenset[str]
    #: The globals that it loads, assigns to or deletes.
    variables: frozenset[str]
    #: The modules that it imports.
    imports: frozenset[str]
    #: Whether it may go on after an exception.
    catches: bool
    #: Whether it compares values, and whether it compares one with `True` or `False` by identity.
    compares: bool
    tests_flags: bool


@functools.lru_cache(maxsize=8192)
def read_code(code: types.CodeType, outer: frozenset[str] = frozenset()) -> Code:
    """`outer` names the variables whose values come from outside a call."""
    chains: list[tuple[bool, str, tuple[Step, ...]]] = []
    attributes, has_effects = set(), False
    names = {*code.co_names, *_strings_in(code.co_consts)}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    loaded = {*_strings_in(code.co_consts)} | {
        step.argval
        for previous, step in itertools.pairwise([steps[0], *steps])
        if step.opcode in dis.hasname and step.opname != "STORE_ATTR" and previous.opname not in _DUPLICATES
    }
    opened = {
        step.argval
        for at, step in enumerate(steps)
        if step.opcode in _NAMING and not _only_appends(steps[at + 1 : at + 4])
    }
    unkeyed = {
        step.argval
        for at, step in enumerate(steps)
        if step.opcode in _NAMING and not _looks_up_a_literal(steps[at + 1 : at + 3])
    }
    unkeyed.update(
        key
        for at, step in enumerate(steps)
        if step.opname == "LOAD_CONST" and not _looks_up_a_literal(steps[at + 2 : at + 4])
        for key in _strings_in([step.argval])
    )
    may_mutate = any(_mutates(step) for step in steps)
    assigned = {
        step.argval
        for step in steps
        if step.opname.startswith("STORE_")
        and (step.opcode in dis.hasname or step.argval in code.co_freevars)
    }
    assigned.update(
        key.argval
        for key, step in itertools.pairwise(steps)
        if key.opname == "LOAD_CONST" and type(key.argval) is str and step.opname in _ASSIGNS_AN_ITEM
    )
    comparisons = {at for at, step in enumerate(steps) if step.opname == "IS_OP"}
    sides = (side for at in comparisons for side in steps[at - 2 : at])
    compared = {side.argval for side in sides if side.opname == "LOAD_GLOBAL"}
    outside = {step.argval for step in steps if step.opname.endswith(("_GLOBAL", "_GLOBALS", "_NAME"))}
    imports = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    if not names.isdisjoint(("import_module", "__import__")):
        imports.update(_strings_in(code.co_consts))
    opnames = {step.opname for step in steps}
    catches = "suppress" in names or any(name.endswith("EXC_MATCH") for name in opnames)
    catches |= "POP_EXCEPT" in opnames and "WITH_EXCEPT_START" not in opnames
    compares = "COMPARE_OP" in opnames
    tests_flags = any(type(steps[at - 1].argval) is bool for at in comparisons)
    at = 0
    while at < len(steps):
        step, at = steps[at], at + 1
        is_variable = step.opcode in dis.haslocal or step.opcode in dis.hasfree
        # Newer Pythons do two things to variables in one instruction.
        variables = (step.argval if type(step.argval) is tuple else (step.argval,)) if is_variable else ()
        used = [name for name in variables if name in outer]
        if step.opname == "LOAD_GLOBAL" or (used and step.opname.startswith("LOAD_")):
            path, at = _follow(steps, at) if not is_variable or variables[-1] in outer else ((), at)
            chains += [(False, name, ()) for name in variables[:-1] if name in outer]
            if step.opname != "LOAD_CLOSURE" and (not is_variable or variables[-1] in outer):
                chains.append((not is_variable, variables[-1] if is_variable else step.argval, path))
        elif step.opname in _LOADS_ATTRIBUTE:
            attributes.add(step.argval)
        elif step.opcode in dis.hasname or (used and step.opname != "MAKE_CELL"):
            has_effects = True
        has_effects |= step.opname == "MATCH_CLASS"  # It reads attributes, and tells a symbol from a number.
        is_metadata = step.opname == "LOAD_ATTR" and step.argval in ("dtype", "layout", "device")
        if (is_metadata or step.opname in ("LOAD_CONST", "LOAD_GLOBAL")) and not steps[at].is_jump_target:
            comparisons.discard(at)
    compares_identity = bool(comparisons) or (True, "id", ()) in chains
    for nested in code.co_consts:
        if isinstance(nested, types.CodeType):
            inner = read_code(nested, outer & frozenset(nested.co_freevars))
            chains += inner.chains
            attributes |= inner.attributes
            has_effects |= inner.has_effects
            may_mutate |= inner.may_mutate
            names |= inner.names
            loaded |= inner.loaded
            opened |= inner.opened
            assigned |= inner.assigned
            unkeyed |= inner.unkeyed
            compared |= inner.compared
            imports |= inner.imports
            outside |= inner.variables
            compares_identity |= inner.compares_identity
            catches |= inner.catches
            compares |= inner.compares
            tests_flags |= inner.tests_flags
    distinct = tuple(dict.fromkeys(chains))
    return Code(
        distinct,
        frozenset(attributes),
        has_effects,
        may_mutate,
        frozenset(names),
        frozenset(loaded),
        compares_identity,
        frozenset(opened),
        frozenset(assigned),
        frozenset(unkeyed),
        frozenset(compared),
        frozenset(outside),
        frozenset(imports),
        catches,
        compares,
        tests_flags,
    )


def _only_appends(following: list[dis.Instruction]) -> bool:
    """Whether these steps look up `append` on the value before them, or on an item of it under a plain key."""
    if len(following) == 3 and following[0].opname in _LOADS_A_KEY and _is_subscript(following[1]):
        following = following[2:]
    return bool(following) and following[0].opname in _LOADS_ATTRIBUTE and following[0].argval == "append"


def _looks_up_a_literal(following: list[dis.Instruction]) -> bool:
    """Whether these two steps read or assign an item of the value before them, under a literal key."""
    if len(following) < 2:
        return False
    first, second = following
    if first.opname in _LOADS_ATTRIBUTE:
        return first.argval == "get" and second.opname == "LOAD_CONST"
    return first.opname == "LOAD_CONST" and (_is_subscript(second) or second.opname in _ASSIGNS_AN_ITEM)


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or step.argrepr == "[]"


def _mutates(step: dis.Instruction) -> bool:
    is_augmented = step.opname.startswith("INPLACE_") or (
        step.opname == "BINARY_OP" and step.argrepr.endswith("=")
    )
    return is_augmented or step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")


def _follow(steps: list[dis.Instruction], at: int) -> tuple[tuple[Step, ...], int]:
    """The attributes and literal keys that are looked up from `at` on, and where that ends."""
    path: list[Step] = []
    while not steps[at].is_jump_target:
        step, following = steps[at], steps[min(at + 1, len(steps) - 1)]
        if step.opname in _LOADS_ATTRIBUTE:
            path.append(("attribute", step.argval))
            at += 1
        elif (
            step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
            and _is_subscript(following)
            and not following.is_jump_target
        ):
            if type(step.argval) not in (int, str):
                break
            path.append(("item", step.argval))
            at += 2
        else:
            break
    return tuple(path), at


def _strings_in(constants: Any) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, (tuple, frozenset)):
            yield from _strings_in(constant)
        elif isinstance(constant, str):
            yield constant


class Facts:
    """Lookups, each with the value that it gave."""

    def __init__(self) -> None:
        self.facts: list[tuple[Callable[[Any], Any], Any, Any]] = []
        #: These are true if they are of any code that was read.
        self.catches = self.compares = self.tests_flags = False

    def note_code(self, code: Code) -> None:
        self.catches |= code.catches
        self.compares |= code.compares
        self.tests_flags |= code.tests_flags

    @staticmethod
    def is_same(a: Any, b: Any) -> bool:
        return is_same(a, b)

    def note(self, look_up: Callable[[Any], Any], key: Any) -> Any:
        value = look_up(key)
        self.facts.append((look_up, key, value))
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        return self.note(operator.attrgetter(name), owner)

    def holds(self) -> bool:
        """Whether every lookup still gives its value."""
        try:
            for look_up, key, value in self.facts:
                now = look_up(key)
                if now is not value and not self.is_same(now, value):
                    return False
        except (AttributeError, LookupError, ValueError):
            return False
        return True


def is_same(a: Any, b: Any) -> bool:
    """Whether they are one object, or immutable and equal."""
    if a is b:
        return True
    if type(a) is not type(b) or type(a) not in _BY_VALUE:
        return False
    return len(a) == len(b) and all(map(is_same, a, b)) if type(a) is tuple else bool(a == b)


def paths_from(function: Any, parameter: str) -> list[tuple[Step, ...]]:
    """The attributes and literal keys that a function follows from one of its parameters, at each use of that."""
    code = getattr(function, "__code__", None)
    if code is None or parameter not in code.co_varnames + code.co_cellvars or "locals" in code.co_names:
        return [()]
    chains = read_code(code, frozenset({parameter})).chains
    return [path for is_global, name, path in chains if not is_global and name == parameter]
