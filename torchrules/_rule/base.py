"""The class that users subclass."""

import contextlib
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NoReturn, ParamSpec, Protocol, TypeVar

import torch

from torchrules import _events
from torchrules._errors import RuleError
from torchrules._rule.module import RuleModule
from torchrules._rule.reading.blame import without_library_frames
from torchrules._rule.reading.definition import DECLARATIONS, METHODS, Definition, owner_of
from torchrules._rule.reading.mistakes import check_definition, check_members, check_options
from torchrules._rule.runner import Runner
from torchrules._rule.self_test import prove_routes
from torchrules._torch import is_tested_version
from torchrules._torch.frames import traced_whole_or_not_at_all

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class _HasForward(Protocol[P, R]):
    def forward(self, *args: P.args, **kwargs: P.kwargs) -> R: ...


class _Generated:
    """What an abstract rule has in place of `apply`. To a type checker, it has `forward`'s signature."""

    def __get__(self, instance: object, owner: _HasForward[P, R]) -> Callable[P, R]:
        def apply(*args: Any, **kwargs: Any) -> NoReturn:
            raise _abstract(owner)

        return apply


class _Compiled(staticmethod):  # type: ignore[type-arg]
    """A generated member. cloudpickle sends a class member by member, and gets `None` for these."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _RuleMeta(type):
    """Refuses instances, and recompiles a rule whenever a method or declaration is assigned."""

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        name = cls.__name__
        if "pytestmark" in vars(cls):  # pytest took the class for the thing being marked.
            raise RuleError(f"{name} was given to a pytest marker by position.\nWrite fires(rule={name}).")
        raise RuleError(
            f"{name} is a rule, which has no instances.\nCall {name}.apply(...), or use {name}.module()."
        )

    def __setattr__(cls, name: str, value: Any) -> None:
        if value is None and name in ("_runner", "apply", "function"):
            return
        super().__setattr__(name, value)
        if name in METHODS or name in DECLARATIONS:
            cls._compile_again()

    def __delattr__(cls, name: str) -> None:
        super().__delattr__(name)
        if name in METHODS or name in DECLARATIONS:
            cls._compile_again()

    @traced_whole_or_not_at_all
    def _compile_again(cls) -> None:
        """Compile a rule and its subclasses again, so that a method assigned later is not ignored."""
        # A class that is being put together member by member may be incomplete. Then `apply` says why.
        with contextlib.nullcontext() if "_runner" in vars(cls) else contextlib.suppress(RuleError):
            _compile(cls)
        subclass: Any
        for subclass in cls.__subclasses__():
            subclass._compile_again()


class Rule(metaclass=_RuleMeta):
    """A function with a derivative of its own. Write `forward` and one of `partials`, `vjp` and `jvp`.

    `forward`'s positional parameters are inputs, and its keyword-only ones are options. A derivative
    asks by name for the inputs, options, `out`, `needs` or residuals that it uses. Call `apply`.
    """

    __module__ = "torchrules"

    #: The inputs, and the outputs such as "out[1]", that are constants.
    nondifferentiable: ClassVar[tuple[str, ...]] = ()
    #: The inputs and options that `forward` changes in place. It also returns each input that it changes.
    mutates: ClassVar[tuple[str, ...]] = ()
    #: The residuals that the derivative may overwrite.
    consumes: ClassVar[tuple[str, ...]] = ()
    #: The derivative differs from `forward`'s on purpose, so finite differences do not apply.
    surrogate: ClassVar[bool] = False
    #: "autograd" to write no derivative, and have `forward` differentiated.
    derivative: ClassVar[Literal["autograd"] | str | None] = None
    #: Higher derivatives may run `forward` again to differentiate its residuals.
    recompute: ClassVar[bool] = False
    #: `forward` draws random numbers.
    random: ClassVar[bool] = False
    #: False to be given `None` for an absent cotangent or tangent, in place of zeros.
    materialize_grads: ClassVar[bool] = True

    apply = _Generated()

    if TYPE_CHECKING:
        #: The generated `autograd.Function`, whose `apply` is this rule's.
        function: ClassVar[type[torch.autograd.Function]]
        _runner: ClassVar[Runner]

    @traced_whole_or_not_at_all
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        try:
            check_members(cls, dict(vars(cls)))
            for name, member in list(vars(cls).items()):
                if name in METHODS and isinstance(member, types.FunctionType):
                    type.__setattr__(cls, name, staticmethod(member))
            _compile(cls)
        except RuleError as error:
            raise without_library_frames(error) from error.__cause__

    @classmethod
    def module(cls, /, **options: Any) -> torch.nn.Module:
        """An `nn.Module` that applies this rule with these options."""
        if "_runner" not in vars(cls):
            raise _abstract(cls)
        definition = cls._runner.definition
        check_options(definition, options)
        parameters = definition.forward.parameters
        defaults = {
            p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.default is not p.empty
        }
        return RuleModule(cls, {**defaults, **options})


def _compile(rule: type) -> None:
    owner = owner_of(rule, "forward")
    if owner is None or vars(owner)["forward"] is None:
        return
    definition = Definition(rule)
    check_definition(definition)
    runner = Runner(definition, vars(rule).get("_runner"))
    for name, value in (
        ("_runner", runner),
        ("apply", _Compiled(runner.apply)),
        ("function", _Compiled(runner.function)),
    ):
        type.__setattr__(rule, name, value)
    _events.defined.add(rule)


def _abstract(rule: Any) -> RuleError:
    _compile(rule)
    return RuleError(
        f"{rule.__name__} has no `forward`, so it cannot be applied.\nWrite one, here or in a subclass."
    )


if not is_tested_version():
    prove_routes(Rule)
