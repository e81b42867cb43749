"""The text by which an exported program names a call of a rule, so that another process can make it.

Format 1 is JSON: the rule's module, qualified name and fingerprint, and for each argument its slot. A lowered
program adds the autocast state of the call, if there was one. The Python attributes of its tensors
that the rule may read are there too, and so are the Python numbers that an opaque `forward` was said to return.
Constants that JSON lacks are pickled, as the rest of an exported program is.
"""

import base64
import hashlib
import importlib
import inspect
import io
import json
import pickle
from collections.abc import Collection, Sequence
from typing import Any

import torch

from torchrules import _events
from torchrules._errors import RuleError
from torchrules._rule.autocast import State
from torchrules._rule.primitives.deferred import PROCESS
from torchrules._rule.reading.definition import METHODS
from torchrules._rule.reading.slots import CONSTANT_TYPES, SYMBOLS, Slot
from torchrules._rule.reading.symbols import has_symbols, with_constants
from torchrules._structures.classes import classify
from torchrules._structures.layout import Constant, Layout, walk
from torchrules._torch.anatomy import template_of
from torchrules._torch.compiler import unknowns_in

FORMAT = 1
#: The index of a tensor, and the name and value of one of its Python attributes.
Attribute = tuple[int, str, Any]
_JSON = (type(None), int, float, bool, str)
#: In a structure, a constant of one of these types is the JSON of a value with symbolic sizes in it.
_SYMBOL, _SLICE = "symbolic number", "symbolic slice"

# What this process put into keys. It may be impossible to pickle, or one of several rules of one name.
_local: dict[str, Any] = {}


