"""The two marks that a rule's author sets: `keep` on a result, `opaque` on a method."""

from typing import Any, TypeVar, cast

T = TypeVar("T")

_OPAQUE = "_torchrules_opaque"


class Kept:
    """What `keep` returns."""

    def __init__(self, out: Any, residuals: dict[str, Any]) -> None:
        self.out = out
        self.residuals = residuals


def keep(out: T, /, **residuals: Any) -> T:
    """Return this from `forward` to offer `residuals` to the derivative, which asks for them by name."""
    if isinstance(out, Kept):
        return cast(T, Kept(out.out, {**out.residuals, **residuals}))
    return cast(T, Kept(out, residuals))


def opaque(method: T) -> T:
    """Mark a rule's method as one that cannot be traced. It then gets plain, detached tensors."""
    setattr(getattr(method, "__func__", method), _OPAQUE, True)
    return method


def is_opaque(method: object) -> bool:
    return getattr(method, _OPAQUE, False) is True
