"""`explain`: where each mode's derivative comes from, what is saved, and why a mode is unavailable."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.base import Rule
from torchrules._rule.call import Call, take_arguments
from torchrules._rule.primitives.announce import Quietly
from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.proof import Does
from torchrules._rule.reading.slots import copy_of, take, with_copies
from torchrules._structures.dtypes import is_inexact
from torchrules._words import listing

_BACKWARD, _FORWARD, _HIGHER = "backward (vjp)", "forward mode (jvp)", "higher order"
_VMAP, _COMPILE = "vmap", "compile and export"


class Explanation(str):
    """Text that shows as itself in a notebook or at a prompt."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def explain(rule: type[Rule], /, *inputs: Any, options: dict[str, Any] | None = None) -> str:
    """Say for each mode whether the derivative is written, derived or unavailable, and what is saved.

    With `inputs`, each mode is also tried on them, which finds what cannot be read off the class.
    """
    if not (isinstance(rule, type) and issubclass(rule, Rule) and "_runner" in vars(rule)):
        raise RuleError(
            f"explain takes a Rule with a forward, but got {rule!r}.\n"
            "Pass the class itself. For an autograd.Function, pass torchrules.from_function(it)."
        )
    definition = rule._runner.definition
    accounts = _accounts(definition)
    saved = _saved_names(definition)
    if inputs:
        with torch.random.fork_rng(), torch.enable_grad(), Quietly():
            trial = _Trial(rule, inputs, options or {})
            saved = trial.saved() or saved
            for mode, why in trial.refusals().items():
                accounts[mode] = f"unavailable: {why}"
    elif definition.vjp and not definition.jvp:
        accounts[_FORWARD] += ", if that is linear"
    elif definition.jvp and not definition.vjp:
        accounts[_BACKWARD] += ", if that is linear"
    rows = {**accounts, "saved": saved}
    declared = {
        "constants": [*definition.nondifferentiable, *definition.constant_outputs],
        "changed by forward": definition.mutates,
        "consumed": definition.consumes,
    }
    rows |= {label: listing(names) for label, names in declared.items() if names}
    if rule.surrogate:
        rows["surrogate"] = "the derivative differs from forward's on purpose"
    width = max(map(len, rows))
    title = f"{definition.name}({', '.join(definition.inputs)})"
    return Explanation("\n".join([title, *(f"  {label:{width}}  {text}" for label, text in rows.items())]))


def _accounts(definition: Definition) -> dict[str, str]:
    if definition.by_autograd:
        modes = (_BACKWARD, _FORWARD, _HIGHER, _VMAP, _COMPILE)
        return dict.fromkeys(modes, "derived from `forward` by autograd")

    def direction(name: str, other: str) -> str:
        if name in definition.methods:
            return f"written: `{name}`"
        if definition.partials:
            return "derived from `partials`"
        by_rows = ", one call for each element" if definition.methods[other].opaque else ""
        return f"derived from `{other}` by transposition{by_rows}"

    return {
        _BACKWARD: direction("vjp", "jvp"),
        _FORWARD: direction("jvp", "vjp"),
        _HIGHER: _higher_order(definition),
        _VMAP: _batching(definition),
        _COMPILE: _compiling(definition),
    }


def _higher_order(definition: Definition) -> str:
    opaque = [method.name for method in definition.derivatives if method.opaque]
    if opaque:
        return f"unavailable: {listing(opaque)} is opaque"
    account = f"derived by differentiating {listing(method.name for method in definition.derivatives)}"
    reads_constants = bool(definition.constant_outputs and "out" in definition.requested)
    kinds = ["residual"] * bool(definition.residuals) + ["constant output"] * reads_constants
    if kinds and definition.recompute:
        return f"{account}, and `forward` again for the {'s and '.join(kinds)}s"
    if kinds:
        return f"{account}, except through a floating-point {' or '.join(kinds)} (see `recompute`)"
    return account


def _batching(definition: Definition) -> str:
    if "vmap" in definition.methods:
        return "written: `vmap`"
    if not definition.forward.opaque:
        return "derived by batching `forward` and the derivative"
    if definition.forward.elementwise and not definition.random:
        return "derived: the opaque `forward` is elementwise, so one call serves the batch"
    return "derived: the opaque `forward` runs once for each example"


