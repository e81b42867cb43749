"""An `autograd.Function` run by hand on plain tensors: once, or once for each example of a vmap."""

import contextlib
import copy
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchrules._errors import RuleError
from torchrules._rule import transpose
from torchrules._rule.primitive import Seeds
from torchrules._rule.slots import is_inexact, meta_of
from torchrules._rule.watching import tensors_in
from torchrules._structures.classes import classify
from torchrules._structures.layout import ByReference
from torchrules._structures.tree import Layout, flatten, leaf_paths, rebuild
from torchrules._torch import eager, function_context
from torchrules._torch.function_context import Context


class Application(ByReference):
    """One call of the rule. Each run of forward gets a ticket, a tensor that finds its `ctx` again.

    A ticket can be stacked by vmap and saved by autograd, where a `ctx` may hold anything at all.
    """

    def __init__(self, function: Any, layout: Layout, direct: list[int | None], tracked: list[bool]) -> None:
        self.function, self.layout, self.tracked = function, layout, tracked
        #: For each argument, the number of the leaf that it is.
        self.direct = direct
        #: Whether the tickets may be copied. If not, a run lives only as long as autograd saves its ticket.
        self.holds_runs = True
        self.same_draws = False
        #: While `forward` runs, the caller's own constants, by leaf. An opaque method is given only copies.
        self.originals: dict[int, Tensor] = {}
        #: Set by `forward`: the argument that each output is, if changed in place; and the constant outputs.
        self.dirty: dict[int, int] = {}
        self.constant: list[int] = []
        #: The outputs that hold no tensor, from each run.
        self.python_outputs: dict[int, list[Any]] = {}
        self._runs: list[Any] = []
        self._draws: tuple[Tensor, list[Tensor]] | None = None

    def forward(self, leaves: Sequence[Tensor]) -> tuple[Any, Tensor]:
        if self.same_draws:
            self._repeat_draws()
        run = Run(self, [self.originals.get(number, leaf) for number, leaf in enumerate(leaves)])
        out = run.forward()
        # Floating-point, so that a higher derivative has to pass through it, and is refused.
        ticket = torch.tensor(len(self._runs), dtype=torch.float64, device="cpu")
        if self.holds_runs:
            self._runs.append(run)
        else:
            ticket.untyped_storage().run = run  # type: ignore[attr-defined]
            self._runs.append(weakref.proxy(run))
        return out, ticket

    def run_of(self, ticket: Tensor) -> "Run":
        return self._runs[int(ticket)]  # type: ignore[no-any-return]

    def _repeat_draws(self) -> None:
        if self._draws is None:
            self._draws = (
                torch.get_rng_state(),
                torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
            )
        torch.set_rng_state(self._draws[0])
        torch.cuda.set_rng_state_all(self._draws[1])


