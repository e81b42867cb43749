"""Read what the user wrote in a rule's class."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torchrules._errors import RuleError
from torchrules._rule.markers import is_opaque
from torchrules._rule.reading.blame import blamed
from torchrules._rule.reading.closed_code import Reach

DERIVATIVES = ("partials", "vjp", "jvp")
METHODS = ("forward", *DERIVATIVES, "output_like", "vmap")
DECLARATIONS = ("nondifferentiable", "surrogate", "derivative", "recompute", "random")
RESERVED = ("out", "needs", "grad", "tangent", "in_dims", "self", "cls", "ctx")

_Kind = inspect.Parameter


class Method(NamedTuple):
    name: str
    function: Callable[..., Any]
    opaque: bool
    parameters: tuple[inspect.Parameter, ...]
    #: For a derivative, the parameters that are bound by name.
    asks: tuple[inspect.Parameter, ...]
    #: The same as (name, how it is passed, default), which is quicker to read.
    bindings: tuple[tuple[str, str, Any], ...]
    reach: Reach
    #: Whether it could change a tensor without torch counting the change: through NumPy or `.data`.
    may_write_unseen: bool

    @property
    def applies_a_rule(self) -> bool:
        """Whether a `vmap` keeps the derivative by itself. If not, it serves as a batched forward."""
        return not self.opaque and "apply" in self.reach.names


class Definition:
    """A concrete rule's methods, arguments and declarations."""

    def __init__(self, rule: type) -> None:
        self.rule = rule
        self.name = rule.__name__
        self.methods = _methods_of(rule)
        self.forward = self.methods["forward"]
        self.partials, self.vjp, self.jvp = map(self.methods.get, DERIVATIVES)
        self.derivatives = [method for method in (self.partials, self.vjp, self.jvp) if method]

        parameters = self.forward.parameters
        self.inputs = tuple(p.name for p in parameters if p.kind < _Kind.KEYWORD_ONLY)
        self.options = tuple(p.name for p in parameters if p.kind >= _Kind.KEYWORD_ONLY)
        self.arguments = self.inputs + self.options
        #: The names of `*xs` and of `**options`.
        self.packed_input = next((p.name for p in parameters if p.kind is _Kind.VAR_POSITIONAL), None)
        self.packed_option = next((p.name for p in parameters if p.kind is _Kind.VAR_KEYWORD), None)

        declared: Any = rule
        listed = declared.nondifferentiable
        self.nondifferentiable = (listed,) if isinstance(listed, str) else listed
        self.recompute = declared.recompute
        self.random = declared.random
        self.by_autograd = declared.derivative == "autograd" and not self.derivatives

        asked = [parameter for method in self.derivatives for parameter in method.asks]
        self.asked = frozenset(parameter.name for parameter in asked)
        #: What the derivatives expect `forward` to keep.
        self.residuals = tuple(sorted(self.asked - {*self.arguments, "out", "needs"}))
        self.required = frozenset(parameter.name for parameter in asked if parameter.default is _Kind.empty)
        #: Whether `forward` has been seen to hand a derivative Python or NumPy values.
        self.hands_on_plain_values = False
        #: Whether it has been seen to use a captured constant in a way that would not show once that is unfrozen.
        self.hides_captures = False

    @property
    def public_rule(self) -> type:
        """The rule that observers know. `from_function` compiles a twin in its place."""
        return vars(self.rule).get("_stands_for", self.rule)  # type: ignore[no-any-return]

    @property
    def is_converted(self) -> bool:
        """Whether `from_function` made it."""
        return "_is_converted" in vars(self.rule)

    def saves(self, argument: str, residuals: object) -> bool:
        """Whether the derivatives need this argument, after a `forward` that kept these residuals."""
        return argument in self.asked or bool(self.recompute and residuals)

    def error(self, method: Method, problem: str, fix: str) -> RuleError:
        """`problem` continues a sentence that starts with the method's full name."""
        return blamed(method.function, f"{self.name}.{method.name} {problem}", fix)

    def gather(self, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        """From what `forward` is called with to one value for each of `arguments`."""
        bound = inspect.Signature(self.forward.parameters).bind(*args, **kwargs)
        bound.apply_defaults()
        return list(bound.arguments.values())

    def spread(self, values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """From one value for each of `arguments` to what `forward` is called with."""
        if not self.options and not self.packed_input:
            return values, {}
        count = len(self.inputs)
        args, kwargs = values[:count], dict(zip(self.options, values[count:]))
        if self.packed_input:
            args = [*args[:-1], *args[-1]]
        if self.packed_option:
            kwargs.update(kwargs.pop(self.packed_option))
        return args, kwargs


def owner_of(rule: type, *names: str) -> type | None:
    """The most derived class that sets any of `names`."""
    return next((base for base in rule.__mro__ if any(name in vars(base) for name in names)), None)


def _methods_of(rule: type) -> dict[str, Method]:
    # A subclass that writes a derivative replaces all the inherited ones, which would disagree with it.
    derives = owner_of(rule, *DERIVATIVES, "derivative")
    computes = owner_of(rule, "forward") or rule
    methods = {}
    for name in METHODS:
        owner = owner_of(rule, name)
        if owner is None or (name in DERIVATIVES and owner is not derives):
            continue
        written = vars(owner)[name]
        if written is None:
            continue
        method = _read_method(rule, name, written)
        is_inherited = owner is not rule and "_runner" in vars(owner) and not isinstance(written, classmethod)
        if name == "vmap" and is_inherited and (method.applies_a_rule or not issubclass(owner, computes)):
            continue  # It batches the base class's rule, not this one.
        methods[name] = method
    return methods


def _read_method(rule: type, name: str, written: Any) -> Method:
    function = written.__get__(None, rule) if isinstance(written, (staticmethod, classmethod)) else written
    try:
        parameters = tuple(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        raise RuleError(
            f"{rule.__name__}.{name} is {function!r}, whose parameters cannot be read.\n"
            f"Write it as a function: `def {name}(...)`."
        ) from None
    asks = parameters if name == "partials" else parameters[1:] if name in DERIVATIVES else ()
    passed: dict[Any, str] = {
        _Kind.KEYWORD_ONLY: "keyword",
        _Kind.VAR_KEYWORD: "keywords",
        _Kind.VAR_POSITIONAL: "positionals",
    }
    bindings = tuple((p.name, passed.get(p.kind, "positional"), p.default) for p in asks)
    opaque, reach = is_opaque(function), Reach(function)
    may_write_unseen = opaque or not reach.names.isdisjoint(("numpy", "data"))
    return Method(name, function, opaque, parameters, asks, bindings, reach, may_write_unseen)
