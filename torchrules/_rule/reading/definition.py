"""Read what the user wrote in a rule's class."""

import ast
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from torchrules._errors import RuleError
from torchrules._rule.markers import is_elementwise, is_opaque
from torchrules._rule.reading.blame import Mistake, blamed
from torchrules._rule.reading.bytecode import is_same
from torchrules._rule.reading.places import Place
from torchrules._rule.reading.proof import Proof
from torchrules._rule.reading.reach import Reach, through_packages
from torchrules._rule.reading.settings import Settings, is_code
from torchrules._signatures import signature
from torchrules._structures.kinds import is_frozen, may_share_memory
from torchrules._torch.function_context import without_amp_context
from torchrules._words import listing


class Needs:
    """`needs.x` is true when the gradient of the input `x` is wanted. A method gets one for its parameter `needs`."""

    def __init__(self, rule: str, wanted: dict[str, bool]) -> None:
        vars(self).update(wanted, _Needs__rule=rule)

    def __getattr__(self, name: str) -> bool:
        if name.startswith("__"):
            raise AttributeError(name)
        known = listing(key for key in vars(self) if key != "_Needs__rule")
        raise RuleError(
            f"{self.__rule} reads `needs.{name}`, but has no such input.\nThe inputs are {known}."
        )


DERIVATIVES = ("partials", "vjp", "jvp")
METHODS = ("forward", *DERIVATIVES, "output_like", "vmap")
NAME_LISTS = ("nondifferentiable", "mutates", "consumes")
FLAGS = ("surrogate", "recompute", "random", "materialize_grads")
DECLARATIONS = (*NAME_LISTS, *FLAGS, "derivative")
RESERVED = ("out", "needs", "grad", "tangent", "in_dims", "self", "cls", "ctx")

_Parameter = inspect.Parameter


class Method:
    """One of a rule's methods."""

    def __init__(self, rule: type, name: str, written: Any) -> None:
        function = (
            written.__get__(None, rule) if isinstance(written, (staticmethod, classmethod)) else written
        )
        try:
            parameters = tuple(signature(function).parameters.values())
        except (TypeError, ValueError):
            raise RuleError(
                f"{rule.__name__}.{name} is {function!r}, whose parameters cannot be read.\n"
                f"Write it as a function: `def {name}(...)`."
            ) from None
        self.name = name
        filled = [p for p in parameters if (p.name, p.kind) == ("needs", _Parameter.KEYWORD_ONLY)]
        #: Whether a method that takes `forward`'s arguments takes `needs` too, which the caller never passes.
        self.takes_needs = bool(filled) and name not in DERIVATIVES
        self.parameters = tuple(p for p in parameters if not (self.takes_needs and p is filled[0]))
        self.function: Callable[..., Any] = without_amp_context(function)
        self.opaque, self.elementwise = is_opaque(function), is_elementwise(function)
        #: For a derivative, the parameters that are bound by name.
        self.asks = self.parameters[name != "partials" :] if name in DERIVATIVES else ()
        self._proof: Proof | None = None

    def proof(self) -> Proof:
        """The proof of what the method may do now. It is made on first use, once its helpers exist."""
        if self._proof is None or (self._proof.facts and not self._proof.holds()):
            self._proof = Proof(self.function)
            code, facts = getattr(self.function, "__code__", None), self._proof.facts
            others = [fact for fact in facts if fact[1] is not self.function or fact[2] is not code]
            #: For the fast path, whether it is closed; and its code and the other facts that this rests on.
            self.verdict = self._proof.is_closed, facts and code, others
            self.may_mutate = self._proof.may_mutate
            self.may_read_settings = self._proof.may_read_settings
        return self._proof