class Run:
    def __init__(self, application: Application, leaves: Sequence[Tensor]) -> None:
        # A proxy, since the application may hold this run.
        self.application: Application = weakref.proxy(application)
        self.function, self.direct, self.tracked = (
            application.function,
            application.direct,
            application.tracked,
        )
        self.given = leaves
        self.has_run = False
        self.metas = [meta_of(leaf) for leaf in leaves]
        self.ctx = Context([number is not None and self.tracked[number] for number in self.direct])

    def forward(self) -> Any:
        # Changes to a constant, such as running statistics, reach the caller through `.data`.
        leaves = [t.clone().requires_grad_() if need else t.data for t, need in zip(self.given, self.tracked)]
        args = [
            arg.value if isinstance(arg, Boxed) else arg for arg in rebuild(self.application.layout, leaves)
        ]
        out = function_context.run_forward(self.function, self.ctx, args)

        outputs = out if isinstance(out, tuple) else (out,)
        self.is_tuple = isinstance(out, tuple)
        self.output_metas = [meta_of(value) if isinstance(value, Tensor) else None for value in outputs]
        self.constant = [at for at, value in enumerate(outputs) if not is_differentiable(value, self.ctx)]
        self.application.constant = self.constant
        self.application.dirty = {
            at: next(position for position, arg in enumerate(args) if arg is value)
            for at, value in enumerate(outputs)
            if among(value, self.ctx.dirty_tensors)
        }
        saved = [tensor for tensor in self.ctx.to_save if tensor is not None]
        aliased = [
            t for t, leaf, need in zip(self.given, leaves, self.tracked) if not need and among(leaf, saved)
        ]
        self.versions = [(tensor, eager.version(tensor)) for tensor in (*saved, *aliased)]
        self.given = ()
        held = [tensor for tensor in tensors_in(vars(self.ctx).values()) if tensor.requires_grad]
        self.holds_graph = not all(tensor.is_leaf for tensor in held)
        #: A backward that calls `.backward()` and reads their `.grad` must find it empty each time.
        self.accumulators = [t for t in held if type(t) is Tensor and t.is_leaf and t.grad is None]
        results = []
        for at, value in enumerate(outputs):
            tensors, layout = flatten(value, "out")
            if not tensors:  # It goes round the rule, whose vmap can stack only tensors.
                self.application.python_outputs.setdefault(at, []).append(value)
            # An input is copied, so that changing the output in place does not change what was saved.
            bare = [t.detach().clone() if among(t, args) else t.detach() for t in tensors]
            results.append(rebuild(layout, bare) if tensors else None)
        return tuple(results) if self.is_tuple else results[0]

    def vjp(self, grad: Any) -> tuple[Any, ...]:
        with torch.no_grad():
            found = self._pull(list(grad) if self.is_tuple else [grad])
        return tuple(0 if gradient is None else gradient for gradient in found)

    def jvp(self, tangents: Seeds) -> Any:
        if function_context.overrides(self.function, "jvp"):
            ctx = self._fresh_context()
            ctx.to_save = ctx.saved_for_forward
            given = [None if n is None or tangents[n] is None else tangents[n].clone() for n in self.direct]  # type: ignore[union-attr]
            with torch.no_grad():
                returned = self.function.jvp(ctx, *given)
            found = returned if isinstance(returned, tuple) else (returned,)
        else:
            found = tuple(self._transposed([t if need else None for t, need in zip(tangents, self.tracked)]))
        found = tuple(0 if tangent is None else tangent for tangent in found)
        return found if self.is_tuple else found[0]

    def _transposed(self, tangents: Seeds) -> Seeds:
        variables = [None if at in self.constant else meta for at, meta in enumerate(self.output_metas)]

        def refusal(why: str) -> RuleError:
            return RuleError(
                f"{self.function.__name__}.backward must be linear in its gradients for forward mode to be "
                f"derived from it, but {why}.\nGive the Function a `jvp`, or keep it out of forward mode."
            )

        def pull(cotangents: Seeds) -> Seeds:
            found = self._pull(cotangents)
            return [meta.zeros() if g is None else g for g, meta in zip(found, self.metas)]

        try:
            found = transpose.transpose(lambda seeds, level: pull(seeds), variables, tangents, refusal)
            return transpose.probed(pull, variables, tangents, found, refusal)
        except (RuleError, RuntimeError, TypeError) as error:  # Autograd cannot follow it, as through NumPy.
            if transpose.real_size(variables) * transpose.real_size(self.metas) > _MATRIX_LIMIT:
                raise refusal(f"that cannot be shown for inputs this large ({error})") from error
        dtype = next(meta.dtype.to_real() for meta in variables if meta)
        with torch.no_grad():
            matrix = transpose.matrix_of(pull, variables, dtype)
        dense = [meta.zeros() if tangent is None else tangent for tangent, meta in zip(tangents, self.metas)]
        found = transpose.from_vector(matrix @ transpose.to_vector(dense, dtype), variables)
        return transpose.probed(pull, variables, tangents, found, refusal)

    def _pull(self, cotangents: Sequence[Any]) -> Seeds:
        """The gradient of each leaf."""
        if any(eager.version(tensor) != version for tensor, version in self.versions):
            raise RuleError(
                f"A tensor that {self.function.__name__}.forward saved for backward was changed in place.\n"
                "Change a clone of it instead."
            )
        for leaf, path in enumerate(leaf_paths(self.application.layout)):
            if self.tracked[leaf] and leaf not in self.direct:
                raise RuleError(
                    f"`{path}` needs a gradient, but {self.function.__name__} gives none to a tensor "
                    "inside an argument.\nPass it as an argument of its own, or freeze it."
                )
        ctx = self._fresh_context()
        grads = [
            seed_for(ctx, None if at in self.constant else cotangent, meta)
            for at, (cotangent, meta) in enumerate(zip(cotangents, self.output_metas))
        ]
        found: list[Tensor | None] = [None] * len(self.metas)
        with _RetainingGraphs() if self.holds_graph else contextlib.nullcontext():
            gradients = run_backward(self.function, ctx, grads)
        for number, gradient in zip(self.direct, gradients):
            if number is not None and gradient is not None and self.tracked[number]:
                meta = self.metas[number]
                gradient = gradient.sum_to_size(meta.shape) if gradient.shape != meta.shape else gradient
                gradient = (gradient if meta.dtype.is_complex else gradient.real).to(meta.device, meta.dtype)
                found[number] = gradient if found[number] is None else found[number] + gradient
        return found

    def _fresh_context(self) -> Context:
        """Backward may use up its `ctx`, yet runs once for each row of a Jacobian."""
        for tensor in self.accumulators:
            tensor.grad = None
        ctx = copy.copy(self.ctx)
        spares = {name: _spare(value) for name, value in vars(ctx).items()}
        # The first run gets the originals, since a list there may be the caller's own, such as a log.
        vars(ctx if self.has_run else self.ctx).update(
            {name: spare for name, spare in spares.items() if not isinstance(spare, (Tensor, tuple))}
        )
        vars(ctx).update(
            {name: spare for name, spare in spares.items() if isinstance(spare, (Tensor, tuple))}
        )
        self.has_run = True
        return ctx


