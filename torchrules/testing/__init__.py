"""Assertions for tests of custom derivatives. They work under pytest, under unittest and on their own."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

# Imported on first use, so that pytest starts without torch.
_HOMES = {"assert_fires": "_fires", "assert_gradients": "_gradients", "check": "_check"}

__all__ = ["assert_fires", "assert_gradients", "check"]

if _TYPE_CHECKING:
    from torchrules.testing._check import check
    from torchrules.testing._fires import assert_fires
    from torchrules.testing._gradients import assert_gradients
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
