"""The mistakes that can be seen from a rule's names and declarations, without running it."""

import difflib
import inspect
from collections.abc import Iterable
from typing import Any

from torchrules._errors import RuleError
from torchrules._rule.reading.blame import blamed
from torchrules._rule.reading.definition import (
    DECLARATIONS,
    DERIVATIVES,
    FLAGS,
    METHODS,
    RESERVED,
    Definition,
    Method,
)
from torchrules._rule.reading.proof import Does, Proof
from torchrules._words import did_you_mean, listing

_HABITS = {
    "backward": "Write `vjp(grad, ...)`, and ask by name for the inputs, options or `out` that it needs.",
    "setup_context": "Remove it: what a derivative asks for by name is saved for it.",
    "generate_vmap_rule": "Remove it: every rule has a batching rule.",
    "apply": "Rename it: `apply` is generated from `forward`.",
    "function": "Rename it: `function` is the generated autograd.Function.",
}
_FIRST = {"vjp": "grad", "jvp": "tangent", "vmap": "in_dims"}


def check_members(rule: type, members: dict[str, Any]) -> None:
    """Appearance for misspellings, and for habits from `autograd.Function`, in the body of a class."""
    for name, member in members.items():
        if name in _HABITS:
            raise blamed(member, f"{rule.__name__} defines `{name}`, which a Rule never uses.", _HABITS[name])
        is_method = callable(member) or isinstance(member, classmethod)
        meant = _misspelt(name, METHODS if is_method else DECLARATIONS)
        if meant and meant not in members:
            raise blamed(
                member,
                f"{rule.__name__} defines `{name}`, which a Rule never uses.",
                f"Did you mean `{meant}`? If it is a helper, call it `_{name}`.",
            )


def check_definition(definition: Definition) -> None:
    for mixin in definition.mixins:
        check_members(mixin, {"apply": vars(mixin)["apply"]} if "apply" in vars(mixin) else {})
    _check_forward(definition)
    _check_declarations(definition)
    _check_choice_of_derivative(definition)
    for method in definition.methods.values():
        if method.name != "forward":
            _check_parameters(definition, method)
    proof = Proof(definition.forward.function)
    if proof.does < Does.PURE and not proof.keeps:  # Otherwise the first `apply` tells.
        check_residuals(definition, ())


def check_residuals(definition: Definition, kept: Iterable[str]) -> None:
    """Raise if a kept name shadows another, or if a derivative asks for a name that is not known."""
    known = [*definition.arguments, "out", "needs"]
    for name in kept:
        if name in definition.arguments or name in RESERVED:
            why = "a reserved name" if name in RESERVED else "the name of an argument"
            raise definition.error(
                definition.forward, f"keeps a residual `{name}`, which is {why}.", "Rename it."
            )
        known.append(name)
    for method in definition.derivatives:
        for parameter in method.asks:
            if parameter.name not in known and parameter.default is parameter.empty:
                guess = did_you_mean(parameter.name, known)
                raise definition.error(
                    method,
                    f"asks for `{parameter.name}`, which is no input, option or residual.",
                    f"{guess}The known names are {listing(known)}. To offer another, return "
                    f"torchrules.keep(out, {parameter.name}=...) from forward.",
                )


def check_options(definition: Definition, given: Iterable[str]) -> None:
    options = definition.options
    for name in given if definition.packed_option is None else ():
        if name not in options:
            hint = "Pass an input when calling the module. " if name in definition.inputs else ""
            known = f"Its options are {listing(options)}." if options else "It has none."
            raise RuleError(
                f"{definition.name} has no option `{name}`.\n{hint}{did_you_mean(name, options)}{known}"
            )


def _misspelt(name: str, known: tuple[str, ...]) -> str | None:
    if name.startswith("_") or name in METHODS or name in DECLARATIONS:
        return None
    for candidate in known:
        if sorted(name.lower()) == sorted(candidate):
            return candidate
    # Tight enough to leave helpers such as `hvp` and `forward_np` alone.
    return next(iter(difflib.get_close_matches(name, known, n=1, cutoff=0.88)), None)


def _check_forward(definition: Definition) -> None:
    for name in definition.arguments:
        if name in RESERVED:
            fix = (
                "Remove it: forward takes only inputs and options, and a derivative asks for what it needs by name."
                if name in ("ctx", "self", "cls")
                else "Write `*, needs` to be told which gradients are wanted, or rename it."
                if name == "needs"
                else "Rename it."
            )
            raise definition.error(
                definition.forward, f"has a parameter `{name}`, which is a reserved name.", fix
            )
    if not definition.inputs:
        raise definition.error(definition.forward, "has no inputs.", "Give it a positional parameter.")