def _spare(value: Any) -> Any:
    """A copy of the tensors and arrays in `value`, and of the containers that hold them."""
    if isinstance(value, Tensor):
        return value if value.requires_grad else value.clone()
    if type(value) in (list, tuple):
        return type(value)(map(_spare, value))
    if type(value) is dict:
        return {key: _spare(item) for key, item in value.items()}
    return value.copy() if classify(type(value)) == "array" else value


_MATRIX_LIMIT = 2**26


class _RetainingGraphs(TorchFunctionMode):
    """A graph that forward built and left on its `ctx` must serve every row of a Jacobian."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            kwargs = {**kwargs, "retain_graph": True}
        return func(*args, **kwargs)


class Boxed(ByReference):
    """An argument that the Function gets as it is."""

    def __init__(self, value: object) -> None:
        self.value = value


def among(value: object, others: Sequence[Any]) -> bool:
    return any(value is other for other in others)


def is_differentiable(output: object, ctx: Context) -> bool:
    return isinstance(output, Tensor) and is_inexact(output) and not among(output, ctx.non_differentiable)


def seed_for(ctx: Context, cotangent: Any, like: Any) -> Tensor | None:
    """What autograd would pass to backward for one output. A copy, since backward may change it."""
    if isinstance(cotangent, Tensor):
        return cotangent.clone(memory_format=torch.contiguous_format)
    return like.zeros() if like is not None and ctx.materialize_grads else None


def run_backward(function: Any, ctx: Context, grads: Sequence[Tensor | None]) -> Sequence[Any]:
    returned = function_context.backward_of(function)(ctx, *grads)
    found = returned if isinstance(returned, tuple) else (returned,)
    count = len(ctx.needs_input_grad)
    if len(found) < count or any(extra is not None for extra in found[count:]):
        raise RuleError(
            f"{function.__name__}.backward returned {len(found)} gradients for {count} arguments.\n"
            "Return one for each argument of forward, with None for those that have none."
        )
    return found[:count]
