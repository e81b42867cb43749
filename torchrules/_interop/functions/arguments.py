"""A Function's arguments, taken apart into the tensors that its rule is applied to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchrules._errors import RuleError
from torchrules._interop.functions.by_hand import with_defaults
from torchrules._rule.guards.captures import is_tracked
from torchrules._structures.dtypes import is_inexact
from torchrules._structures.layout import ByReference, Layout
from torchrules._structures.tree import flatten, leaf_paths, rebuild
from torchrules._torch import functorch


class Arguments(NamedTuple):
    layout: Layout
    #: For each argument, the number of the leaf that it is, unless it only holds leaves or has none.
    leaf_numbers: list[int | None]
    #: For each leaf, whether autograd or a transform differentiates it.
    tracked: list[bool]

    def around(self, leaves: Sequence[Tensor]) -> list[Any]:
        return [arg.value if isinstance(arg, _Boxed) else arg for arg in rebuild(self.layout, leaves)]

    def needs_input_grad(self) -> list[bool]:
        return [number is not None and self.tracked[number] for number in self.leaf_numbers]

    def nested_and_tracked(self) -> list[str]:
        """The paths of the leaves that need a gradient, and are no argument that backward could give one."""
        paths = enumerate(leaf_paths(self.layout))
        return [path for number, path in paths if self.tracked[number] and number not in self.leaf_numbers]


def take_apart(function: Any, args: Sequence[Any]) -> tuple[list[Tensor], Arguments]:
    args = with_defaults(function, args)
    # One structure, so that a module argument shares its parameters with those passed beside it.
    whole = [arg if isinstance(arg, Tensor) or _takes_part(arg) else _Boxed(arg) for arg in args]
    leaves, layout = flatten(whole, "args")
    numbers = {id(leaf): number for number, leaf in enumerate(leaves)}
    return leaves, Arguments(layout, [numbers.get(id(arg)) for arg in args], list(map(_is_tracked, leaves)))


class _Boxed(ByReference):
    """An argument that the Function gets as it is."""

    def __init__(self, value: object) -> None:
        self.value = value


def _is_tracked(tensor: Tensor) -> bool:
    return is_inexact(tensor) and is_tracked(tensor, grad_enabled=True)


def _takes_part(argument: object) -> bool:
    """Whether it holds a tensor that a transform or autograd follows. If not, it is left as it is."""
    try:
        leaves = flatten(argument, "argument")[0]
    except RuleError:
        return False
    return any(functorch.level_of(leaf) != -1 or _is_tracked(leaf) for leaf in leaves)
