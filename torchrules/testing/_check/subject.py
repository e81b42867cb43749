"""A rule and its inputs, as a function from a list of tensors to a list of tensors."""

import inspect
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._rule.base import Rule
from torchrules._structures.arguments import Argument, Result, is_inexact
from torchrules._structures.tree import flatten, rebuild

Tensors = Sequence[Tensor]
Flat = Callable[[Tensors], list[Tensor]]


class RandomState:
    """Of torch, Python and NumPy. Restoring it before each call makes a random forward repeat itself."""

    def __init__(self) -> None:
        self.cpu = torch.get_rng_state()
        self.cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self.python = random.getstate()
        self.numpy = sys.modules["numpy"].random.get_state() if "numpy" in sys.modules else None

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        torch.cuda.set_rng_state_all(self.cuda)
        random.setstate(self.python)
        if self.numpy is not None:
            sys.modules["numpy"].random.set_state(self.numpy)


class Subject:
    def __init__(
        self, rule: Any, inputs: Sequence[Any], options: dict[str, Any], state: RandomState, *, widen: bool
    ) -> None:
        self.rule, self.name, self.state = rule, rule.__name__, state
        self.is_rule = issubclass(rule, Rule)
        #: The class in which the user wrote the derivative.
        self.written = getattr(rule, "original", rule)
        self.inputs = [_copied(value, widen) for value in inputs]
        self.options = {name: _copied(value, widen) if widen else value for name, value in options.items()}

        self.names = names = _input_names(self.written, len(inputs))
        given = [Argument(value, name) for value, name in zip(inputs, names)]
        constants = getattr(rule, "nondifferentiable", ())
        constants = (constants,) if isinstance(constants, str) else constants
        # A Function cannot declare its constants, so there `requires_grad` chooses, if it is used at all.
        by_flag = not self.declares and any(t.requires_grad for argument in given for t in argument.primals())
        for argument in given:
            if argument.layout.name.partition("[")[0] in constants:
                argument.active = []
            elif by_flag:
                argument.active = [n for n in argument.active if argument.leaves[n].requires_grad]
        self.active = [argument.active for argument in given]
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

    def _arguments(self) -> list[Argument]:
        arguments = [Argument(value, "input") for value in self.inputs]
        for argument, active in zip(arguments, self.active):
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
    takes_ctx = (
        not issubclass(written, Rule) and written.setup_context is torch.autograd.Function.setup_context
    )
    names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL][takes_ctx:]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return [*names, *(f"{rest}[{index}]" for index in range(count - len(names)))][:count]


def pull(function: Flat, primals: Tensors, cotangents: Tensors) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the gradients, by plain `backward`."""
    leaves = [primal.detach().requires_grad_() for primal in primals]
    outputs = function(leaves)
    return [out.detach() for out in outputs], gradients(outputs, leaves, cotangents)


def gradients(
    outputs: Tensors, leaves: Tensors, cotangents: Tensors, create_graph: bool = False
) -> list[Tensor]:
    pairs = [(out, cotangent.clone()) for out, cotangent in zip(outputs, cotangents) if out.requires_grad]
    if not pairs:
        return [torch.zeros_like(leaf) for leaf in leaves]
    tracked, seeds = zip(*pairs)
    found = torch.autograd.grad(tracked, leaves, seeds, create_graph=create_graph, allow_unused=True)
    return [torch.zeros_like(leaf) if gradient is None else gradient for gradient, leaf in zip(found, leaves)]


def dot(left: Tensors, right: Tensors) -> Tensor:
    """The real inner product, under which a vjp is the transpose of a jvp."""
    return torch.stack([torch.real(a.conj() * b).sum().cpu().double() for a, b in zip(left, right)]).sum()
