"""What autograd does around a Function's methods and with its `ctx`, for callers that run them by hand."""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchrules._errors import RuleError
from torchrules._rule.reading.ops import tensors_in
from torchrules._rule.reading.places import Change, Place, changed_keys, changes, places_within, put_back
from torchrules._rule.reading.reach import Reach
from torchrules._rule.reading.slots import Meta
from torchrules._rule.watching.memory import aliases, is_borrowed
from torchrules._signatures import signature
from torchrules._structures.appearance import appearance_of, with_appearance, with_attributes_of
from torchrules._structures.classes import classify
from torchrules._structures.dtypes import is_inexact
from torchrules._torch import function_context, functorch
from torchrules._torch.function_context import Context
from torchrules._torch.probes import unobserved


def as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def is_inexact_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and is_inexact(value)


def with_defaults(function: Any, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments with their defaults, as `Function.apply` fills them in for `setup_context`."""
    if not function_context.overrides(function, "setup_context"):
        return args
    bound = signature(function.forward).bind(*args)
    bound.apply_defaults()
    return bound.args


def among(value: object, others: Sequence[Any]) -> bool:
    return any(value is other for other in others)


def is_differentiable(output: object, ctx: Context) -> bool:
    return is_inexact_tensor(output) and not among(output, ctx.non_differentiable)


def seed_for(ctx: Context, cotangent: Any, like: Meta | None) -> Tensor | None:
    """What autograd would pass to backward for one output. A copy, since backward may change it."""
    if isinstance(cotangent, Tensor):
        return with_attributes_of(cotangent, cotangent.clone(memory_format=torch.contiguous_format))
    return like.zeros() if like is not None and ctx.materialize_grads else None


def run_backward(function: Any, ctx: Context, grads: Sequence[Tensor | None]) -> Sequence[Any]:
    returned = function_context.backward_of(function)(ctx, *grads)
    found = as_tuple(returned)
    count = len(ctx.needs_input_grad)
    if len(found) < count or any(extra is not None for extra in found[count:]):
        raise RuleError(
            f"{function.__name__}.backward returned {len(found)} gradients for {count} arguments.\n"
            "Return one for each argument of forward, with None for those that have none."
        )
    return found[:count]


class ReusableContext:
    """A `ctx` that serves a run of backward for each row of a Jacobian, though backward may use it up."""

    def __init__(
        self,
        ctx: Context,
        arguments: Sequence[Tensor],
        reaches: Sequence[Reach],
        is_plain: bool,
        homes: frozenset[str],
    ) -> None:
        """Writes must take effect on what is in `reaches`. Outside a plain call its containers are only copies."""
        others = [tensor for reach in reaches for tensor in reach.tensors]
        places = [
            place for reach in reaches for place in (*reach.arrays, *(each for each, _ in reach.contents))
        ]
        self._ctx, self._homes = ctx, homes
        self._outside = {id(each) for place in places for each in (place.holder, place.owner)}
        self._shared = self._outside if is_plain else ()
        found: list[Tensor] = []
        #: What it holds apart from tensors, arrays, lists and dicts. It cannot be copied, and is put back instead.
        self._objects: list[Any] = []
        _mapped(vars(ctx), found.append, lambda array: array, other=self._objects.append)
        self._inner = inner = [
            place.holder for place in self._own_places() if isinstance(place.holder, Tensor)
        ]
        found += inner
        #: The tensors that it holds which are the memory of an argument.
        self.arguments = [held for held in found if any(aliases(held, each) for each in arguments)]
        self._callers = [
            *self.arguments,
            *(held for held in found if any(aliases(held, each) for each in others)),
        ]
        self._was_used = False
        self._used_up: list[Change] = []
        held = [
            t
            for t in (*tensors_in(vars(ctx).values()), *inner)
            if t.requires_grad and not among(t, arguments)
        ]
        #: The copies that the latest run got, each beside its original.
        self._spares: list[tuple[Tensor, Tensor]] = []
        self._holds_graph = not all(tensor.is_leaf for tensor in held)
        #: A backward that calls `.backward()` and reads their `.grad` must find it empty each time.
        self._accumulators = [t for t in held if type(t) is Tensor and t.is_leaf and t.grad is None]

    def fresh(self, is_probe: bool = False) -> Context:
        """A `ctx` for one run of backward. A probe, which no user asked for, gets copies of the caller's tensors."""

        def spared(tensor: Tensor) -> Tensor:
            is_callers = among(tensor, self._callers)
            is_in_graph = tensor.requires_grad and (self._holds_graph or not is_callers)
            if is_in_graph or (is_callers and not is_probe):
                return tensor
            with functorch.Outside():  # A probe may run under a transform, which forbids `requires_grad_`.
                spare = with_appearance(tensor.detach().clone(), appearance_of(tensor))
                spare.requires_grad_(tensor.requires_grad)
            self._spares += [(tensor, spare)] * is_callers
            return spare

        self._spares = []
        with functorch.Outside(), unobserved():
            put_back(self._used_up)
        for tensor in self._accumulators:
            tensor.grad = None
        ctx, shared = copy.copy(self._ctx), () if is_probe else self._shared
        copied = functools.partial(_mapped, tensor=spared, array=lambda array: array.copy(), shared=shared)
        for name, value in list(vars(ctx).items()):
            vars(ctx)[name], vars(self._ctx)[name] = self._divided(value, copied)
        self._was_used = True
        return ctx

    def _divided(self, value: Any, copied: Callable[[Any], Any]) -> tuple[Any, ...]:
        """What this run gets for a value on the `ctx`, and what is left for the next."""
        if type(value) is tuple and value:
            return tuple(zip(*(self._divided(item, copied) for item in value)))
        # The first run gets the containers themselves, since one may be the caller's own, such as a log.
        return (
            (copied(value), value) if self._was_used or isinstance(value, Tensor) else (value, copied(value))
        )

    @contextlib.contextmanager
    def remembering(self, ctx: Context) -> Iterator[None]:
        """Keep for the next run what this one assigns to its `ctx`, unless that is `None`, which only frees memory."""
        before = dict(vars(ctx))
        yield
        for name in changed_keys(before, vars(ctx)):
            if vars(ctx).get(name) is not None:
                vars(self._ctx)[name] = vars(ctx)[name]

    def _own_places(self) -> list[Place]:
        return places_within(tuple(self._objects), self._homes, self._outside)

    def owns(self, tensor: Tensor) -> bool:
        """Whether the tensor may be in the memory of one of its objects."""
        return bool(self._objects) and is_borrowed(tensor, self._inner)

    @contextlib.contextmanager
    def noting_use(self) -> Iterator[None]:
        """Surround a run of backward that may not be the last. The next finds the objects as this one did."""
        with functorch.Outside(), unobserved():
            own = [
                (each, each.read()) for each in self._own_places() if not among(each.holder, self._callers)
            ]
        try:
            yield
        finally:
            with functorch.Outside(), unobserved():
                self._used_up += changes(own)

    def standing_for(self, tensor: Tensor) -> list[Tensor]:
        """An argument, and any copies of it that the latest run got."""
        return [tensor, *(spare for original, spare in self._spares if original is tensor)]

    def keeping_graphs(self) -> contextlib.AbstractContextManager[Any]:
        """A context for backward in which autograd keeps any graph that forward left on the `ctx`."""
        return _RetainingGraphs() if self._holds_graph else contextlib.nullcontext()


def _mapped(
    value: Any,
    tensor: Callable[[Tensor], Any],
    array: Callable[[Any], Any],
    shared: Collection[int] = (),
    other: Callable[[Any], Any] = lambda value: value,
) -> Any:
    """A copy of the containers in `value` that are not `shared`, with their items changed by these functions."""
    if isinstance(value, Tensor):
        return tensor(value)
    if id(value) in shared:
        return value
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, tensor, array, shared, other) for item in value)
    if type(value) is dict:
        return {key: _mapped(item, tensor, array, shared, other) for key, item in value.items()}
    return array(value) if classify(type(value)) == "array" else other(value)


class _RetainingGraphs(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            kwargs = {**kwargs, "retain_graph": True}
        return func(*args, **kwargs)
