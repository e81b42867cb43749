"""The source of the fast path, which is written out for each rule. `fast` holds the names that it uses."""

import inspect
import itertools
import linecache
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torchrules._rule.call import Call
from torchrules._rule.reading.blame import GENERATED
from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.slots import Slot
from torchrules._rule.record import ONE_TENSOR, Outcome
from torchrules._torch import eager

_serials = itertools.count()

_APPLY = """\
def apply({arguments}):
    if (
        is_transforming() or {in_dual_level} or dispatch_modes() or jit_tracing()
        or (function_mode_active() and is_surrounded())
        or {has_unusual_tensor}{has_ties}
    ):
        return general({arguments})
    {prove_forward}
    if {may_be_recomputed_otherwise} and is_checkpointed():
        if {is_watched} or {has_containers} or other_first_values(form.call_with({constants})):
            return general({arguments})
    if {is_watched}:
        {find_reach}
        if reach.identities{or_is_detached}:
            return general({arguments})
    if state := autocast_active():
        if not (is_closed and form.call.has_known_precision([{tensors}])):
            return general({arguments})
        state = autocast.state()
    recording = grad_enabled()
    try:
        before = (recording or not inference_enabled()) and ({versions})
    except RuntimeError:  # An inference tensor, outside its mode.
        return general({arguments})
    if events.observers and not announced("forward"):
        return general({arguments})
    {detach_constants}
    if tracked := recording and ({any_requires_grad}):
        done = attach((is_closed, recording, before, state, {given_constants}), {tensors})
    else:
        set_grad_enabled(False)
        try:
            done = run_forward(None, (is_closed, recording, before, state, {given_constants}), {tensors})
        finally:
            set_grad_enabled(recording)
    if type(done) is Unusual:
        return form.finish_forward(done, [{tensors}], ({constants}), recording, tracked, state)
    return done{first}


def run_forward(ctx, call, {tensors}):
    is_closed, recording, before, state, {given_constants} = call
    try:
        if is_closed:
            run, returned = None, (autocast.under(state, forward) if state else forward)({forward_arguments})
        elif {are_own_stand_ins} and not (reach := definition.last_reach).is_notable:
            run = forward_watchers[recording + (ctx is not None)]()
            run.reach, run.derived = reach, {{{ids}}}
            run.tensors = run.given = {tensors}
            push_mode(run)
            try:
                returned = forward({forward_arguments})
            finally:
                pop_mode()
                run.shield and run.shield.lift()
        else:
            run = ForwardWatcher(calls[recording + (ctx is not None)], forward_method, ({tensors}), places)
            {given} = run.given
            returned = run.call_method(forward, ({given_inputs}), {options})
    except (RuntimeError, TypeError) as error:
        explain_failure(forward_method, error)
        raise
    if before and before != (after := ({versions})):
        raise MethodRun(form.call_with({constants}), forward_method, (), places).first_changed(before, after)
    {results} = {unpack_results}
    {read_metas}
    try:
        if {is_unusual} or (run and ({has_done_more})):
            raise LookupError
        if run:
            for look_up, key, value in run.reach.facts:
                if look_up(key) is not value:
                    raise LookupError
    except (AttributeError, LookupError, ValueError, NotImplementedError):  # The last, if a result has no storage.
        return Unusual(run, returned)
    {detach_residuals}
    if ctx is not None:
        state = state and autocast.state_for(state, [{tensors}{results}])
        if not (settings := run and run.reach.lasting) and {may_read_settings}:
            settings = settings_in(run.reach if run else current_reach())
        ctx.facts = {metas}, ({constants}), state, {result_metas}, settings
        ctx.materialize_grads = False  # A zero cotangent times a NaN partial would be NaN.
        ctx.to_save = ({saved})
        if top_hooks():
            note_saved(ctx)
    return {results}


def record(ctx, done, {tensors}):
    ({results}), ctx.facts = done
    ctx.materialize_grads = False
    ctx.to_save = ({saved})
    if top_hooks():
        note_saved(ctx)
    return {results}


def backward(ctx, grad, {of_residuals}):
    saved = ctx.saved_tensors
    if recomputed_versions:
        check_saved(definition.name, saved)
    if hasattr(ctx, "weights"):
        saved = with_own_weights(ctx, saved)
    {meta_names}({constants}), state, _, settings = ctx.facts
    if reach := settings:
        {find_reach}
    if (
        {is_unserved} or grad is None or grad_enabled() or is_legacy_batched(grad)
        or is_transforming() or {in_dual_level}
        or (settings and settings is not reach.lasting and settings is not settings_in(reach))
        or (events.observers and not announced("vjp"))
    ):
        return form.fall_back(ctx, saved, (grad, {of_residuals}))
    ({saved}) = saved
    {needs}
{differentiate}"""
_RUN_WRITTEN = """\
    function = autocast.under(state or (), derivative) if state or autocast_active() else derivative
    try:
        before = {saved_versions}
    except RuntimeError:  # The cotangent is an inference tensor.
        return form.fall_back(ctx, saved, (grad, {of_residuals}), is_announced=True)
    {prove_derivative}
    if not is_closed and inference_enabled():
        return form.fall_back(ctx, saved, (grad, {of_residuals}), is_announced=True)
    try:
        if is_closed:
            run, found = None, function({asked})
        elif {saved_are_own_stand_ins} and not (reach := reach or current_reach()).is_notable:
            run = derivative_watcher()
            run.reach = reach
            run.tensors = run.given = grad, {saved}
            push_mode(run)
            try:
                found = function({asked})
            finally:
                pop_mode()
                run.shield and run.shield.lift()
        else:
            run = Watcher(form.call, derivative_method, (grad, *saved), saved_places)
            {given_saved} = run.given
            found = run.call_method(function, ({given_asked}), {given_options})
    except (RuntimeError, TypeError) as error:
        explain_failure(derivative_method, error)
        raise
    if before != (after := ({saved_versions})):
        run = MethodRun(form.call_with({constants}), derivative_method, (), saved_places[-len(after) :])
        raise run.first_changed(before, after)
    if {has_one_for_each}:
        {each_found} = {read_found}
        {wanted}
        if {all_fit} and not (run and {is_eventful}):
            return None, {gradients}
    return form.finish_backward(ctx, saved, grad, run, found)
"""
_RUN_TRANSPOSED = """\
    {detach_saved}
    return form.transpose(ctx, saved, grad, lambda tangent: derivative(tangent, {asked}))
"""
#: `Method.proof`, without the cost of two calls while its facts are the very same.
_PROVE = """try:
        is_closed, code, facts = {0}_method.verdict
        if code and {0}.__code__ is not code:
            raise LookupError
        for look_up, key, value in facts:
            if look_up(key) is not value:
                raise LookupError
    except (AttributeError, LookupError, ValueError):
        is_closed = {0}_method.proof().is_closed"""
