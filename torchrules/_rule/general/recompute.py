"""With `recompute = True`, the derivatives of the residuals, from running `forward` again under autograd."""

from collections.abc import Sequence

from torch import Tensor

from torchrules._rule.general.forward import arguments_of, split
from torchrules._rule.general.invoke import invoke
from torchrules._rule.general.written import spread_saved
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.primitives.transpose import pull_back
from torchrules._rule.record import Record
from torchrules._structures.dtypes import is_inexact


def vjp(call: Record, saved: Sequence[Tensor], cotangents: Seeds, needs: Sequence[bool]) -> Seeds:
    inputs, _ = spread_saved(call, saved)

    def residuals(variables: Seeds, level: object) -> Seeds:
        forward = call.definition.forward
        point = [constant if variable is None else variable for constant, variable in zip(inputs, variables)]
        returned = invoke(call, forward, *arguments_of(call, point))
        return split(call, returned, forward)[0][call.output_count :]

    return pull_back(
        residuals, [tensor if need else None for tensor, need in zip(inputs, needs)], cotangents
    )[0]


def jvp(call: Record, saved: Sequence[Tensor], tangents: Seeds) -> Seeds:
    needs = [tangent is not None for tangent in tangents]
    zeros = [meta.zeros() if is_inexact(meta) else None for meta in call.result_metas[call.output_count :]]
    found, _ = pull_back(lambda cotangents, level: vjp(call, saved, cotangents, needs), zeros, tangents)
    return [zero if tangent is None else tangent for zero, tangent in zip(zeros, found)]