def _compiling(definition: Definition) -> str:
    if definition.is_converted:
        return "derived from the Function, if that can be traced"
    if not definition.forward.opaque:
        unproved = [
            method.name for method in definition.methods.values() if method.proof().does is Does.ANYTHING
        ]
        if unproved:
            return f"derived: {listing(unproved)} may read state that changes, so the graph runs it as Python"
        return "derived: `forward` is traced and fuses with its neighbours"
    if "output_like" in definition.methods or definition.has_broadcast_output:
        return "derived: the opaque `forward` is one op in the graph"
    return "unavailable: `forward` is opaque and there is no `output_like`"


def _saved_names(definition: Definition) -> str:
    if definition.by_autograd:
        return "whatever forward's ops save"
    names = [name for name in definition.inputs if definition.saves(name, definition.residuals)]
    names += ["out"] if "out" in definition.requested else []
    return listing([*names, *definition.residuals]) or "nothing"


class _Trial:
    """The rule as a function of copies of the inputs' floating-point tensors."""

    def __init__(self, rule: type[Rule], inputs: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.rule, self.options, self.mutates = rule, options, rule._runner.definition.mutates
        self.tensors: list[Tensor] = []
        self.slots = [take(value, f"inputs[{at}]", self.tensors) for at, value in enumerate(inputs)]
        self.varied = [at for at, tensor in enumerate(self.tensors) if is_inexact(tensor)]
        self.point = tuple(self.tensors[at].detach().clone() for at in self.varied)
        self(*self.point)  # A rule that fails outright should say so once, as an error.

    def __call__(self, *point: Tensor) -> tuple[Tensor, ...]:
        outputs: list[Tensor] = []
        take(self.rule.apply(*self._inputs_at(point), **self._options()), "out", outputs)  # type: ignore[arg-type]
        return tuple(filter(is_inexact, outputs))

    def _inputs_at(self, point: tuple[Tensor, ...]) -> list[Any]:
        tensors = dict(enumerate(self.tensors)) | dict(zip(self.varied, point))
        inputs = [slot.build(list(tensors.values())) for slot in self.slots]
        return list(map(copy_of, inputs)) if self.mutates else inputs

    def _options(self) -> dict[str, Any]:
        return with_copies(self.options, self.mutates)

    def saved(self) -> str | None:
        runner = self.rule._runner
        definition = runner.definition
        if definition.by_autograd:
            return None
        # If any input requires grad, those that do not are frozen, which may change what `forward` keeps.
        flags = [self.tensors[at].requires_grad for at in self.varied]
        point = tuple(x.detach().requires_grad_(flag or not any(flags)) for x, flag in zip(self.point, flags))
        values = definition.gather(self._inputs_at(point), self._options())
        slots, tensors = take_arguments(definition, values)
        call = Call(definition, runner.attach, slots)
        call.apply(tensors, values)
        paths, metas = [*call.input_paths(), *call.result_paths()], [*call.input_metas, *call.result_metas]
        size = sum(math.prod(metas[at].shape) * metas[at].dtype.itemsize for at in call.kept)
        each = [f"`{paths[at]}` {tuple(metas[at].shape)}" for at in call.kept]
        return f"{', '.join(each)}: {size:,} bytes" if each else "nothing"

    def refusals(self) -> dict[str, str]:
        trials: dict[str, Callable[[], object]] = {
            _BACKWARD: lambda: self._differentiate(1),
            _FORWARD: lambda: torch.func.jvp(self, self.point, tuple(map(torch.ones_like, self.point))),
            _HIGHER: lambda: self._differentiate(2),
            _VMAP: lambda: torch.vmap(self, randomness="different")(
                *(torch.stack([x, x]) for x in self.point)
            ),
        }
        refusals = {}
        for mode, trial in trials.items() if self.point and self(*self.point) else ():
            try:
                trial()
            except RuntimeError as error:
                refusals[mode] = " ".join(str(error).split())
        return refusals

    def _differentiate(self, order: int) -> None:
        point = [x.clone().requires_grad_() for x in self.point]
        values: Any = self(*point)
        for remaining in reversed(range(order)):
            loss = sum(
                value.abs().square().sum() for value in values if value is not None and value.requires_grad
            )
            if isinstance(loss, Tensor):
                values = torch.autograd.grad(loss, point, create_graph=remaining > 0, allow_unused=True)