def _check_declarations(definition: Definition) -> None:
    def wrong(name: str, fix: str) -> RuleError:
        value = getattr(definition.rule, name)
        return blamed(value, f"{definition.name}.{name} is {value!r}.", fix)

    for name in FLAGS:
        if not isinstance(getattr(definition.rule, name), bool):
            raise wrong(name, "It must be True or False.")
    if definition.rule.derivative not in (None, "autograd"):  # type: ignore[attr-defined]
        raise wrong(
            "derivative", 'Its only value is "autograd". Write a derivative as `partials`, `vjp` or `jvp`.'
        )
    for name, known, what in (
        ("nondifferentiable", definition.inputs, 'outputs such as "out[1]", and of names of inputs'),
        ("mutates", definition.arguments, "names of inputs or options"),
        ("consumes", definition.residuals, "names of residuals that a derivative asks for"),
    ):
        is_moot = name == "consumes" and definition.by_autograd  # It was inherited.
        if not is_moot and not set(getattr(definition, name)) <= set(known):
            raise wrong(name, f"It must be a tuple of {what}: {listing(known) or 'there are none'}.")
    obstacles = {
        "would draw other random numbers": definition.random,
        "is opaque": definition.forward.opaque,
        "changes its arguments": definition.mutates,
    }
    for why in (why for why, applies in obstacles.items() if applies and definition.recompute):
        raise definition.error(
            definition.forward,
            f"{why}, so its residuals cannot be differentiated by running it again.",
            "Remove `recompute = True`, and for higher derivatives work from the inputs and `out`.",
        )


def _check_choice_of_derivative(definition: Definition) -> None:
    forward, written = definition.forward, definition.derivatives
    if written and definition.rule.derivative and "derivative" in vars(definition.rule):  # type: ignore[attr-defined]
        raise definition.error(
            written[0], 'is written, but derivative = "autograd".', "Remove one of the two."
        )
    if definition.by_autograd and forward.opaque:
        raise definition.error(
            forward, "is opaque, so autograd cannot differentiate it.", "Write `partials`, `vjp` or `jvp`."
        )
    if not written and not definition.by_autograd:
        members = [name for name in vars(definition.rule) if not name.startswith("_")]
        guesses = [
            (n, m) for n in members for m in difflib.get_close_matches(n, DERIVATIVES, n=1, cutoff=0.5)
        ]
        guess = "Is `{}` meant to be `{}`? ".format(*guesses[0]) if guesses else ""
        raise blamed(
            forward.function,
            f"{definition.name} has no derivative.",
            f'{guess}Write `partials`, `vjp` or `jvp`, or declare derivative = "autograd".',
        )
    if definition.partials and len(written) > 1:
        raise definition.error(
            written[1],
            "is written beside `partials`, which already gives both directions.",
            "Remove one of the two.",
        )


def _check_parameters(definition: Definition, method: Method) -> None:
    parameters, first = method.parameters, _FIRST.get(method.name)
    for name in (p.name for p in parameters if p.name in ("ctx", "self", "cls")):
        raise definition.error(
            method,
            f"has a parameter `{name}`, but a rule's methods get none.",
            "Remove it. A derivative asks by name for the inputs, options or `out` that it needs.",
        )
    if first and (
        not parameters
        or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD
        or parameters[0].name in (*definition.arguments, "out", "needs")
    ):
        raise definition.error(
            method,
            f"must take `{first}` as its first parameter.",
            f"Write `def {method.name}({first}, ...)`.",
        )
    if method.name not in DERIVATIVES:
        _check_takes_arguments(definition, method, ["in_dims"] if first else [])
    for parameter in method.asks:
        is_packed = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        packed = (
            definition.packed_input
            if parameter.kind is parameter.VAR_POSITIONAL
            else definition.packed_option
        )
        if is_packed and parameter.name != packed:
            raise definition.error(
                method,
                f"has a parameter `{parameter}`, which names nothing.",
                f"Ask for each value by name: {listing((*definition.arguments, 'out', 'needs'))}.",
            )


def _check_takes_arguments(definition: Definition, method: Method, leading: list[str]) -> None:
    options = {name: None for name in definition.options if name != definition.packed_option}
    try:
        inspect.Signature(method.parameters).bind(*leading, *definition.inputs, **options)
    except TypeError as mismatch:
        signature = ", ".join([*leading, *definition.inputs, *(["*", *options] if options else [])])
        raise definition.error(
            method,
            f"cannot take forward's arguments: {mismatch}.",
            f"Write `def {method.name}({signature})`.",
        ) from None
