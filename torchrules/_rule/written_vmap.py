"""Run the `vmap` that a user wrote, which stands for `forward` on a batch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchrules._rule.forward import examine, invoke
from torchrules._rule.reading.slots import Slot, describe
from torchrules._rule.record import Outcome, Record
from torchrules._torch import functorch


def run_written_vmap(call: Record, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Outcome] | None:
    """The results of the written `vmap`; or `None` if it cannot serve."""
    definition, method = call.definition, call.definition.methods["vmap"]
    if not functorch.depth() or call.defers_forward or (definition.residuals and call.differentiated):
        return None  # Only `forward` gives residuals.
    if call.writable:
        return None  # Only `forward` is known to return the inputs that it changes.
    if (method.opaque or definition.forward.opaque) and (call.traced or functorch.depth() > 1):
        return None  # It may need plain tensors.
    level = functorch.innermost().level()
    bare, dims = zip(*(functorch.unbatch(tensor, level) for tensor in inputs))
    split_at = call.input_slots[-1].stop
    if all(dim is None for dim in dims) or any(dim is not None for dim in dims[split_at:]):
        return None  # `in_dims` has no place for a batched option.
    in_dims = [slot.build_seed(dims) for slot in call.input_slots]
    if definition.packed_input:
        in_dims = [*in_dims[:-1], *in_dims[-1]]
    layer = functorch.step_out()
    try:
        run, returned = invoke(call, method, bare, tuple(in_dims))
        if type(returned) is not tuple or len(returned) != 2:
            raise definition.mistake(
                method, f"returned {describe(returned)}.", "Return the pair (out, out_dims)."
            )
        results, outcome = examine(run, returned[0])
    finally:
        functorch.step_in(layer)
    outputs = results[: outcome.out.stop]
    out_dims = _out_dims(outcome.out, returned[1])
    size = next(tensor.shape[dim] for tensor, dim in zip(bare, dims) if dim is not None)
    if len(out_dims) != len(outputs) or not all(
        _is_batch_dim(o, dim, size) for o, dim in zip(outputs, out_dims)
    ):
        raise definition.mistake(
            method,
            f"returned out_dims={returned[1]!r} for outputs of shape {[tuple(o.shape) for o in outputs]}.",
            f"For each output give the dimension that holds the batch of {size}, or None.",
        )
    wrapped = [
        o if dim is None else functorch.batch(o, dim % o.dim(), level) for o, dim in zip(outputs, out_dims)
    ]
    if outcome.effects.side_doors and call.differentiated:
        return None  # What it left there is the whole batch's.
    return [*wrapped, *results[len(results) - outcome.has_ticket :]], outcome._replace(
        residuals=(), kept_inputs=()
    )


def _out_dims(slot: Slot, given: Any) -> list[Any]:
    if isinstance(given, dict):
        given = list(given.values())
    if not isinstance(given, (tuple, list)):
        return [given] * len(slot.indices)
    if slot.kind == "tuple" and len(given) == len(slot.rest):
        return [dim for part, dims in zip(slot.rest, given) for dim in _out_dims(part, dims)]
    return list(given)


def _is_batch_dim(tensor: Tensor, dim: Any, size: int) -> bool:
    return dim is None or (
        isinstance(dim, int) and -tensor.dim() <= dim < tensor.dim() and tensor.shape[dim] == size
    )
