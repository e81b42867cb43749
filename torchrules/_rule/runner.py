"""A rule, ready to run: its `apply`, and the choice of route for each call."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules import _events
from torchrules._rule.compiled.exported import apply_as_op
from torchrules._rule.compiled.staleness import Snapshot
from torchrules._rule.compiled.traced import apply_traced
from torchrules._rule.general.arguments import evaluate, prepare, take_arguments
from torchrules._rule.general.by_autograd import run_forward, tallied
from torchrules._rule.generated.pattern import Pattern, gives_common_results, takes_common_arguments
from torchrules._rule.generated.source import execute
from torchrules._rule.generated.specialised import specialise
from torchrules._rule.primitives.ambient import under_ambient, with_ambient
from torchrules._rule.primitives.nodes import make_attach, make_facade
from torchrules._rule.primitives.watching import here
from torchrules._rule.reading.blame import without_library_frames
from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.slots import CONSTANT_TYPES, Slot, take
from torchrules._rule.record import Outcome
from torchrules._torch import compiler, dynamo, eager, functorch
from torchrules._torch.frames import traced_whole_or_not_at_all

_APPLY = """\
def apply{signature}:
    if _is_dynamo_compiling():
        return _apply_traced(_rule, ({arguments},))
    return _routes.get(({types},), _general)({arguments})
"""


class Runner:
    def __init__(self, definition: Definition, replaces: "Runner | None") -> None:
        self.definition = definition
        #: Specialised code, by the types of the arguments.
        self.routes: dict[tuple[type, ...], Callable[..., Any]] = {}
        #: Whether `forward` has passed a run with every op watched, and can do without that.
        self.vetted = False
        # Shared with the runner that this replaces, so that an earlier alias of `apply` follows the change.
        self.namespace: dict[str, Any] = replaces.namespace if replaces else {}
        self.apply = self._generate_apply()
        self.function = make_facade(definition.rule, self.apply)
        self.attach = make_attach(definition.name, definition.rule)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A class that is pickled by value compiles itself again.

    def _generate_apply(self) -> Callable[..., Any]:
        definition, rule = self.definition, self.definition.rule
        parameters = definition.forward.parameters
        bare = inspect.Signature([p.replace(default=p.empty, annotation=p.empty) for p in parameters])
        self.namespace.update(
            _is_dynamo_compiling=torch.compiler.is_dynamo_compiling,
            _apply_traced=apply_traced,
            _rule=rule,
            _routes=self.routes,
            _general=self.general,
            _type=type,
        )
        types = ", ".join(f"_type({name})" for name in definition.arguments)
        source = _APPLY.format(signature=bare, arguments=", ".join(definition.arguments), types=types)
        execute(f"{definition.name}.apply", source, self.namespace)
        apply = self.namespace.pop("apply")
        defaults = [p for p in parameters if p.default is not p.empty]
        apply.__defaults__ = tuple(p.default for p in defaults if p.kind is not p.KEYWORD_ONLY) or None
        apply.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind is p.KEYWORD_ONLY} or None
        apply.__annotations__ = dict(getattr(definition.forward.function, "__annotations__", {}))
        apply.__module__, apply.__qualname__ = rule.__module__, f"{rule.__qualname__}.apply"
        apply.__doc__ = definition.forward.function.__doc__ or rule.__doc__
        return apply  # type: ignore[no-any-return]

    @traced_whole_or_not_at_all
    def general(self, *values: Any) -> Any:
        """`apply`, given one value for each of `definition.arguments`."""
        try:
            if not _events.observers or here.quiet or compiler.tracing():
                return self._apply(values)
            run = functools.partial(self._apply, values)
            for observer in _events.observers:
                if observer.surrounds:
                    run = functools.partial(observer.call, self.definition.rule, run, *self._as_given(values))
            return run()
        except Exception as error:
            raise without_library_frames(error) from error.__cause__

    def _as_given(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = self.definition.spread(list(values))
        return tuple(args), kwargs

    def _apply(self, values: Sequence[Any]) -> Any:
        definition = self.definition
        if definition.by_autograd:
            return self._by_autograd(values)
        for value in values[0] if definition.inputs[0] == definition.packed_input else values:
            if isinstance(value, torch.fx.Proxy):  # fx would trace through forward, and lose the derivative.
                return value.tracer.create_proxy("call_function", self.apply, *self._as_given(values))
        results, out = self.run(*take_arguments(definition, values), tuple(map(type, values)))
        return out.build(results)

    def run(
        self, slots: Sequence[Slot], tensors: list[Tensor], kinds: tuple[type, ...] | None = None
    ) -> tuple[list[Tensor], Slot]:
        """The output's tensors, and how they fit together. Given the arguments' types, it specialises for them."""
        traced = compiler.tracing()
        has_ambient = len(slots) > len(self.definition.arguments)
        if (traced and torch.compiler.is_exporting()) or eager.jit_tracing():
            self.announce_traced()
            slots = slots if has_ambient else with_ambient(slots, tensors)
            return apply_as_op(self.definition.rule, slots, tensors)
        if traced and eager.in_dual_level() and not functorch.depth() and here.watcher is None:
            # A tracer does not see the tangents that its graph's inputs will carry.
            return apply_as_op(self.definition.rule, slots, tensors, stays=True)
        if has_ambient:
            return under_ambient(self.run, slots, tensors)
        call, tensors = prepare(self.definition, self.attach, slots, tensors, watch=traced or not self.vetted)
        results = evaluate(call, tensors)
        if not self.vetted and call.grad_enabled and not traced and not self.definition.hides_captures:
            self.vetted = True
            self.routes.clear()
        if kinds is not None and kinds not in self.routes:
            self.routes[kinds] = self._route_for(kinds, call.outcome)
        return results, call.outcome.out

    def _route_for(self, kinds: tuple[type, ...], outcome: Outcome) -> Callable[..., Any]:
        definition = self.definition
        if not takes_common_arguments(definition, kinds) or not gives_common_results(definition, outcome):
            return self.general
        return specialise(
            definition, Pattern(definition, kinds, outcome), self.attach, self.general, self.vetted
        )

    def _by_autograd(self, values: Sequence[Any]) -> Any:
        out = run_forward(self.definition, values)
        if not _events.observers or here.quiet or here.watcher or torch.compiler.is_exporting():
            return out
        outputs: list[Tensor] = []
        return take(out, "out", outputs).build(tallied(self.definition.rule, self.attach, outputs))

    def announce_traced(self) -> None:
        for observer in _events.observers:
            observer.traced(self.definition.public_rule)

    def recompile_on_edit(self, slots: Sequence[Slot]) -> None:
        """Guard the frame that Dynamo is tracing on this rule, and on all that it and its constants refer to."""
        rule: Any = self.definition.rule
        roots = [rule, *(slot.rest for slot in slots if type(slot.rest) not in CONSTANT_TYPES)]
        if not dynamo.is_first_in_graph(self) and len(roots) == 1:
            return  # A model may apply one rule in every layer, and each guard costs time on every call.

        def snapshot() -> Callable[[], bool]:
            taken = Snapshot(roots)
            return lambda: rule._runner is self and taken.unchanged()

        dynamo.recompile_unless(
            snapshot, f"{rule.__name__}, or a helper, global or attribute that it uses, has changed"
        )