class Definition:
    """A concrete rule's methods, arguments and declarations."""

    def __init__(self, rule: type) -> None:
        self.rule = rule
        self.name = rule.__name__
        self.methods = _methods_of(rule)
        #: Its bases that are no rules, and so do not tell it when they are assigned to.
        self.mixins = [base for base in rule.__mro__[:-1] if not hasattr(type(base), "_compile_again")]
        self._mixed_in = self._members_of_mixins()
        self.forward = self.methods["forward"]
        self.partials, self.vjp, self.jvp = map(self.methods.get, DERIVATIVES)
        self.derivatives = [method for method in (self.partials, self.vjp, self.jvp) if method]
        self.takes_needs = any(method.takes_needs for method in self.methods.values())

        parameters = self.forward.parameters
        self.inputs = tuple(p.name for p in parameters if p.kind < _Parameter.KEYWORD_ONLY)
        self.options = tuple(p.name for p in parameters if p.kind >= _Parameter.KEYWORD_ONLY)
        self.arguments = self.inputs + self.options
        #: The names of `*xs` and of `**options`.
        self.packed_input = next((p.name for p in parameters if p.kind is _Parameter.VAR_POSITIONAL), None)
        self.packed_option = next((p.name for p in parameters if p.kind is _Parameter.VAR_KEYWORD), None)

        declared: Any = rule
        constants, self.mutates, self.consumes = (_names(rule, name) for name in NAME_LISTS)
        #: The outputs that are constants, each with the keys and fields that lead to it.
        self.constant_outputs = {name: steps for name in constants if (steps := _steps_of(name)) is not None}
        #: The inputs that are constants.
        self.nondifferentiable = tuple(name for name in constants if name not in self.constant_outputs)
        #: For a `forward` that autograd differentiates, and for one that nothing will.
        self.all_needs = Needs(self.name, {name: name not in constants for name in self.inputs})
        self.no_needs = Needs(self.name, dict.fromkeys(self.inputs, False))
        self.recompute = declared.recompute
        self.random = declared.random
        self.materializes = declared.materialize_grads
        self.by_autograd = declared.derivative == "autograd" and not self.derivatives

        asked = [parameter for method in self.derivatives for parameter in method.asks]
        self.requested = frozenset(parameter.name for parameter in asked)
        #: What the derivatives expect `forward` to keep.
        self.residuals = tuple(sorted(self.requested - {*self.arguments, "out", "needs"}))
        self.required = frozenset(
            parameter.name for parameter in asked if parameter.default is _Parameter.empty
        )
        #: Whether its results are known to be one new tensor, of the inputs' broadcast shape.
        self.has_broadcast_output = bool(self.partials) and not (self.residuals or self.mutates)
        #: Whether a residual may be a random draw, which needs no history.
        self.keeps_noise = bool(self.random and self.residuals)
        #: Whether `from_function` made it.
        self.is_converted = "_is_converted" in vars(rule)
        self.is_surrogate = bool(declared.surrogate) and not self.is_converted
        #: What `reach` last gave, and the same for `whole_reach`.
        self.last_reach: Reach | None = None
        self._whole_reach: Reach | None = None
        self._reach_with: tuple[tuple[Any, ...], Reach | None] = (), None
        #: The arrays and tensors from outside that `forward` has been seen to write to, by id.
        self.scratch: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        #: The outputs and inputs that `forward` has stored, by id. To its later calls they are constants.
        self.stored: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        #: For each buffer that `forward` fills, what a derivative's foreign code last left in its parts.
        self.left_in_buffers: Any = WeakIdKeyDictionary()
        #: Whether `forward` has made text of a dynamic size or number while it was compiled.
        self.makes_text = False
        #: The settings that its methods have been compiled with.
        self.compiled_with: set[str] = set()

    @functools.cached_property
    def homes(self) -> frozenset[str]:
        """The packages that its methods are written in."""
        owners = [*self.rule.__mro__, getattr(self.rule, "original", None)]
        return frozenset(str(getattr(owner, "__module__", "")).partition(".")[0] for owner in owners)

    def reach(self, brought: Sequence[Any] = ()) -> Reach:
        """What its methods can get hold of as it is now, with any code that a call's arguments have `brought`."""
        if not brought:
            if self.last_reach is None or not self.last_reach.holds():
                self.last_reach = self._new_reach(())
            return self.last_reach
        last, reach = self._reach_with
        if reach is None or not (is_same(last, tuple(brought)) and reach.holds()):
            reach = self._new_reach(brought)
            if all(map(is_code, brought)):  # Anything else must not be kept alive.
                self._reach_with = tuple(brought), reach
        return reach

    def _new_reach(self, brought: Sequence[Any]) -> Reach:
        return Reach([*(method.function for method in self.methods.values()), *brought], self.homes)

    def settings(self, reach: Reach, brought: Sequence[Any] = ()) -> Settings | None:
        """What is in its present reach, as far as that can be checked later. It is one object until that changes."""
        if reach.settings is None or (reach.arrays and not reach.settings.arrays_hold()):
            reach.settings = Settings(
                reach.readable(), self.shared_arrays(reach, brought) if reach.arrays else ()
            )
            reach.lasting = None if reach.arrays or reach.settings.is_empty else reach.settings
        return None if reach.settings.is_empty else reach.settings

    def reach_of_derivatives(self, reach: Reach, brought: Sequence[Any]) -> Reach:
        """The part of its present reach that a derivative can get hold of."""
        if reach.of_derivatives is None:
            reach.of_derivatives = Reach(
                [*(each.function for each in self.derivatives), *brought], self.homes
            )
        return reach.of_derivatives

    def repeats_precision(self) -> bool:
        """Whether a derivative may differentiate code again, and that is the only code which switches autocast."""
        theirs = self.reach_of_derivatives(reach := self.reach(), ())
        return theirs.may_differentiate and (theirs.may_switch_autocast or not reach.may_switch_autocast)

    def shared_arrays(self, reach: Reach, brought: Sequence[Any]) -> list[Place]:
        """The outside arrays that can change, and that both `forward` and a derivative can get hold of."""
        first = Reach([self.forward.function, *brought], self.homes).arrays
        # Through a residual, a derivative can find whatever `forward` can.
        second = self.reach_of_derivatives(reach, brought).arrays + first * bool(self.residuals)
        return [
            place
            for place in {id(place.holder): place for place in second}.values()
            if not is_frozen(place.holder)
            and any(may_share_memory(place.holder, other.holder) for other in first)
        ]

    def whole_reach(self) -> Reach:
        """What its methods can get hold of, through the code of other installed packages too."""
        if self._whole_reach is None or not self._whole_reach.holds():
            self._whole_reach = through_packages(
                [method.function for method in self.methods.values()], self.homes
            )
        return self._whole_reach

    def is_current(self) -> bool:
        """Whether no method or declaration has been assigned to the rule since this was read."""
        return self.rule._runner.definition is self and not self._has_changed_mixins()  # type: ignore[attr-defined]

    def follow_mixins(self) -> bool:
        """Compile the rule again if one of its mixins has changed. Returns whether one has."""
        if has_changed := self._has_changed_mixins():
            self.rule._compile_again()  # type: ignore[attr-defined]
        return has_changed

    def _has_changed_mixins(self) -> bool:
        return not all(map(operator.is_, self._mixed_in, self._members_of_mixins()))

    def _members_of_mixins(self) -> list[Any]:
        return [each for base in self.mixins for each in map(vars(base).get, (*METHODS, *DECLARATIONS))]

    def saves(self, argument: str, residuals: object) -> bool:
        """Whether the derivatives need this argument, after a `forward` that kept these residuals."""
        reads_constants = self.constant_outputs and "out" in self.requested
        return argument in self.requested or bool(self.recompute and (residuals or reads_constants))

    def error(self, method: Method, problem: str, fix: str) -> RuleError:
        """An error that blames a method. `problem` continues a sentence that starts with its full name."""
        return blamed(method.function, f"{self.name}.{method.name} {problem}", fix)

    def mistake(self, method: Method, problem: str, fix: str) -> RuleError:
        """An error for a method that returned or changed what it must not."""
        return blamed(method.function, f"{self.name}.{method.name} {problem}", fix, Mistake)

    def gather(self, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        """One value for each of `arguments`, from the arguments of a call of `forward`."""
        bound = inspect.Signature(self.forward.parameters).bind(*args, **kwargs)
        bound.apply_defaults()
        return list(bound.arguments.values())

    def spread(self, values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of a call of `forward`, from one value for each of `arguments`."""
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


def _names(rule: type, declaration: str) -> tuple[str, ...]:
    listed = getattr(rule, declaration)
    listed = (listed,) if isinstance(listed, str) else listed
    if not isinstance(listed, (tuple, list, set, frozenset)) or not all(isinstance(n, str) for n in listed):
        raise blamed(listed, f"{rule.__name__}.{declaration} is {listed!r}.", "It must be a tuple of names.")
    return tuple(listed)


def _steps_of(path: str) -> tuple[Any, ...] | None:
    """`(1, "lse")` for `out[1].lse`, and `None` for what is no part of `out`."""
    steps: list[Any] = []
    try:
        node = ast.parse(path, mode="eval").body
        while isinstance(node, (ast.Subscript, ast.Attribute)):
            steps.insert(0, node.attr if isinstance(node, ast.Attribute) else ast.literal_eval(node.slice))
            node = node.value
    except (SyntaxError, ValueError):
        return None
    return tuple(steps) if isinstance(node, ast.Name) and node.id == "out" else None


def _replaces(rule: type, derives: type, other: type) -> bool:
    """Whether the derivatives of one base replace those of another, and do not merely stand beside them."""
    later = rule.__mro__[rule.__mro__.index(derives) :]
    return other is not derives and any(
        issubclass(base, other) and (base is derives or hasattr(base, "forward")) for base in later
    )


def _methods_of(rule: type) -> dict[str, Method]:
    # A subclass that writes a derivative replaces all the inherited ones, which would disagree with it.
    derives = owner_of(rule, *DERIVATIVES, "derivative")
    computes = owner_of(rule, "forward") or rule
    methods = {}
    for name in METHODS:
        owner = owner_of(rule, name)
        if owner is None or (name in DERIVATIVES and derives and _replaces(rule, derives, owner)):
            continue
        written = vars(owner)[name]
        if written is None:
            continue
        is_inherited = owner is not rule and "_runner" in vars(owner) and not isinstance(written, classmethod)
        if name == "vmap" and is_inherited and not issubclass(owner, computes):
            continue  # It batches the base class's forward, not this one.
        methods[name] = Method(rule, name, written)
    return methods
