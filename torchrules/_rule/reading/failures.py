"""Turn what torch says of a method's misuse into what to do about it."""

import re

from torchrules._errors import RuleError
from torchrules._rule.reading.blame import shown_as_rule_error
from torchrules._rule.reading.definition import Definition, Method
from torchrules._torch.compiler import tracing
from torchrules._torch.function_context import name_of_refused
from torchrules._torch.functorch import depth as transform_depth
from torchrules._torch.functorch import open_vmaps

_UNTRACEABLE = (
    "Cannot access data pointer",
    "doesn't have storage",
    "Cannot access storage",
    "Can't call numpy() on Tensor that requires grad",
    ".numpy() is not supported for tensor subclasses",
    "data-dependent",
    "DataDependent",
    "DynamicOutputShape",
    "calling .item() on a Tensor",
    "dynamic shape",
    "unhashable type: non-nested SymInt",
)
_IN_PLACE = (
    "more than one element of the written-to tensor",
    "a leaf Variable that requires grad",
    "that would mutate a captured Tensor",
)
_UNBATCHED_TARGET = "`self` not being vmapped over"
#: What some ops say instead. The shapes are those of the whole batch.
_NO_ROOM = re.compile(r"output with shape \[(.*?)\] doesn't match the broadcast shape \[(.*?)\]")
_MIXED_PRECISION = re.compile(r"(?=.*\b(BFloat16|Half)\b).*\b[Ff]loat\b")
_SYMBOLIC = re.compile(r"'Sym(Int|Float|Bool)'")
_WITHOUT_A_TRANSFORM = (
    "What torchrules.vjp cannot follow, such as a packed sequence, torch.autograd.grad under enable_grad can."
)
CHANGE_PARAMETER_FIRST = "To change a parameter, do so before you apply the rule, under `torch.no_grad()`."
_OUT_OF_PLACE = "Use the out-of-place op, or clone the tensor first."


@shown_as_rule_error
class Untraceable(RuleError):
    """A method does what only an opaque one may."""


def explain_failure(
    definition: Definition, method: Method, error: Exception, is_batched: bool = False
) -> None:
    """Raise a `RuleError` in place of `error`, if that has a known remedy. `is_batched` tells of the older vmap."""
    said = f"{type(error).__name__}: {error}"
    if isinstance(error, RuleError):
        return
    kind = RuleError
    if any(sign in said for sign in _IN_PLACE):
        problem, fix = "changes a tensor in place that it must not change.", _OUT_OF_PLACE
    elif _UNBATCHED_TARGET in said or _lacks_room_for_batch(said):
        kind = Untraceable
        problem = "writes batched values in place into a tensor that is the same for the whole batch."
        fix = "Use the out-of-place op, or make that tensor from a batched one, as in `grad.new_zeros(x.shape)`."
        if definition.mutates and method is definition.forward:
            fix += " If it is an argument, map over that too."
    elif "vmap: " in said and "random operation" in said:
        problem = "draws random numbers under a vmap whose `randomness=` does not allow it."
        fix = (
            'Pass randomness="different" or "same" to vmap. In a derivative, use what forward drew and kept.'
        )
    elif "appears to not have been used in the graph" in said and method.name != "forward":
        problem = "asks autograd for a gradient that it has no graph for. Residuals lose their history."
        fix = "Build that graph in the derivative, with torchrules.vjp."
    elif "does not require grad and does not have a grad_fn" in said:
        problem = "asks autograd for a gradient, but has recorded no graph."
        fix = "Use torchrules.vjp. Outside torch.func, `with torch.enable_grad():` also serves: grad mode is off here."
    elif "Tensor.requires_grad_()" in said and not method.opaque:
        kind = Untraceable
        problem = "calls `requires_grad_()`, which torch does not allow under a torch.func transform."
        fix = (
            "Differentiate with torchrules.vjp. If the code inside that makes the call, use torch.autograd.grad "
            f"under enable_grad, and for torch.func decorate `{method.name}` with @torchrules.opaque."
        )
    elif "out=... arguments don't support automatic differentiation" in said and not transform_depth():
        problem = "passes `out=` to an op, which autograd cannot follow for a higher derivative."
        fix = "Use the op's result."
    elif "Tensor.retain_grad()" in said:
        problem = (
            "calls `retain_grad()` under torchrules.vjp or another transform, which torch does not allow."
        )
        fix = "End the rule at that tensor, so that it is an output, or run this part without the rule."
    elif "must override the setup_context" in said:
        name = name_of_refused(error) or "a Function"
        problem = (
            f"calls {name}, which has no `setup_context`, under torchrules.vjp or another transform, which torch "
            "does not allow. A module's backward hook is such a Function, and so is a reentrant checkpoint."
        )
        fix = "Wrap the Function with torchrules.from_function, and keep hooks and checkpoints outside the rule."
    elif "don't yet support saved tensor hooks" in said:
        problem = "uses a checkpoint or saved-tensor hooks under torchrules.vjp or another transform."
        fix = (
            "Torch does not allow that. Switch them off inside the rule. If the checkpoint is around the rule, "
            "differentiate with torchrules.grad or torchrules.vjp in place of torch.func."
        )
    elif "unsupported ScalarType BFloat16" in said:
        problem = "gives NumPy a bfloat16 tensor, such as autocast makes, and NumPy has no such dtype."
        fix = "Call `.float()` on it first, and cast the result back."
    elif _MIXED_PRECISION.search(said) and method in definition.derivatives:
        problem = f"mixes precisions in an op that autocast does not cast for: {error}"
        fix = "An input keeps its own dtype. Cast it, as in `x.to(grad.dtype)`."
    elif _SYMBOLIC.search(said) and type(error) is not RuntimeError and tracing():
        kind = Untraceable
        problem = f"does with a dynamic size or number what only a plain one allows: {error}"
        fix = "Call `int` or `float` on it first, which ties the graph to that value."
    elif "Cannot access data pointer" in said and method.opaque:
        problem, fix = f"failed under a transform of its own: {error}", _WITHOUT_A_TRANSFORM
    elif needs_values(error) and not method.opaque:
        kind = Untraceable
        problem = (
            "does something that this mode cannot follow, such as NumPy, a branch on a value, a boolean index, "
            "a size as a key or a sparse tensor."
        )
        fix = f"Decorate `{method.name}` with @torchrules.opaque, or use torch ops alone, with torch.where to choose."
        fix += "" if transform_depth() or tracing() else f" {_WITHOUT_A_TRANSFORM}"
    elif (
        type(error) in (RuntimeError, NotImplementedError)
        and (transform_depth() or tracing() or is_batched)
        and not method.opaque
    ):
        kind = Untraceable
        problem = f"failed under a transform or a tracer: {error}"
        fix = f"If it works in a plain call, decorate `{method.name}` with @torchrules.opaque"
        fix += ", or write both `vjp` and `jvp`." if method in definition.derivatives else "."
    else:
        return
    explained = kind(f"{definition.name}.{method.name} {problem}\n{fix}")
    raise explained.with_traceback(error.__traceback__) from error


