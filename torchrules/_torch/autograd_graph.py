"""Reading the backward graph, and the classes behind its custom nodes."""

import functools
import operator
import threading
from typing import Any

import torch

from torchrules._torch.dispatcher import OpOverload
from torchrules._torch.frames import never_compile
from torchrules._torch.replays import backward_pass

#: The module of the Functions that `torch.func` wraps a written one in.
FUNC_WRAPPERS = "torch._functorch.autograd_function"
#: The number that this thread's next graph node will get.
next_node_number = torch._C._autograd._get_sequence_nr
#: The Function that made a custom node.
class_of = operator.attrgetter("_forward_cls")
#: A graph of so few nodes can be freed by recursion, even on a small stack. A larger one is cut into short chains.
_FEW_NODES, _STRIDE = 500, 100


def node_number(node: Any) -> int:
    number: int = node._sequence_nr()
    return number


class _Releasing(threading.local):
    waiting: list[Any] | None = None


_releasing = _Releasing()


class _Stake:
    """Holds the nodes before its own, and lets go of them in a loop in place of a deeper recursion."""

    def __init__(self, earlier: list[Any]) -> None:
        self.earlier = earlier

    def __del__(self, here: _Releasing = _releasing) -> None:
        if here.waiting is not None:
            here.waiting += self.earlier
            return
        here.waiting = self.earlier
        while here.waiting:
            here.waiting.pop()
        here.waiting = None


never_compile(_Stake.__del__, nor_callees=True)


def free_without_recursion(nodes: list[Any]) -> None:
    """Keep these nodes, which Python has touched, from overflowing the stack when torch frees them recursively."""
    depths: dict[Any, int] = {}
    for node in sorted(nodes, key=node_number, reverse=True) if len(nodes) > _FEW_NODES else ():
        earlier = [target for target, _ in node.next_functions if target is not None]
        depth = depths.get(node, 0) + 1
        if depth >= _STRIDE and earlier:
            node.metadata["torchrules"], depth = _Stake(earlier), 0
        for target in earlier:
            depths[target] = max(depths.get(target, 0), depth)


def in_backward() -> bool:
    """Whether the engine is running this code, on whichever thread."""
    return bool(backward_pass() != -1)


def leaf_of(node: Any) -> torch.Tensor | None:
    """The tensor whose `.grad` this node fills, if it is that kind of node."""
    return node.variable if type(node) is torch._C._functions.AccumulateGrad else None  # type: ignore[attr-defined]


def function_of(node: Any) -> type | None:
    """The `autograd.Function` that someone wrote for this node, beneath the wrappers of `torch.func`."""
    function = getattr(node, "_forward_cls", None)
    return None if function is None else written_function(function)


def written_function(function: Any) -> type:
    """The Function that someone wrote, from one that `torch.func` may have wrapped it in."""
    while function.__module__ == FUNC_WRAPPERS:
        captured = function.backward.__code__.co_freevars
        if "autograd_function" not in captured:
            break
        function = function.backward.__closure__[captured.index("autograd_function")].cell_contents
    written: type = function
    return written


def is_compiled_function(function: type) -> bool:
    """Whether the compiler generated this Function."""
    return function.__module__.startswith(("torch._functorch._aot_autograd", "torch._inductor"))


def op_with_registered_backward(function: type) -> str | None:
    """The custom op for which `torch.library.register_autograd` made this Function, if it did."""
    name = function.__name__.removeprefix("GeneratedBackwardFor_")
    is_made = name != function.__name__ and not name.startswith(("_", "torch"))
    return name.removesuffix("_default") if is_made else None


def custom_op_name(op: Any) -> str | None:
    """The `library::name` of an operator, or `None` if it is torch's own or ours."""
    if isinstance(op, OpOverload):
        name: str = op._schema.name
    elif isinstance(op, torch._ops.OpOverloadPacket):
        name = op._qualified_op_name
    else:
        return None
    return None if name.startswith(("aten::", "prim", "torchrules", "profiler::")) else name


@functools.lru_cache(maxsize=1024)
def _saved_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensors(node: Any) -> dict[str, torch.Tensor]:
    """The tensors that a node still holds, by name, except those that reading would recompute or fetch."""
    found = {}
    kind: type = type(node)
    for attribute in _saved_attributes(kind):
        try:
            saved = getattr(node, attribute)
            for at, each in enumerate(saved if isinstance(saved, tuple) else [saved]):
                if getattr(each, "unpack_hook", True) is None and isinstance(data := each.data, torch.Tensor):
                    found[f"{attribute.removeprefix('_raw_saved_')}{at or ''}"] = data
        except RuntimeError:  # An earlier backward freed it.
            continue
    return found


def refusals_to_unpack(node: Any) -> list[tuple[str, torch.Tensor | None]]:
    """What torch says of each saved tensor that was changed or freed, with the tensor if it is still there."""
    found: list[tuple[str, torch.Tensor | None]] = []
    kind: type = type(node)
    for attribute in _saved_attributes(kind):
        held = []
        try:
            saved = getattr(node, attribute)
            held = list(saved) if isinstance(saved, tuple) else [saved]
            if all(getattr(each, "unpack_hook", None) is None for each in held):  # A hook might recompute.
                is_custom = function_of(node) is not None
                getattr(node, "saved_tensors" if is_custom else attribute.removeprefix("_raw"))
        except RuntimeError as error:
            tensors = [each.data for each in held if each is not None and isinstance(each.data, torch.Tensor)]
            found += [(str(error), tensor) for tensor in tensors] or [(str(error), None)]
    return found


def is_polynomial(node: Any) -> bool:
    """Whether the node is that of a whole, positive power, as `square` is."""
    exponent = node._saved_exponent if type(node).__name__ == "PowBackward0" else None
    return isinstance(exponent, int | float) and exponent >= 1 and exponent == int(exponent)


def runs_compiled_graph(function: type) -> bool:
    """Whether this Function is the one whose backward runs a compiled graph."""
    # AOTAutograd defines a new class for each graph, so there is none to compare with.
    return function.__name__ == "CompiledFunction" and function.__module__.startswith("torch._functorch.")
