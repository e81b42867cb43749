"""Forward mode for a Function that has no `jvp`: the transpose of its backward."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives import transpose
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.reading.slots import Meta


def transposed_backward(
    name: str,
    backward: Callable[[Seeds], Seeds],
    inputs: Sequence[Meta],
    outputs: Sequence[Meta | None],
    tangents: Seeds,
) -> Seeds:
    """The tangent of each output. In `outputs`, a constant is `None`."""

    def refusal(why: str) -> RuleError:
        return RuleError(
            f"{name}.backward must be linear in its gradients for forward mode to be "
            f"derived from it, but {why}.\nGive the Function a `jvp`, or keep it out of forward mode."
        )

    def dense(values: Seeds) -> list[Tensor]:
        return [meta.zeros() if value is None else value for value, meta in zip(values, inputs)]

    def pull(cotangents: Seeds) -> Seeds:
        return dense(backward(cotangents))

    if not (transpose.real_size(outputs) and transpose.real_size(inputs)):
        return [meta and meta.zeros() for meta in outputs]
    try:
        found, _ = transpose.transpose(lambda seeds, level: pull(seeds), outputs, tangents, refusal)
        return transpose.probed(pull, outputs, tangents, found, refusal)
    except (RuleError, RuntimeError, TypeError) as error:  # Autograd cannot follow it, as through NumPy.
        if transpose.real_size(outputs) * transpose.real_size(inputs) > transpose.MATRIX_LIMIT:
            raise refusal(f"that cannot be shown for inputs this large ({error})") from error
    with torch.no_grad():
        matrix = transpose.matrix_of(pull, outputs, transpose.matrix_meta(outputs, inputs).dtype, refusal)
    return transpose.times(matrix, tangents, inputs, outputs)
