"""A rule, ready to run: its `apply`, and the choice of route for each call."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules import _events
from torchrules._errors import RuleError
from torchrules._rule import generated, inlining
from torchrules._rule.by_autograd import count_runs, counted, run_forward
from torchrules._rule.call import Call, take_arguments
from torchrules._rule.compiled.exported import apply_as_op, apply_erased, is_erasing
from torchrules._rule.compiled.traced import apply_traced, reach_of
from torchrules._rule.fast import fast_path
from torchrules._rule.primitives.active_override import under_override, with_override
from torchrules._rule.primitives.announce import here
from torchrules._rule.primitives.nodes import make_attach, make_facade
from torchrules._rule.reading.blame import without_library_frames
from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.failures import Untraceable
from torchrules._rule.reading.proof import Does
from torchrules._rule.reading.reach import Reach
from torchrules._rule.reading.slots import Slot, take
from torchrules._rule.watching import draws, watcher
from torchrules._rule.watching.checkpoints import is_checkpointed
from torchrules._signatures import annotations_of
from torchrules._torch import compiler, eager, functorch
from torchrules._torch.frames import traced_whole_or_not_at_all

#: Generated, so that it has `forward`'s own signature.
_APPLY = """\
def apply{signature}:
    if _is_dynamo_compiling():
        return _apply_traced(_rule, ({arguments},))
    return _routes[{types},]({arguments})
"""


class _Routes(dict[tuple[type, ...], Callable[..., Any]]):
    """By the types of the arguments, the fast path if it serves them, or else the general one."""

    def __init__(self, runner: "Runner") -> None:
        self.runner = runner

    @traced_whole_or_not_at_all
    def __missing__(self, kinds: tuple[type, ...]) -> Callable[..., Any]:
        runner = self.runner
        route = fast_path(runner.definition, runner.attach, runner.general, kinds) or runner.general
        self[kinds] = functools.partial(runner.unless_outdated, route) if runner.definition.mixins else route
        return self[kinds]


class Runner:
    """Holds what is generated for one rule, and sends each call to a compiler, an export or plain autograd."""

    def __init__(self, definition: Definition, replaces: "Runner | None") -> None:
        self.definition = definition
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
            _routes=_Routes(self),
            _type=type,
        )
        types = ", ".join(f"_type({name})" for name in definition.arguments)
        source = _APPLY.format(signature=bare, arguments=", ".join(definition.arguments), types=types)
        apply = generated.execute(f"{definition.name}.apply", source, self.namespace)
        defaults = [p for p in parameters if p.default is not p.empty]
        apply.__defaults__ = tuple(p.default for p in defaults if p.kind is not p.KEYWORD_ONLY) or None
        apply.__kwdefaults__ = {p.name: p.default for p in defaults if p.kind is p.KEYWORD_ONLY} or None
        apply.__annotations__ = annotations_of(definition.forward.function)
        apply.__module__, apply.__qualname__ = rule.__module__, f"{rule.__qualname__}.apply"
        apply.__doc__ = definition.forward.function.__doc__ or rule.__doc__
        apply._applies = rule
        return apply  # type: ignore[no-any-return]

    @traced_whole_or_not_at_all
    def unless_outdated(self, route: Callable[..., Any], *values: Any) -> Any:
        """Take the route, unless a base that is no rule has been given another method since."""
        rule: Any = self.definition.rule
        if not self.definition.follow_mixins():
            return route(*values)
        args, kwargs = self._as_given(values)
        return rule.apply(*args, **kwargs)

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
        results, out = self.run(*take_arguments(definition, values), values)
        return out.build(results)

    def run(
        self,
        slots: Sequence[Slot],
        tensors: list[Tensor],
        values: Sequence[Any] = (),
        carried: Slot | None = None,
        may_be_recomputed: bool = False,
    ) -> tuple[list[Tensor], Slot]:
        """Apply the rule to arguments that are taken apart. Returns the output's tensors, and how they fit together.

        A compiled call that `may_be_recomputed` from other state runs as Python, which can check that.
        """
        traced = compiler.tracing()
        has_override = len(slots) > len(self.definition.arguments)
        outer = watcher.current()
        is_recorded = traced and (
            torch.compiler.is_exporting() or (compiler.recording_for_others() and not outer)
        )
        if (traced or eager.jit_tracing()) and is_erasing():
            self._refuse_lost_attributes(slots, [], carried)
            return apply_erased(self.definition, slots, tensors)
        if is_recorded or eager.jit_tracing():
            self.announce_traced()
            self._refuse_lost_attributes(slots, tensors, carried)
            attributes = [
                (at, name, vars(real)[name])
                for at, real in enumerate(map(compiler.real_behind, tensors))
                for name in sorted(self._attributes_read(slots, [real]))
            ]
            slots = slots if has_override else with_override(slots, tensors)
            return apply_as_op(self.definition.rule, slots, tensors, attributes=attributes)
        if traced and eager.in_dual_level() and not (functorch.depth() or outer or carried):
            # A tracer does not see the tangents that its graph's inputs will carry.
            return apply_as_op(self.definition.rule, slots, tensors, stays=True)
        if has_override:
            run = functools.partial(self.run, carried=carried, may_be_recomputed=may_be_recomputed)
            return under_override(run, slots, tensors)
        call = Call(self.definition, self.attach, slots)
        call.carried, call.defers_forward = carried, may_be_recomputed
        if outer is None:
            return call.apply(tensors, values), call.outcome.out
        return outer.apply(lambda *given: call.apply(given, values), tensors, call), call.outcome.out

    def _refuse_lost_attributes(
        self, slots: Sequence[Slot], tensors: list[Tensor], carried: Slot | None
    ) -> None:
        """Raise if a method may read a tensor attribute that a recorded graph loses. Only parameters keep theirs."""
        names = self._attributes_read(slots, [t for t in tensors if not isinstance(t, torch.nn.Parameter)])
        if names or carried:
            what = f"the attribute `{min(names)}`" if names else "the class or an attribute"
            raise RuleError(
                f"{self.definition.name} may read {what} of a tensor, which an exported or traced graph does not "
                "keep.\nPass that value as an option."
            )

    def _attributes_read(self, slots: Sequence[Slot], tensors: list[Tensor]) -> set[str]:
        """The Python attributes of these tensors that a method may read."""
        names = set().union(*map(compiler.assigned_attributes, tensors))
        if not names:
            return names
        if (read := inlining.reads_attributes(self.definition, slots)) is not None:
            return names & read
        reach = reach_of(self.definition, slots)
        return {name for name in names if reach.may_load(name)}

    def _by_autograd(self, values: Sequence[Any]) -> Any:
        definition = self.definition
        if compiler.compiling():  # Inside a method that is being inlined, where Dynamo does not see it.
            if definition.forward.proof().does is Does.ANYTHING:
                raise Untraceable(
                    f"{definition.name}.forward may read state that changes.\nApply it outside."
                )
            inlining.guard(definition, [definition.forward.proof()])
        elif definition.random and is_checkpointed() and not compiler.tracing():
            reach = Reach([definition.forward.function], definition.homes, values)
            draws.replay([place.holder for place in reach.generators])
            draws.replay_at_start([reach])
        out = run_forward(definition, values)
        if not _events.observers or here.quiet or watcher.current() or torch.compiler.is_exporting():
            return out
        outputs: list[Tensor] = []
        slot = take(out, "out", outputs)
        if compiler.tracing():
            return slot.build(counted(definition.rule, self.attach, outputs))
        count_runs(definition.rule, outputs)
        return out

    def announce_traced(self) -> None:
        for observer in _events.observers:
            observer.traced(self.definition.rule)