#: `Definition.reach`, without a call while its facts hold.
_FIND_REACH = """try:
            for look_up, key, value in (reach := definition.last_reach).facts:
                if look_up(key) is not value:
                    raise LookupError
        except (AttributeError, LookupError, ValueError):
            reach = current_reach()"""
#: For one input: whether what the derivative returned fits it as it is, and then its gradient.
_VJP = (
    "(type({0}_found) is Tensor and {0}_found.shape == {0}_shape and {0}_found.dtype is {0}_dtype"
    " and {0}_found.device == {0}_device)",
    "{0}_found",
)
# Autograd sums the product over broadcast dimensions, and casts it.
_PARTIAL = (
    "({0}_found.shape == {shape} and {0}_found.dtype not in COMPLEX if type({0}_found) is Tensor"
    " else type({0}_found) in (int, float) and {0}_found != 0)",
    "((grad if grad.dtype is {0}_dtype else widened(grad, {0}_dtype)) * {0}_found"
    " if type({0}_found) is Tensor or {0}_found != 1 else grad)",
)


def _each(names: Iterable[str], form: str = "{0}_arg", between: str = ", ", **fields: str) -> str:
    """The argument or residual `x` is `x_arg` in the source, which cannot clash with that code's own names."""
    parts = [form.format(name, **fields) for name in names]
    return "".join(part + between for part in parts) if between == ", " else between.join(parts)


