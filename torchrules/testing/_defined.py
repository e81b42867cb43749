"""The rules and `Function`s that are defined in this process."""

import inspect
from collections.abc import Iterator

import torch

from torchrules import _events
from torchrules.diagnostics._record.patches.functions import is_torchs_own, is_written


def known_rules() -> list[type]:
    """Every `Rule` and plain `Function` that someone has defined with a derivative, apart from torch's.

    A `Function` is left out if a subclass inherits its derivative, since that makes it a base.
    """

    def derivatives(function: type) -> list[object]:
        return [inspect.getattr_static(function, name) for name in ("backward", "vjp", "jvp")]

    def is_final(function: type) -> bool:
        others = (torch.autograd.Function, *plain_functions(function))
        return derivatives(function) not in map(derivatives, others)

    return [*_events.defined, *filter(is_final, plain_functions())]


def plain_functions(base: type = torch.autograd.Function) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(base)
    for function in subclasses:
        if is_written(function) and not is_torchs_own(function):
            yield function
        yield from plain_functions(function)
