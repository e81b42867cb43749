"""Ops whose tangents, higher derivatives or nested batches torch gets wrong, though its plain backward is right."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule import autocast
from torchrules._rule.primitives.active_override import is_overridden
from torchrules._rule.primitives.deferred import refuse_if_any
from torchrules._rule.reading.ops import NORMS, WRONG_IN_BATCHES, Op, norm_arguments
from torchrules._rule.watching.run import MethodRun
from torchrules._torch.eager import tangent_levels
from torchrules._torch.functorch import is_batched_anywhere
from torchrules._torch.probes import unobserved
from torchrules._torch.sharding import sharding_of
from torchrules._words import word_set

#: Torch's tangents of these cannot be differentiated.
TANGENTS_WITHOUT_HISTORY = word_set("linalg_householder_product orgqr native_layer_norm native_batch_norm")


def reliably(run: MethodRun, op: Op, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call one of the `UNRELIABLE` ops: where it could be wrong, by way of others."""
    operands = op.operands(args, kwargs)
    is_at_risk = any(map(tangent_levels, operands)) or (
        op.name in WRONG_IN_BATCHES and any(map(is_batched_anywhere, operands))
    )
    if not is_at_risk or "out" in kwargs or is_overridden(func):
        return func(*args, **kwargs)
    if op.name in _EQUIVALENTS:
        with unobserved():  # An override of one of these steps must not meet it.
            result = autocast.under((), _EQUIVALENTS[op.name])(*args, **kwargs)
            if op.name not in ("det", "linalg_det"):
                return result
            return refuse_if_any("determinant", result == 0, functools.partial(_singular, run), [result])[0]
    if any(type(each) is str and each == "prod" for each in (*args, *kwargs.values())):
        raise run.call.definition.error(
            run.method,
            f"meets `{op.name}` by product in forward mode, where torch gets its tangent wrong.",
            "Use reverse mode and write `vjp`, or sum logarithms.",
        )
    return func(*args, **kwargs)


def power(op: Op, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """One of the `POWERS`. If it is complex, a real operand that has a tangent is cast first."""
    given = (*args, *kwargs.values())
    pair: list[Any] = [value for value in given if isinstance(value, Tensor | complex)][:2]
    with unobserved():
        if len(pair) == 2 and (dtype := torch.result_type(*pair)).is_complex:
            is_in_place = op.name in ("pow_", "__ipow__")

            def cast(value: Any) -> Any:
                is_dual = isinstance(value, Tensor) and not value.is_complex() and tangent_levels(value)
                return value.to(dtype) if is_dual and not (is_in_place and value is args[0]) else value

            args, kwargs = tuple(map(cast, args)), {key: cast(each) for key, each in kwargs.items()}
    return func(*args, **kwargs)


def _singular(run: MethodRun) -> RuleError:
    return run.call.definition.error(
        run.method,
        "meets `det` of a singular matrix in forward mode, where torch gets its tangent wrong.",
        "Use reverse mode and write `vjp`.",
    )


def _cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    identity = torch.eye(input.shape[-1], dtype=input.dtype, device=input.device)
    inverse: Tensor = torch.linalg.solve_triangular(input, identity, upper=upper)
    return inverse @ inverse.mH if upper else inverse.mH @ inverse


def _triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    solution = torch.linalg.solve_triangular(
        A.mT if transpose else A, input, upper=upper != transpose, unitriangular=unitriangular
    )
    return torch.return_types.triangular_solve((solution, A.expand(*solution.shape[:-1], -1).clone()))


def _cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """By doubling. Torch's formula divides, and its way round a zero serves only the first order."""
    result: Tensor = torch.atleast_1d(input.to(dtype or input.dtype, copy=True)).movedim(dim, 0)
    step = 1
    while step < len(result):
        result, step = torch.cat([result[:step], result[step:] * result[:-step]]), 2 * step
    return result.movedim(0, dim).reshape(input.shape).contiguous()


def _lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return _lu_solve(LU, pivots, B.mH, adjoint=not adjoint).mH.resolve_conj()
    (permutation, lower, upper), solve = torch.lu_unpack(LU, pivots), torch.linalg.solve_triangular
    if adjoint:
        return _permuted(permutation, solve(lower.mH, solve(upper.mH, B, upper=False), upper=True))
    return solve(upper, solve(lower, _permuted(permutation.mT, B), upper=False), upper=True)  # type: ignore[no-any-return]


def _permuted(permutation: Tensor, rows: Tensor) -> Tensor:
    """Their product. Compiled forward mode cannot multiply by a matrix that has no tangent."""
    rows, order = torch.broadcast_tensors(rows, permutation.real.argmax(-1, keepdim=True))
    return rows.gather(-2, order)


def _solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    is_vector = B.dim() == 1 or B.shape == A.shape[:-1]
    LU, pivots, info = torch.linalg.lu_factor_ex(A, check_errors=check_errors)
    solution = _lu_solve(LU, pivots, B[..., None] if is_vector else B, left=left)
    return torch.return_types.linalg_solve_ex((solution[..., 0] if is_vector else solution, info))  # type: ignore[attr-defined]


def _solve(A: Tensor, B: Tensor, *, left: bool = True) -> Any:
    return _solve_ex(A, B, left=left, check_errors=True)[0]


def _tensorsolve(A: Tensor, B: Tensor, dims: Sequence[int] | None = None) -> Any:
    A = A.movedim(tuple(dims), tuple(range(-len(dims), 0))) if dims else A
    return _solve(A.reshape(B.numel(), -1), B.flatten()).view(A.shape[B.dim() :])


def _factors_of_det(A: Tensor) -> tuple[Tensor, Tensor]:
    """The sign of the permutation in its LU factorisation, and the diagonal."""
    LU, pivots, _ = torch.linalg.lu_factor_ex(A)
    swaps = (pivots != torch.arange(1, A.shape[-1] + 1, device=A.device)).sum(-1)
    return 1 - 2 * (swaps % 2), LU.diagonal(dim1=-2, dim2=-1)


def _det(A: Tensor) -> Tensor:
    sign, diagonal = _factors_of_det(A)
    return sign * diagonal.prod(-1)


def _slogdet(A: Tensor) -> Any:
    sign, diagonal = _factors_of_det(A)
    return torch.return_types.slogdet((sign * diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1)))


