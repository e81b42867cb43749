"""What is known of one application of a rule, apart from its tensors."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from torchrules._rule.autocast import HALVES, Precision, State
from torchrules._rule.primitives.primitive import Primitive, Seeds
from torchrules._rule.reading.definition import Definition, Method, Needs
from torchrules._rule.reading.failures import Untraceable
from torchrules._rule.reading.places import Change, Place
from torchrules._rule.reading.plain_numbers import passing_for_numbers
from torchrules._rule.reading.proof import Does, is_immutable
from torchrules._rule.reading.settings import Settings
from torchrules._rule.reading.slots import Meta, Slot, originals_in
from torchrules._structures.appearance import Appearance
from torchrules._structures.dtypes import is_inexact
from torchrules._structures.keys import keys_in
from torchrules._torch.compiler import compiling, tracing
from torchrules._torch.dynamo import dynamo_is_tracing
from torchrules._torch.functorch import open_vmaps

R = TypeVar("R", bound="Record")
#: For each random generator, the states in which draws left it, each with how its numbers were placed.
Draws = Mapping[Any, set[tuple[bytes, Any]]]


#: A place; or, in an argument, the path of its owner and its index among the places of that.
Address = Place | tuple[str, int]


class Advance(NamedTuple):
    """A change that `forward` made to a value with no tensor in it, such as a count, a flag or a list of numbers."""

    where: Address
    #: The key, if the place has keys. `before` and `after` then hold no other.
    key: Any
    before: Any
    after: Any


class Evaluation(NamedTuple):
    """Calls that `forward` made of a module, with one row for each."""

    #: Of their inputs' bits.
    hashes: Tensor
    #: Of their results.
    samples: Tensor
    #: The coarsest precision in that run.
    rounding: float


@dataclasses.dataclass(eq=False)
class Effects:
    """What a run of `forward` did besides returning, as far as it bears on the derivative."""

    draws: Draws = dataclasses.field(default_factory=dict)
    #: Tensors that it computed from its inputs and left in a global or an argument. They have no history.
    side_doors: Sequence[Tensor] = ()
    #: The floating-point tensors that it left anywhere, and those that may vary with an input being differentiated.
    left: Sequence[Tensor] = ()
    cached: Sequence[Tensor] = ()
    #: Those of all these that have been given a history which raises.
    guarded: Sequence[Tensor] = ()
    advanced: Sequence[Advance] = ()
    #: Where it wrote anything, each with the key if the place has keys.
    written: Sequence[tuple[Address, Any]] = ()
    #: The outside tensors that it only read, each with its version.
    read: Sequence[tuple[Tensor, int]] = ()
    #: The tensors that it got from a function under `functools.lru_cache`.
    memoized: Sequence[Tensor] = ()
    #: The parts of outside buffers that it may have written to, each a `Filled`.
    filled: Sequence[Any] = ()
    #: Tensors that the derivative must not read, each with the reason.
    unreadable: Sequence[tuple[Tensor, str]] = ()
    #: The arguments that it changed, as it left them, by position.
    edited: Mapping[int, Slot] = dataclasses.field(default_factory=dict)
    #: The indices of the tensors that it gave another place in those.
    moved: Sequence[int] = ()
    #: Its calls of modules that a derivative may repeat.
    evaluations: Mapping[Hashable, Evaluation] = dataclasses.field(default_factory=dict)


NO_EFFECTS = Effects()


class Outcome(NamedTuple):
    """How the results of a run of `forward` fit together, and what was seen of that run."""

    out: Slot
    residuals: tuple[tuple[str, Slot], ...] = ()
    #: Whether one more result follows them: the ticket, a number whose history is the call's.
    has_ticket: bool = False
    #: What reaches the derivative from the inputs as Python values. The ticket then stands for those.
    plain: str | None = None
    #: The positions of the outputs that have no gradient.
    constants: tuple[int, ...] = ()
    precision: Precision = Precision()
    communicates: bool = False
    effects: Effects = NO_EFFECTS
    #: Whether each example, or each run of a graph, has an outcome of its own, which its ticket leads to.
    by_ticket: bool = False
    #: The residuals that are inputs, which are saved in their place; each as its position and the input's index.
    kept_inputs: tuple[tuple[int, int], ...] = ()
    #: The outputs that are inputs changed in place, in the same form.
    changed: tuple[tuple[int, int], ...] = ()
    #: The positions of the residuals that a random `forward` made from no input, such as its noise.
    noise: tuple[int, ...] = ()
    #: The indices of the parameters in the arguments that `forward` did not read.
    idle: tuple[int, ...] = ()
    #: The buffers and parameters that it did not read, each as its index and its version. They are held, not saved.
    unread: tuple[tuple[int, int], ...] = ()
    #: The indices of the state that `forward` may have computed from what is being differentiated.
    varied: tuple[int, ...] = ()
    #: What the derivative's last run changed in the residuals that hold no tensor, if there may be any.
    used_up: list[Change] | None = None
    #: The residuals with tensors that are parts of an argument.
    borrowed: tuple[str, ...] = ()
    #: In a graph, the parts of the arguments with no tensor, by path. A residual may hold one, which is only a copy.
    copies: tuple[tuple[str, Any], ...] = ()
    settings: Settings | None = None
    #: The Python attributes that `forward` gave its results, each with the result's position.
    attributes: tuple[tuple[int, dict[str, Any]], ...] = ()


ONE_TENSOR = Outcome(Slot("tensor", 0, 1))


class Record(Primitive):
    """The circumstances of one call and what its `forward` did, which each step of the call reads."""

    # Set by `forward`.
    outcome: Outcome = ONE_TENSOR
    input_metas: list[Meta]
    result_metas: list[Meta]

    #: Whether it was made under a tracer.
    traced = False
    #: Whether the caller had grad mode on.
    grad_enabled = True
    #: Whether tensor subclasses were offered the caller's ops.
    subclasses_dispatch = False
    #: The caller's autocast state.
    autocast: State = ()
    #: Whether it was made under a transform or in a dual level.
    is_transformed = False
    #: Whether every argument is an immutable constant, or a tensor of no subclass.
    has_plain_arguments = True
    #: Whether that holds of what is inside the arguments, which may be containers and records.
    has_plain_data = True
    #: The names of the Python attributes of the tensors.
    attributes: frozenset[str] = frozenset()
    #: Whether a compiled graph runs `forward`, and the derivative, as Python.
    defers_forward = False
    defers_derivative = False
    #: Whether such a `forward` may write outside its results, so that it must run even if they are not used.
    writes_outside = False
    #: Whether any level is going to use a derivative.
    differentiated = False
    #: Whether running `forward` again has shown that a residual has no history even so.
    recomputes_in_vain = False
    #: Whether a derivative is being run a second time, to be differentiated.
    repeats = False
    #: While a derivative runs, what surrounds each run of its method, to compare it with a second run.
    comparison: Any = None
    #: The inputs that are `unlinked` if `forward` does not read them.
    maybe_stale: Sequence[int] = ()
    #: The versions of the inputs that a checkpoint is not given to save, so that torch does not check them.
    held: Mapping[int, int] = {}
    #: The inputs that `forward` must not use, because they are part of an option and need a gradient.
    forbidden: Sequence[int] = ()
    #: Whether the derivative must not use those either, since its result may be differentiated.
    forbids_in_derivative = False
    #: For each input that is an earlier one again, that one's index. Empty unless the rule's code could tell.
    ties: Mapping[int, int] = {}
    #: Likewise, the inputs that stand in several places of one structure.
    tied: Sequence[int] = ()
    #: By index, the caller's tensors that a method must get as themselves; and the ids of all of them.
    themselves: Mapping[int, Tensor] = {}
    callers: Collection[int] = ()
    #: The inputs that are being differentiated, at any level.
    tracked: Sequence[int] = ()
    #: The inputs that are no leaves.
    computed: Sequence[int] = ()
    #: The inputs that some level is going to differentiate, if `forward` asks.
    needed: Sequence[int] = ()
    #: The inputs that `forward` may change in place. Those that are `state` need not be returned.
    writable: Sequence[int] = ()
    #: The writable inputs for which it is given a copy.
    copied: Sequence[int] = ()
    #: Whether nothing will need the residuals after this run of the derivative.
    is_last_use = False
    #: What each input looked like to the caller, by index.
    appearances: Mapping[int, Appearance] = {}
    #: In compiled code, the structure that holds `appearances`. Its tensors follow the arguments'.
    carried: Slot | None = None
    #: The caller's own structures, by name, to which a method's writes go.
    originals: Mapping[str, Callable[[], Any]] = {}
    #: If `forward` wrote to those, the id of each of their parts, by its path. A part may outlive its structure.
    part_ids: Mapping[str, int] = {}
    #: The caller's own tensors, until `forward` has run.
    leaves: Sequence[Tensor] = ()
    #: By id, what `forward` stored and the transforms have yet to follow, each with whether it is guarded.
    stored: dict[int, tuple[Tensor, bool]]
    #: What its tickets lead to, where their memory cannot be trusted to hold that.
    stubs: Sequence[Any] = ()
    _brought: Sequence[Any] | None = None

    def __init__(self, definition: Definition, attach: Callable[..., Any], slots: Sequence[Slot]) -> None:
        self.definition, self.attach = definition, attach
        self.name = definition.name
        self.recompute = definition.recompute
        self.random = definition.random
        #: One for each of `definition.arguments`.
        self.slots = slots

    def does(self, method: Method) -> Does:
        """The most that `method` is proved to do in this call."""
        effects = self.outcome.effects
        if not self.has_plain_data or self.forbidden or self.ties or self.comparison:
            return Does.ANYTHING
        proof = method.proof()
        if effects.side_doors or effects.edited or (proof.may_mutate and not self.has_plain_arguments):
            return Does.ANYTHING
        if self.attributes and not self.attributes.isdisjoint(proof.attributes):
            return Does.ANYTHING
        return max(proof.does, Does.PURE) if method.opaque else proof.does

    def is_closed(self, method: Method) -> bool:
        """Whether it is proved that `method` does nothing here that needs watching."""
        return self.does(method) <= Does.NUMBERS

    def runs_bare(self, method: Method) -> bool:
        """Whether it is closed, and cannot hide an error that only vmap or a tracer raises."""
        return self.is_closed(method) and not (method.proof().catches and (open_vmaps() or tracing()))

    def with_plain_numbers(self, method: Method) -> Any:
        """A context for a traced run of the method, in which a dynamic size or number passes for a plain one."""
        reach = self.definition.reach(self.brought())
        asks_types = reach.may_load("isinstance") or bool(reach.unread_packages)
        is_pure = self.does(method) < Does.ANYTHING

        def on_text() -> None:
            """Have a method that would fuse run as Python instead, where its text is right."""
            is_forward = method not in self.definition.derivatives
            if not (is_pure and compiling()) or (is_forward and self.defers_forward):
                return
            self.definition.makes_text |= is_forward
            if not (is_forward and dynamo_is_tracing()):  # Dynamo's trace is only for the shapes.
                raise Untraceable(
                    f"{self.name}.{method.name} makes text of a dynamic size.\nLeave it uncompiled."
                )

        return passing_for_numbers(asks_types, reach.tests_flags, is_pure, on_text)

    def with_results_attributes(self: R) -> R:
        """The call as a derivative sees it, in which `out` and the residuals have their attributes."""
        looks = {len(self.input_metas) + at: (Tensor, each) for at, each in self.outcome.attributes}
        names = self.attributes.union(*(each for _, each in self.outcome.attributes))
        return self.replace(appearances={**self.appearances, **looks}, attributes=names)

    def has_known_precision(self, inputs: Sequence[Tensor]) -> bool:
        """Whether the precision of a closed `forward` under autocast can be told from its inputs and results."""
        return bool(self.definition.partials) or any(tensor.dtype in HALVES for tensor in inputs)

    def is_pure(self, *methods: Method) -> bool:
        """Whether these methods can neither read nor leave state that changes."""
        return max(map(self.does, methods)) <= Does.PURE

    @property
    def input_slots(self) -> Sequence[Slot]:
        return self.slots[: len(self.definition.inputs)]

    @property
    def seen_slots(self) -> Sequence[Slot]:
        """The arguments as a derivative sees them: as `forward` left them."""
        edited = self.outcome.effects.edited
        return [edited.get(at, slot) for at, slot in enumerate(self.slots)] if edited else self.slots

    def differentiable(self) -> list[int]:
        """The indices of the tensors of the inputs that are not declared constant."""
        pairs = zip(self.definition.inputs, self.slots)
        return [
            at for name, slot in pairs if name not in self.definition.nondifferentiable for at in slot.indices
        ]

    def structures(self) -> list[Slot]:
        """The slots of the arguments, and of the items of `*xs`, that are structures."""
        return [part for slot in self.slots for part in slot.parts() if part.kind == "structure"]

    def brought(self) -> Sequence[Any]:
        """The classes, functions and sealed objects in the arguments, whose code a method may run."""
        if self._brought is None:
            found = [] if self.has_plain_data else [each for slot in self.slots for each in slot.code()]
            distinct = {id(each): each for each in found}.values()
            self._brought = [each for each in distinct if not is_immutable(each)]
        return self._brought

    def tensor_free_parts(self) -> dict[int, Any]:
        """By id, the caller's own objects in the arguments that hold no tensor."""
        return {id(part): part for part in originals_in(self.slots)}

    def keys(self) -> list[Any]:
        """The keys in the arguments."""
        return [key for slot in self.structures() for key in keys_in(slot.rest.root)]

    def frozen(self) -> list[int]:
        """The indices of the buffers and frozen parameters in the arguments."""
        return [at for slot in self.structures() for at, flag in zip(slot.indices, slot.rest.frozen) if flag]

    def changing_buffers(self) -> set[int]:
        """The indices of those that `forward` may change, of which a derivative has copies."""
        return set(self.frozen()).intersection(self.state) if self.state else set()

    def saved_state(self) -> list[int]:
        """The state that a derivative may read, but for the buffers of a module that it runs again, as torch would."""
        if not (self.state and self.differentiated):
            return []
        definition, buffers = self.definition, self.changing_buffers()
        is_rerun = buffers and definition.reach_of_derivatives(definition.reach(), ()).may_differentiate
        pairs = zip(definition.arguments, self.slots)
        asked = [
            at
            for name, s in pairs
            if name in definition.requested or definition.residuals
            for at in s.indices
        ]
        return [at for at in asked if at in self.state and not (is_rerun and at in buffers)]

    def needs(self, indices: Sequence[int]) -> Needs:
        """What a method is told when the gradients of the tensors at these indices are wanted."""
        pairs = zip(self.definition.inputs, self.slots)
        return Needs(self.name, {name: not set(indices).isdisjoint(slot.indices) for name, slot in pairs})

    def arguments_for(self, method: Method, values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        """What `forward`, or a method with its parameters, is called with."""
        args, kwargs = self.definition.spread(values)
        return args, {**kwargs, "needs": self.needs(self.needed)} if method.takes_needs else kwargs

    def tangent_from(self, tangents: Seeds) -> Any:
        """What `jvp` takes first: a tangent for each input, and the bare tangent if there is only one."""
        constant = self.definition.nondifferentiable
        pairs = zip(self.definition.inputs, self.seen_slots)
        each = tuple([None if name in constant else slot.build_seed(tangents) for name, slot in pairs])
        return each[0] if len(each) == 1 else each

    def gradient_metas(self, needs: Sequence[bool]) -> list[Meta | None]:
        """For each input its meta, if it needs a gradient."""
        return [meta if need else None for meta, need in zip(self.input_metas, needs)]

    def output_metas(self) -> list[Meta | None]:
        """For each output its meta, if it has a derivative."""
        metas = enumerate(self.result_metas[: self.output_count])
        return [meta if is_inexact(meta) and at not in self.outcome.constants else None for at, meta in metas]

    def consumed(self) -> list[int]:
        """The places, among the inputs and results, of the tensors that the derivative may overwrite."""
        slots = [slot for name, slot in self.outcome.residuals if name in self.definition.consumes]
        return [len(self.input_metas) + at for slot in slots for at in slot.indices]

    def input_paths(self) -> list[str]:
        paths = [
            path for name, slot in zip(self.definition.arguments, self.slots) for path in slot.paths(name)
        ]
        return paths + ["an attribute of a tensor"] * len(self.carried.indices if self.carried else ())

    def result_paths(self) -> list[str]:
        named = (("out", self.outcome.out), *self.outcome.residuals)
        return [path for name, slot in named for path in slot.paths(name)] + [
            "ticket"
        ] * self.outcome.has_ticket

    def replace(self: R, **changes: Any) -> R:
        """A copy with these fields changed."""
        twin = object.__new__(type(self))
        twin.__dict__ = {**self.__dict__, **changes}
        return twin
