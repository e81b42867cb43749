"""A rule and its inputs, as a function from a list of tensors to a list of tensors."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._differences import Flat, Tensors
from torchrules._interop.from_function import as_written
from torchrules._rule.base import Rule
from torchrules._rule.watching.draws import RandomState
from torchrules._structures.arguments import Argument, Result
from torchrules._structures.dtypes import is_inexact
from torchrules._structures.tree import flatten, rebuild
from torchrules._torch.function_context import overrides


class Subject:
    """It works on copies of the inputs; with `widen`, on copies in double precision."""

    def __init__(
        self, rule: Any, inputs: Sequence[Any], options: dict[str, Any], state: RandomState, *, widen: bool
    ) -> None:
        self.rule, self.name, self.state = rule, rule.__name__, state
        self.is_rule = issubclass(rule, Rule)
        #: The class in which the user wrote the derivative.
        self.written = as_written(rule)
        self.inputs = [_copied(value, widen) for value in inputs]
        self.options = {name: _copied(value, widen) if widen else value for name, value in options.items()}

        self.names = _input_names(self.written, len(inputs))
        given = [Argument(value, name) for value, name in zip(inputs, self.names)]
        self._leave_out_constants(given)
        #: For each input, the numbers of the leaves that are differentiated.
        self._active = [argument.active for argument in given]
        self.paths = [path for argument in given for path in argument.paths()]
        self.primals = [t.detach() for argument in self._arguments() for t in argument.primals()]

    @property
    def declares(self) -> bool:
        """Whether it was written as a rule, and so can say that it is a surrogate or opaque."""
        return issubclass(self.written, Rule)

    def writes(self, method: str) -> bool:
        inherited = getattr(Rule if self.declares else torch.autograd.Function, method, None)
        return getattr(self.written, method, None) not in (None, inherited)

    def arguments(self, primals: Tensors) -> list[Any]:
        """The rule's inputs, around copies of `primals`."""
        remaining = [primal.clone() for primal in primals]
        return [a.around([remaining.pop(0) for _ in a.active]) for a in self._arguments()]

    def traceable(self, primals: Tensors) -> list[Tensor]:
        return Result(self.rule.apply(*self.arguments(primals), **self.options)).inexact

    def __call__(self, primals: Tensors) -> list[Tensor]:
        self.state.restore()
        return self.traceable(primals)

    def like(self, function: Callable[..., Any]) -> Flat:
        """Another function of the same inputs, and of those options that it takes."""
        try:
            taken = inspect.signature(function).parameters
        except ValueError:  # One of torch's built-in functions.
            options = self.options
        else:
            takes_all = any(p.kind is p.VAR_KEYWORD for p in taken.values())
            options = {name: value for name, value in self.options.items() if takes_all or name in taken}

        def flat(primals: Tensors) -> list[Tensor]:
            self.state.restore()
            out = function(*self.arguments(primals), **options)
            is_array = hasattr(out, "__array__") and not isinstance(out, Tensor)
            return Result(torch.as_tensor(out, device=primals[0].device) if is_array else out).inexact

        return flat

    def _leave_out_constants(self, given: list[Argument]) -> None:
        constants = getattr(self.rule, "nondifferentiable", ())
        constants = (constants,) if isinstance(constants, str) else constants
        # A Function cannot declare its constants, so there `requires_grad` chooses, if it is used at all.
        by_flag = not self.declares and any(t.requires_grad for argument in given for t in argument.primals())
        for argument in given:
            if argument.layout.name.partition("[")[0] in constants:
                argument.active = []
            elif by_flag:
                argument.active = [n for n in argument.active if argument.leaves[n].requires_grad]

    def _arguments(self) -> list[Argument]:
        arguments = [Argument(value, "input") for value in self.inputs]
        for argument, active in zip(arguments, self._active):
            argument.active = active
        return arguments


def _copied(value: Any, widen: bool) -> Any:
    leaves, layout = flatten(value, "input")
    copies = [leaf.detach().clone() for leaf in leaves]
    if widen:
        copies = [t.to(torch.promote_types(t.dtype, torch.float64)) if is_inexact(t) else t for t in copies]
    return rebuild(layout, copies) if leaves else value


def _input_names(written: Any, count: int) -> list[str]:
    parameters = list(inspect.signature(written.forward).parameters.values())
    takes_ctx = not issubclass(written, Rule) and not overrides(written, "setup_context")
    names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL][takes_ctx:]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return [*names, *(f"{rest}[{index}]" for index in range(count - len(names)))][:count]
