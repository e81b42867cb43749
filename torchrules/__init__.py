"""Write one derivative for every PyTorch mode, and find the line where a gradient was lost.

PYTEST_DONT_REWRITE: pytest would warn when this is imported before it starts, and there is no assert here.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from torchrules._errors import RuleError
from torchrules._torch import checked as _torch_checked

__version__ = "0.2.0.dev0"

# Imported on first use, so that the command line and the pytest plugin start without torch.
_HOMES = {
    "Rule": "_rule.base",
    "keep": "_rule.markers",
    "opaque": "_rule.markers",
    "explain": "_rule.explain",
    "decompositions": "_rule.compiled.exported",
    "grad": "_structures.transforms",
    "grad_and_value": "_structures.transforms",
    "jvp": "_structures.transforms",
    "vjp": "_structures.transforms",
    "override": "_interop.override",
    "from_function": "_interop.from_function",
    "doctor": "diagnostics",
}

__all__ = [
    "Rule",
    "RuleError",
    "decompositions",
    "doctor",
    "explain",
    "from_function",
    "grad",
    "grad_and_value",
    "jvp",
    "keep",
    "opaque",
    "override",
    "vjp",
]

if _TYPE_CHECKING:
    from torchrules._interop.from_function import from_function
    from torchrules._interop.override import override
    from torchrules._rule.base import Rule
    from torchrules._rule.compiled.exported import decompositions
    from torchrules._rule.explain import explain
    from torchrules._rule.markers import keep, opaque
    from torchrules._structures.transforms import grad, grad_and_value, jvp, vjp
    from torchrules.diagnostics import doctor
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'torchrules' has no attribute {name!r}")
        with _torch_checked():
            value = globals()[name] = getattr(_import_module(f"torchrules.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


def load_ipython_extension(shell: object) -> None:
    """`%load_ext torchrules` adds the `%%doctor` cell magic."""
    _import_module("torchrules.diagnostics._magic").load_ipython_extension(shell)