def needs_values(error: Exception) -> bool:
    """Whether it says that a tensor has no values here."""
    said = f"{type(error).__name__}: {error}"
    return any(sign in said for sign in _UNTRACEABLE)


def _lacks_room_for_batch(said: str) -> bool:
    """Whether an op's target is too small by no more dimensions than vmaps have added."""
    shapes = _NO_ROOM.search(said)
    if shapes is None:
        return False
    target, needed = (re.findall(r"\d+", shape) for shape in shapes.groups())
    return (
        0 < len(needed) - len(target) <= len(open_vmaps()) and needed[len(needed) - len(target) :] == target
    )


def changed_in_place(
    definition: Definition, method: Method, path: str, is_buffer: bool, is_residual: bool, is_parameter: bool
) -> RuleError:
    declaration = "mutates" if method is definition.forward else "consumes" if is_residual else None
    name = re.split(r"[.\[]", path)[0]
    or_declare = f' If it is meant, declare `{declaration} = ("{name}",)`.' if declaration else ""
    if not declaration and name in (*definition.options, *definition.nondifferentiable):
        or_declare = (
            " State that a derivative updates belongs in a global, or in a Function given to from_function."
        )
    if is_parameter and declaration:
        or_declare = " " + CHANGE_PARAMETER_FIRST
    if name in definition.mutates and method is definition.forward and not (is_parameter and name != path):
        return definition.mistake(
            method, f"assigns to `{path}.data`, which `mutates` does not cover.", "Use `copy_`."
        )
    if is_buffer:
        return definition.mistake(
            method,
            f"changed the buffer `{path}` in place, so its derivative would see another module.",
            "Put that module in eval mode, or for a batch norm set track_running_stats=False." + or_declare,
        )
    return definition.mistake(
        method, f"changed `{path}` in place, which other code still needs.", _OUT_OF_PLACE + or_declare
    )


def one_step_ahead(definition: Definition, method: Method, what: str) -> RuleError:
    return definition.error(
        method,
        f"differentiates code that uses and updates {what}, which forward has updated already, "
        "so it would differentiate the next step.",
        "Update that state outside the rule, or apply the rule to the module in eval mode.",
    )
