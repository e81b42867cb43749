"""The two marks that a rule's author sets: `keep` on a result, `opaque` on a method."""

from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

from torchrules._errors import RuleError

T = TypeVar("T")

#: The attribute that `opaque` sets on a method.
MARK = "_torchrules_opaque"
_ELEMENTWISE = "elementwise"


class Kept:
    """What `keep` returns."""

    #: The positions of the output's tensors that have no gradient.
    constants: tuple[int, ...] = ()

    def __init__(self, out: Any, residuals: dict[str, Any]) -> None:
        self.out = out
        self.residuals = residuals


def keep(out: T, /, **residuals: Any) -> T:
    """Return this from `forward` to offer `residuals` to the derivative, which asks for them by name."""
    if isinstance(out, Kept):
        return cast(T, Kept(out.out, {**out.residuals, **residuals}))
    return cast(T, Kept(out, residuals))


@overload
def opaque(method: T, /) -> T: ...
@overload
def opaque(*, elementwise: bool = False) -> Callable[[T], T]: ...
def opaque(method: Any = None, /, *, elementwise: bool = False) -> Any:
    """Mark a rule's method as one that cannot be traced. It then gets plain, detached tensors.

    Under vmap it is called once for each example. With `elementwise=True` it may be given the whole batch.
    """

    def mark(method: T) -> T:
        function = getattr(method, "__func__", method)
        if not callable(function):
            raise RuleError(
                f"torchrules.opaque marks a method, but got {method!r}.\n"
                "Write @torchrules.opaque, or @torchrules.opaque(elementwise=True)."
            )
        setattr(function, MARK, _ELEMENTWISE if elementwise else True)
        return method

    return mark if method is None else mark(method)


def is_opaque(method: object) -> bool:
    return getattr(method, MARK, False) is True or is_elementwise(method)


def is_elementwise(method: object) -> bool:
    return getattr(method, MARK, False) == _ELEMENTWISE