def _are_own_stand_ins(variables: Sequence[str]) -> str:
    """Whether `stand_ins` would give a method these very tensors."""
    tests = [f"({name}.is_leaf or not {name}.requires_grad)" for name in variables]
    tests += [f"{a} is not {b}" for a, b in itertools.combinations(variables, 2)]
    return " and ".join(tests) or "True"


class Form:
    """All that follows from how many tensors each argument holds, and the source that serves such calls."""

    def __init__(
        self,
        definition: Definition,
        attach: Callable[..., Any],
        counts: Sequence[int],
        has_containers: bool = False,
    ) -> None:
        self.definition, self.has_containers = definition, has_containers
        owners = [name for name, count in zip(definition.arguments, counts) for _ in range(count)]
        # With containers, the source knows the tensors by their numbers, and all the rest as their slots.
        self.tensors = [f"_{at}" for at in range(len(owners))] if has_containers else owners
        self.constants = (
            ["_slots"] if has_containers else [n for n in definition.arguments if n not in owners]
        )
        self.varied = [
            n for n, owner in zip(self.tensors, owners) if owner not in definition.nondifferentiable
        ]
        method = definition.derivatives[0]
        is_served = not (method.opaque or (has_containers and method.name == "jvp"))
        self.derivative = method if is_served else None
        stops = list(itertools.accumulate(counts))
        slots = [Slot("tensor" if n else "constant", stop - n, stop) for n, stop in zip(counts, stops)]
        residuals = tuple(
            (name, Slot("tensor", at, at + 1)) for at, name in enumerate(definition.residuals, 1)
        )
        #: The call, apart from its constants and shapes.
        self.call = Call(definition, attach, slots).replace(has_plain_arguments=not has_containers)
        blank: Any = [None]
        outcome = Outcome(ONE_TENSOR.out, residuals) if residuals else ONE_TENSOR
        self.call.describe(blank * len(self.tensors), blank * (1 + len(residuals)), outcome)

    def source(self) -> str:
        derivative = self.derivative
        parts = {**self._forward_source(), **self._backward_source()}
        differentiate = _RUN_TRANSPOSED if derivative and derivative.name == "jvp" else _RUN_WRITTEN
        return _APPLY.format(**parts, differentiate=differentiate.format(**parts))

    def _forward_source(self) -> dict[str, str]:
        definition, tensors, varied, residuals = (
            self.definition,
            self.tensors,
            self.varied,
            self.definition.residuals,
        )
        results = ["out", *(f"{name}_arg" for name in residuals)]
        unusual = ["type(out) is not Tensor", eager.IS_VIEW.format("out")]
        unusual += [_each(tensors, "storage_id(out) == storage_id({0}_arg)", " or ")]
        unusual += [f"type({name}_arg) is not Tensor" for name in residuals]
        unusual += [
            _each(tensors, f"storage_id({name}_arg) == storage_id({{0}}_arg)", " or ") for name in residuals
        ]
        if definition.partials:
            shapes = _each(varied, "{0}_shape")
            unusual += [_each(varied, "{0}_dtype not in REAL", " or "), "out.dtype not in REAL"]
            unusual += [
                f"not is_broadcast(out.shape, ({shapes}))" if varied[1:] else f"out.shape != {shapes[:-2]}"
            ]
        meta = " or {0}_arg.is_meta" * definition.forward.opaque
        constant = [name for name in tensors if name not in varied]
        repeats = " or ".join(f"{a}_arg is {b}_arg" for a, b in itertools.combinations(tensors, 2))
        are_own = _are_own_stand_ins([f"{n}_arg" for n in tensors]) + " and False" * definition.forward.opaque
        derives_closed = all(method.proof().is_closed for method in definition.derivatives)
        may_read_settings = "True" if definition.forward.opaque else "forward_method.may_read_settings"
        proved = ["derivative", "forward"] if self.has_containers else ["forward"]
        proofs = [self._proof(method, "NotImplemented") for method in proved]
        # A tensor that is saved can be asked for its device later, and only the general path will.
        devices_later = [
            name for at, name in enumerate(tensors) if definition.partials and at in self.call.kept
        ]
        return {
            "arguments": _each(
                ["_whole", "_slots", *tensors] if self.has_containers else definition.arguments
            ),
            "in_dual_level": eager.IN_DUAL_LEVEL,
            "tensors": _each(tensors),
            "ids": _each(tensors, "id({0}_arg)"),
            "are_own_stand_ins": are_own,
            "constants": _each(self.constants),
            "given_constants": _each(self.constants + ["_whole"] * self.has_containers),
            "has_unusual_tensor": _each(
                tensors,
                "not has_storage({0}_arg) or ({0}_arg.__dict__ and form.may_read({0}_arg))" + meta,
                " or ",
            ),
            "has_ties": f" or (({repeats}) and current_reach().compares_identity)" if repeats else "",
            "prove_forward": "is_closed = False" if definition.forward.opaque else "\n    ".join(proofs),
            "may_read_settings": may_read_settings,
            "may_be_recomputed_otherwise": "True"
            if self.constants or not derives_closed
            else may_read_settings,
            "is_watched": "False" if self.has_containers else "not is_closed" if derives_closed else "True",
            "has_containers": str(self.has_containers),
            "find_reach": _FIND_REACH,
            "versions": _each(tensors, eager.VERSION.format("{0}_arg")),
            "detach_constants": _each(
                constant, "{0}_arg = {0}_arg.detach() if {0}_arg.requires_grad else {0}_arg", "; "
            ),
            "or_is_detached": _each(constant, " or {0}_arg.requires_grad", ""),
            "any_requires_grad": _each(varied, "{0}_arg.requires_grad", " or "),
            "forward_arguments": self._arguments(definition.forward.parameters, "_whole_arg[{}]"),
            "given": _each(tensors, "{0}_given"),
            "given_inputs": "".join(
                f"{n}_given, " if n in tensors else f"{n}_arg, " for n in definition.inputs
            ),
            "options": "{" + _each(definition.options, "{0!r}: {0}_arg") + "}",
            "results": ", ".join(results),
            "unpack_results": "form.unpacked(returned)" if residuals else "returned",
            "read_metas": _each(tensors, "{0}_shape, {0}_dtype = {0}_arg.shape, {0}_arg.dtype", "; "),
            "metas": ", ".join(
                f"{n}_shape, {n}_dtype, {'None' if n in devices_later else f'{n}_arg.device'}"
                for n in tensors
            ),
            "is_unusual": " or ".join(unusual),
            "result_metas": f"(meta_of(out), {_each(residuals, 'meta_of({0}_arg)')})"
            if residuals
            else "None",
            "detach_residuals": _each(residuals, "{0}_arg = {0}_arg.detach()", "; "),
            "has_done_more": " or ".join(
                [
                    "run.is_eventful or out.requires_grad",
                    *(f"id({name}) not in run.derived or {name}.__dict__" for name in results),
                    _each(tensors, "{0}_arg.__dict__", " or "),
                ]
            ),
            "first": "[0]" * bool(residuals),
        }

    def _backward_source(self) -> dict[str, str]:
        definition, method, inputs = self.definition, self.derivative, self.definition.inputs
        saved = [[*self.tensors, "out", *definition.residuals][at] for at in self.call.kept]
        is_vjp = method is not None and method.name == "vjp"
        asks = method.asks if method else ()
        fits, gradient = _VJP if is_vjp else _PARTIAL
        shape = "grad.shape" if self.varied[1:] else f"{self.varied[0]}_shape"
        at_hand = "".join(f"{name}_arg, " if name in saved else "None, " for name in self.tensors)
        is_alone = len(inputs) == 1 and not self.has_containers
        of_residuals = _each(definition.residuals, "{0}_cotangent")
        unserved = [f"{name}_cotangent is not None" for name in definition.residuals]
        if self.has_containers:
            unserved.append("(derivatives_writes and has_derivatives_writes(form.call_with(_slots_arg)))")
        positional = ["grad"] * is_vjp + [p.name for p in asks if p.kind is not p.KEYWORD_ONLY]
        keywords = [p.name for p in asks if p.kind is p.KEYWORD_ONLY]

        def variables(names: Iterable[str], given: Sequence[str] = ()) -> str:
            plain = {"grad": "grad", "out": "out"}
            return "".join(f"{n}_given, " if n in given else f"{plain.get(n, n + '_arg')}, " for n in names)

        return {
            "saved": variables(saved),
            "prove_derivative": self._proof(
                "derivative", f"form.fall_back(ctx, saved, (grad, {of_residuals}), True)"
            ),
            "detach_saved": "; ".join(f"{n} = {n}.detach()" for n in variables(saved).split(", ")[:-1]),
            "meta_names": _each(self.tensors, "{0}_shape, {0}_dtype, {0}_device"),
            "of_residuals": of_residuals,
            "is_unserved": (" or ".join(unserved) or "False") if method else "True",
            "needs": "needs_arg = needs_of(ctx.needs_input_grad)" * any(p.name == "needs" for p in asks),
            "saved_versions": _each(variables(["grad"] * is_vjp + saved).split(", ")[:-1], eager.VERSION)
            or "()",
            "asked": "grad, " * is_vjp + self._arguments(asks, f"_slots_arg[{{}}].build(({at_hand}))"),
            "given_saved": _each(["grad", *saved], "{0}_given"),
            "given_asked": variables(positional, ["grad", *saved]),
            "given_options": "{" + "".join(f"{n!r}: {variables([n], saved)}" for n in keywords) + "}",
            "read_found": "form.read(_slots_arg, found, ctx)" if self.has_containers else "found",
            "has_one_for_each": "True"
            if is_alone or self.has_containers
            else f"type(found) is tuple and len(found) == {len(inputs)}",
            "each_found": _each(self.tensors if self.has_containers else inputs, "{0}_found")[
                : -2 if is_alone else None
            ],
            "wanted": "" if is_alone else f"_, {_each(self.tensors, '{0}_wanted')} = ctx.needs_input_grad",
            "all_fit": _each(
                self.varied, fits if is_alone else f"(not {{0}}_wanted or {fits})", " and ", shape=shape
            ),
            "is_eventful": f"not run.is_routine(({_each(self.varied, '{0}_found')}))"
            if is_vjp
            else "run.is_eventful",
            "saved_are_own_stand_ins": _are_own_stand_ins(variables(saved).split(", ")[:-1]),
            "gradients": "".join(
                "None, "
                if name not in self.varied
                else _each([name], gradient + " if {0}_wanted else None" * (not is_alone))
                for name in self.tensors
            ),
        }

    def _proof(self, method: str, otherwise: str) -> str:
        """The source that sets `is_closed`. Containers are given only to a closed method that cannot change them."""
        refusal = f"\n    if not is_closed or {method}_method.may_mutate:\n        return {otherwise}"
        return _PROVE.format(method) + refusal * self.has_containers

    def _arguments(self, parameters: Sequence[inspect.Parameter], container: str) -> str:
        """The source that passes a method these parameters. `container` gives an argument by its position."""
        names, source = self.definition.arguments, ""
        for p in parameters:
            value = "out" if p.name == "out" else f"{p.name}_arg"
            if self.has_containers and p.name in names:
                value = container.format(names.index(p.name))
            marks: dict[int, str] = {p.VAR_POSITIONAL: "*", p.KEYWORD_ONLY: f"{p.name}=", p.VAR_KEYWORD: "**"}
            source += f"{marks.get(p.kind, '')}{value}, "
        return source


def execute(title: str, source: str, namespace: dict[str, Any]) -> Any:
    """Run the source in the namespace, and take out its `apply`. The source is kept for as long as that lives."""
    filename = f"{GENERATED}{title} #{next(_serials)}>"
    exec(compile(source, filename, "exec"), namespace)
    apply = namespace.pop("apply")
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    weakref.finalize(apply, linecache.cache.pop, filename, None)
    return apply
