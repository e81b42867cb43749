"""A rule and its inputs, as a function from a list of tensors to a list of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._differences import Flat, Tensors
from torchrules._interop.from_function import as_written
from torchrules._rule.base import Rule
from torchrules._rule.forward import constants_in
from torchrules._rule.reading.slots import take, with_copies
from torchrules._rule.watching.draws import RandomState
from torchrules._signatures import signature
from torchrules._structures.arguments import Argument
from torchrules._structures.dtypes import is_coarse, is_inexact
from torchrules._structures.tree import flatten, rebuild
from torchrules._torch.function_context import overrides


class Subject:
    """The rule under check, on copies of its inputs. With `widen` the copies are in double precision."""

    def __init__(
        self, rule: Any, inputs: Sequence[Any], options: dict[str, Any], state: RandomState, *, widen: bool
    ) -> None:
        self.rule, self.name, self.state = rule, rule.__name__, state
        self.is_rule = issubclass(rule, Rule)
        #: The class in which the user wrote the derivative.
        self.written = as_written(rule)
        self.inputs = [_copied(value, widen) for value in inputs]
        self._definition = rule._runner.definition if "_runner" in vars(rule) else None
        self.mutates: tuple[str, ...] = self._definition.mutates if self._definition else ()
        self.options = {
            name: _copied(value, widen) if widen or name in self.mutates else value
            for name, value in options.items()
        }
        #: The rounding error of its coarsest output that is given a wider dtype to be compared; or else 0.
        self.rounding = 0.0

        self.names = _input_names(self.written, len(inputs))
        given = [Argument(value, name) for value, name in zip(inputs, self.names)]
        self._leave_out_constants(given)
        #: The paths of the inputs in eight bits, which are constants.
        self.coarse = [p for a in given for p, t in zip(a.paths(), a.primals()) if is_coarse(t)]
        for argument in given:
            argument.active = [number for number in argument.active if not is_coarse(argument.leaves[number])]
        self.is_sparse = any(leaf.layout is not torch.strided for each in given for leaf in each.leaves)
        #: For each input, the numbers of the leaves that are differentiated.
        self._active = [argument.active for argument in given]
        self.paths = [path for argument in given for path in argument.paths()]
        self.primals = [comparable(t.detach()) for argument in self._arguments() for t in argument.primals()]

    @property
    def declares(self) -> bool:
        """Whether the class is a `Rule` as written, and so can declare that it is a surrogate or opaque."""
        return issubclass(self.written, Rule)

    @property
    def is_declared_surrogate(self) -> bool:
        return bool(getattr(self.written, "surrogate", False))

    def writes(self, method: str) -> bool:
        inherited = getattr(Rule if self.declares else torch.autograd.Function, method, None)
        return getattr(self.written, method, None) not in (None, inherited)

    def arguments(self, primals: Tensors) -> list[Any]:
        """The rule's inputs, around copies of `primals`."""
        remaining = [primal.clone() for primal in primals]
        return [
            argument.around([_laid_out_like(remaining.pop(0), own) for own in argument.primals()])
            for argument in self._arguments()
        ]

    def applied_to(self, arguments: Sequence[Any]) -> list[Tensor]:
        return self._varying(self.rule.apply(*arguments, **with_copies(self.options, self.mutates)))

    def traceable(self, primals: Tensors) -> list[Tensor]:
        return self.applied_to(self.arguments(primals))

    def __call__(self, primals: Tensors) -> list[Tensor]:
        self.state.restore()
        return self.traceable(primals)

    def _varying(self, out: Any) -> list[Tensor]:
        """The tensors of an output that have derivatives, in a form that can be compared."""
        tensors: list[Tensor] = []
        slot = take(out, "out", tensors, ties=False)
        constants = constants_in(self._definition, slot) if self._definition else ()
        varying = [tensor for at, tensor in enumerate(tensors) if is_inexact(tensor) and at not in constants]
        if not torch.compiler.is_dynamo_compiling():
            self.rounding = max([self.rounding, *(torch.finfo(t.dtype).eps for t in varying if is_coarse(t))])
        return [comparable(tensor) for tensor in varying]

    def like(self, function: Callable[..., Any]) -> Flat:
        """Another function of the same inputs, such as the reference, flattened in the same way."""
        try:
            taken = signature(function).parameters
        except ValueError:  # One of torch's built-in functions.
            options = self.options
        else:
            takes_all = any(p.kind is p.VAR_KEYWORD for p in taken.values())
            options = {name: value for name, value in self.options.items() if takes_all or name in taken}

        def flat(primals: Tensors) -> list[Tensor]:
            self.state.restore()
            out = function(*self.arguments(primals), **with_copies(options, self.mutates))
            is_array = hasattr(out, "__array__") and not isinstance(out, Tensor)
            return self._varying(torch.as_tensor(out, device=primals[0].device) if is_array else out)

        return flat

    def _leave_out_constants(self, given: list[Argument]) -> None:
        constants = self._definition.nondifferentiable if self._definition else ()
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


def comparable(tensor: Tensor) -> Tensor:
    """The same values, in a layout and a dtype for which torch has arithmetic."""
    dense = tensor if tensor.layout is torch.strided else tensor.to_dense()
    return (dense.float() if dense.is_mps else dense.double()) if is_coarse(dense) else dense


def _laid_out_like(dense: Tensor, like: Tensor) -> Tensor:
    """The dense values in the layout of `like`. A sparse one keeps only the entries that `like` has."""
    if like.layout is torch.strided:
        return dense
    is_blocked = like.layout in (torch.sparse_bsr, torch.sparse_bsc)
    blocks = like.values().shape[1:3] if is_blocked else None
    entries = dense * (like.detach().to_dense() != 0)
    return entries.to_sparse(layout=like.layout, blocksize=blocks, dense_dim=like.dense_dim())


def _copied(value: Any, widen: bool) -> Any:
    leaves, layout = flatten(value, "input")
    copies = [leaf.detach().clone() for leaf in leaves]
    if widen:
        copies = [
            t.to(torch.promote_types(t.dtype, torch.float64)) if is_inexact(t) and not is_coarse(t) else t
            for t in copies
        ]
    return rebuild(layout, copies) if leaves else value


def _input_names(written: Any, count: int) -> list[str]:
    parameters = list(signature(written.forward).parameters.values())
    takes_ctx = not issubclass(written, Rule) and not overrides(written, "setup_context")
    names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL][takes_ctx:]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return [*names, *(f"{rest}[{index}]" for index in range(count - len(names)))][:count]