def _logdet(input: Tensor) -> Any:
    sign, magnitude = _slogdet(input)
    return magnitude + sign.log()


_EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "linalg_solve": _solve,
    "linalg_solve_ex": _solve_ex,
    "linalg_tensorsolve": _tensorsolve,
    "linalg_lu_solve": _lu_solve,
    "lu_solve": lambda input, LU_data, LU_pivots: _lu_solve(LU_data, LU_pivots, input),
    "linalg_det": _det,
    "det": lambda input: _det(input),
    "linalg_slogdet": _slogdet,
    "slogdet": lambda input: _slogdet(input),
    "logdet": _logdet,
    "cholesky_inverse": _cholesky_inverse,
    "triangular_solve": _triangular_solve,
    "cumprod": _cumprod,
}


def right_to_any_order(op: Op, func: Callable[..., Any]) -> Callable[..., Any]:
    """The op, for a derivative that is differentiated in turn."""
    if op.name in NORMS and not is_overridden(func):
        return functools.partial(_normalize, op, func)
    return _weight_norm if op.name == "_weight_norm" else func


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    with unobserved():
        wide = v.to(torch.promote_types(v.dtype, torch.float32))
        return (wide * (g / torch.norm_except_dim(wide, 2, dim))).to(v.dtype)


def _normalize(op: Op, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A normalisation by the input's own statistics, in elementary ops."""
    # This checks the arguments, updates the running statistics and picks the dtype.
    like = func(*args, **kwargs)
    given = norm_arguments(op, func, args, kwargs)
    if not given or like.layout is not torch.strided or like.is_nested or sharding_of(like):
        return like
    x, weight, bias = given["input"], given["weight"], given["bias"]
    if op.name == "layer_norm":
        dims, shape = list(range(-len(given["normalized_shape"]), 0)), given["normalized_shape"]
    else:
        dims, shape = [0] * (op.name == "batch_norm") + list(range(2, x.dim())), [-1] + [1] * (x.dim() - 2)
    with unobserved():  # An override of one of these steps must not meet it.
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        centred = x - x.mean(dims, keepdim=True)
        out: Tensor = centred * (centred.square().mean(dims, keepdim=True) + given["eps"]).rsqrt()
        out = out if weight is None else out * weight.view(shape)
        out = (out if bias is None else out + bias.view(shape)).to(like.dtype)
        return out.contiguous() if like.is_contiguous() else out