def encode(
    rule: type, slots: Sequence[Slot], stays: bool, attributes: Sequence[Attribute]
) -> tuple[str, list[Any]]:
    """The key, and the symbolic sizes that it leaves to the graph."""
    sizes: list[Any] = []

    def constant(value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            sizes.append(value)
            return {"size": len(sizes) - 1}
        if isinstance(value, (torch.SymFloat, torch.SymBool)):
            if unknowns_in([value], SYMBOLS):
                raise RuleError(
                    f"{rule.__name__} is given a number that depends on values, which an export cannot pass to it.\n"
                    "Pass the tensor itself, without `.item()`."
                )
            return float(value) if isinstance(value, torch.SymFloat) else bool(value)
        if type(value) in (tuple, torch.Size):
            return {type(value).__name__: [constant(item) for item in value]}
        if type(value) in _JSON:
            return value
        if isinstance(value, Layout) and (root := with_constants(value.root, numbered)) is not value.root:
            return {**constant(value._replace(root=root)), "has sizes": True}
        return {"local": _remember(value), "pickle": _pickled(value)}

    def numbered(node: Constant) -> Constant:
        if not has_symbols(node.value):
            return node
        is_slice = type(node.value) is slice
        parts = (node.value.start, node.value.stop, node.value.step) if is_slice else node.value
        return Constant(_SLICE if is_slice else _SYMBOL, json.dumps(constant(parts)))

    def encoded(slot: Slot) -> list[Any]:
        rest = [encoded(part) for part in slot.rest] if slot.kind == "tuple" else constant(slot.rest)
        return [slot.kind, slot.start, slot.stop, rest]

    fields: dict[str, Any] = {
        "format": FORMAT,
        "rule": rule.__qualname__,
        "module": rule.__module__,
        "fingerprint": _fingerprint(rule),
        "local": _remember(rule),
        "stays": stays,
        "slots": [encoded(slot) for slot in slots],
    }
    if attributes:  # Each is a tensor's index and a name, with the value too if JSON has that.
        fields["attributes"] = [
            [at, name, *[value] * (type(value) in _JSON)] for at, name, value in attributes
        ]
    return json.dumps(fields, separators=(",", ":")), sizes


def decode(fields: dict[str, Any], sizes: Sequence[int]) -> tuple[type, list[Slot]]:
    if fields["format"] > FORMAT:
        raise RuleError(
            f"{fields['rule']} was exported by a newer torchrules.\nUpgrade torchrules to run it."
        )
    rule = _local.get(fields["local"]) or _find(fields)

    def constant(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if "size" in value:
            return sizes[value["size"]]
        if "local" not in value:
            items = tuple(map(constant, *value.values()))
            return torch.Size(items) if "Size" in value else items
        if value["local"] not in _local:
            _local[value["local"]] = _unpickled(fields["rule"], value["pickle"])
        found = _local[value["local"]]
        return found._replace(root=with_constants(found.root, filled)) if "has sizes" in value else found

    def filled(node: Constant) -> Constant:
        if node.type_name not in (_SYMBOL, _SLICE):
            return node
        value = constant(json.loads(node.value))
        value = slice(*value) if node.type_name == _SLICE else value
        return Constant(type(value).__name__, value)

    def decoded(kind: str, start: int, stop: int, rest: Any) -> Slot:
        return Slot(
            kind, start, stop, tuple(decoded(*part) for part in rest) if kind == "tuple" else constant(rest)
        )

    return rule, [decoded(*slot) for slot in fields["slots"]]


def with_autocast(key: str, state: State) -> str:
    named = {kind: str(dtype).removeprefix("torch.") for kind, dtype in state}
    return _with_field(key, "autocast", named)


def with_numbers(key: str, numbers: list[Any]) -> str:
    return _with_field(key, "numbers", numbers)


def _with_field(key: str, name: str, value: Any) -> str:
    return json.dumps({**json.loads(key), name: value}, separators=(",", ":"))


def autocast_of(fields: dict[str, Any]) -> State:
    return tuple((kind, getattr(torch, name)) for kind, name in fields.get("autocast", {}).items())


def _remember(value: Any) -> str:
    name = next((name for name, other in _local.items() if other is value), f"{PROCESS}-{len(_local)}")
    _local[name] = value
    return name


class _Pickler(pickle.Pickler):
    #: The ids of the objects, such as generators, that other calls may hold too.
    shared: Collection[int] = ()

    def reducer_override(self, obj: Any) -> Any:
        """Pickle those so that they load once, and the template of a function by that function's name."""
        if id(obj) in self.shared:
            return _once, (_remember(obj), pickle.dumps(obj))
        original = obj.__globals__.get(obj.__name__) if inspect.isfunction(obj) else None
        if inspect.isfunction(original) and original is not obj and original.__code__ is obj.__code__:
            return _template, (original,)
        return NotImplemented


def _once(name: str, pickled: bytes) -> Any:
    """The one object of this name. Exported programs name this function, so it cannot move."""
    return _local[name] if name in _local else _local.setdefault(name, pickle.loads(pickled))


def _template(function: Any) -> Any:
    """The template of a function. Exported programs name this one, so it cannot move."""
    return template_of(function.__code__, function.__globals__)


def _pickled(value: Any) -> str | None:
    pickler = _Pickler(buffer := io.BytesIO())
    constants = (
        [node.value for node in walk(value.root) if isinstance(node, Constant)]
        if isinstance(value, Layout)
        else []
    )
    pickler.shared = {id(each) for each in constants if classify(type(each)) == "sealed"}
    try:
        pickler.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    return base64.b64encode(buffer.getvalue()).decode()


def _unpickled(rule: str, text: str | None) -> Any:
    if text is None:
        raise RuleError(
            f"{rule} was exported with an argument that cannot be pickled, such as a lambda or a closure.\n"
            "Export it again with a function or class that is defined at the top level of a module."
        )
    return pickle.loads(base64.b64decode(text))


def _fingerprint(rule: type) -> str:
    """A digest of the constants that a rule captured, which tells apart the rules that one factory made."""
    functions = [inspect.unwrap(method) for name in METHODS if callable(method := getattr(rule, name, None))]
    cells = [
        cell.cell_contents for function in functions for cell in getattr(function, "__closure__", None) or ()
    ]
    members = [value for name, value in sorted(vars(rule).items()) if not name.startswith("_")]
    constants = [value for value in (*cells, *members) if type(value) in CONSTANT_TYPES]
    return hashlib.sha256(repr(constants).encode()).hexdigest()[:16]


def _find(fields: dict[str, Any]) -> type:
    name, module = fields["rule"], fields["module"]
    if "<locals>" not in name:
        try:
            found: Any = importlib.import_module(module)
            for part in name.split("."):
                found = getattr(found, part)
            if found in _events.defined:
                return found  # type: ignore[no-any-return]
            if isinstance(found, type) and issubclass(found, torch.autograd.Function):
                return importlib.import_module("torchrules").from_function(found)  # type: ignore[no-any-return]
        except (ImportError, AttributeError):
            pass
    # The exporting script's `__main__` may have been imported here under its own name.
    namesakes = [
        r
        for r in _events.defined
        if r.__qualname__ == name and (r.__module__ == module or "__main__" in (module, r.__module__))
    ]
    if "<locals>" in name or len(namesakes) > 1:
        namesakes = [rule for rule in namesakes if _fingerprint(rule) == fields["fingerprint"]]
    if len(namesakes) != 1:
        problem = "several rules fit that name" if namesakes else "no such rule is defined here"
        raise RuleError(
            f"This exported program uses the rule {module}.{name}, but {problem}.\n"
            "Define or import it, once, before running the program."
        )
    return namesakes[0]
