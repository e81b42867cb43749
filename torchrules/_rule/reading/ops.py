"""The one table of torch's ops, for the proof that a method is closed and for the watcher of one that is not."""

import contextlib
import enum
import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules._rule.reading.slots import Meta
from torchrules._signatures import signature
from torchrules._structures.dtypes import is_inexact
from torchrules._torch import dispatcher, functorch, op_schemas
from torchrules._words import word_set


class OpKind(enum.Enum):
    #: Computes tensors from its operands, and does nothing else.
    PLAIN = enum.auto()
    #: Reads no value of any operand.
    METADATA = enum.auto()
    #: Copies values out into Python numbers.
    NUMBERS = enum.auto()
    #: Hands out the operand's memory, where torch does not count changes.
    MEMORY = enum.auto()
    #: Hands out the address of that memory.
    ADDRESS = enum.auto()
    #: Reads or drives autograd.
    AUTOGRAD = enum.auto()
    RANDOM = enum.auto()
    #: May do any of those things inside.
    UNKNOWN = enum.auto()


ESCAPES = (OpKind.NUMBERS, OpKind.MEMORY, OpKind.ADDRESS)

#: These update the state that follows their first operand, and torch does not count that as a change.
WRITES_UNCOUNTED = word_set("fused_moving_avg_obs_fake_quant _fused_moving_avg_obs_fq_helper")
#: What torch's registry does not tell.
_LISTED = {
    OpKind.METADATA: """
        shape size dim ndim ndimension numel nelement __len__ dtype device layout stride storage_offset itemsize
        element_size nbytes names get_device result_type is_same_size is_contiguous is_complex is_floating_point
        is_conj is_neg is_signed is_inference is_cuda is_cpu is_meta is_sparse is_nested is_quantized is_mps is_xpu
        _version _base _is_zerotensor _set_grad_enabled __repr__ __format__ __hash__
    """,
    OpKind.PLAIN: """
        T H float double half bfloat16 bool int long short char byte cfloat cdouble cpu cuda type new_tensor
        tensor as_tensor broadcast_shapes normalize interpolate cross_entropy softmin softsign tanhshrink
    """,
    OpKind.NUMBERS: "item tolist __float__ __complex__ _local_scalar_dense",
    OpKind.MEMORY: "numpy __array__ __dlpack__ data",
    OpKind.ADDRESS: "data_ptr const_data_ptr untyped_storage storage __cuda_array_interface__ __reduce_ex__",
    OpKind.AUTOGRAD: "requires_grad requires_grad= requires_grad_ grad grad= grad_fn is_leaf backward detach_ data=",
    OpKind.UNKNOWN: " ".join(WRITES_UNCOUNTED),
    OpKind.RANDOM: """
        fractional_max_pool2d fractional_max_pool3d dropout1d dropout2d dropout3d gumbel_softmax
    """,
}
_KINDS = {name: kind for kind, names in _LISTED.items() for name in word_set(names)}

#: These keep the history of every tensor that they are given, since none has a parameter that takes a number.
SMOOTH = word_set("""
    abs acos asin atan atan2 cos cosh sin sinh tan tanh exp expm1 log log1p sqrt rsqrt square reciprocal neg sign
    sigmoid erf erfc relu mul div pow where maximum minimum sum mean prod cumsum amax amin logsumexp softmax
    log_softmax matmul mm bmm mv dot outer einsum conj real imag T mT mH t transpose permute flip roll reshape
    flatten squeeze unsqueeze expand expand_as view_as sum_to_size cat stack split unbind gather diag diag_embed
    diagonal tril triu clone contiguous to type_as float double zeros_like ones_like new_zeros new_ones eye
""")
PIECEWISE_CONSTANT = word_set("sign round floor ceil trunc fix heaviside")
#: The same for every finite cotangent, so they do not make a derivative nonlinear.
TESTS_FINITENESS = word_set("isnan isinf isfinite")
#: Under two vmaps, torch may solve with the wrong matrix's factors.
WRONG_IN_BATCHES = word_set("linalg_solve linalg_solve_ex linalg_tensorsolve linalg_lu_solve lu_solve")
#: Those, and the ops whose tangent, or its derivative, torch gets wrong.
UNRELIABLE = WRONG_IN_BATCHES | word_set("""
    cholesky_inverse triangular_solve cumprod scatter_reduce scatter_reduce_
    det linalg_det logdet slogdet linalg_slogdet
""")
#: Torch drops the imaginary part of their tangent, where that comes from a real operand.
POWERS = word_set("pow pow_ __pow__ __rpow__ __ipow__")
NORMS = word_set("layer_norm batch_norm instance_norm")
CASTS = word_set("to type type_as float double half bfloat16")

_READS_FIRST = word_set("to type_as expand_as view_as reshape_as")
_READS_REST = word_set("""
    new new_tensor new_full new_empty new_empty_strided new_zeros new_ones
    full_like empty_like zeros_like ones_like rand_like randn_like randint_like
""")

#: The functions that `op_of` has found to only compute tensors or read their metadata. A watcher looks here first.
ROUTINE: set[Any] = set()
_META = torch.device("meta")
#: For each form of call that has been tried, the positions of the tensors that it takes as numbers.
_NUMBERS: dict[Any, list[int]] = {}


class Op(NamedTuple):
    #: An attribute's own name when it is read, and with `=` after it when it is assigned.
    name: str
    kind: OpKind

    def operands(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors on whose values the result depends."""
        if self.kind is OpKind.METADATA or self.name in ("requires_grad", "grad_fn", "is_leaf"):
            return []
        if self.name in _READS_FIRST:
            return tensors_in(args[:1])
        if self.name in _READS_REST:
            return tensors_in([*args[1:], *(value for key, value in kwargs.items() if key != "input")])
        return tensors_in([*args, *kwargs.values()])

    def runs_engine(self, args: Sequence[Any]) -> bool:
        """Whether it is a backward pass. With one argument, `grad` is the attribute."""
        return self.name == "backward" or (self.name == "grad" and len(args) > 1)

    @property
    def updates(self) -> bool:
        """Whether it computes each element of its first operand from the old one, as `mul_` does."""
        packet = (
            op_schemas.aten_packet(self.name) if self.name.endswith("_") and self.name != "copy_" else None
        )
        return packet is not None and op_schemas.is_pointwise(packet)

    @property
    def makes_dual(self) -> bool:
        return self.name.endswith("make_dual")


@functools.lru_cache(maxsize=4096)
def kind_of(name: str) -> OpKind:
    """The kind of torch's function, or the tensor's method or attribute, of this name."""
    if name in _KINDS:
        return _KINDS[name]
    if name.startswith("__") and hasattr(Tensor, name):
        return OpKind.PLAIN
    packet = op_schemas.aten_packet(name)
    if packet is None or not op_schemas.has_tensors(packet):
        return OpKind.UNKNOWN
    return OpKind.RANDOM if op_schemas.may_draw(packet) else OpKind.PLAIN


@functools.lru_cache(maxsize=4096)
def op_of(func: Any) -> Op:
    """The op that a torch function mode is given as `func`."""
    name = getattr(op_schemas.packet_of(func), "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "fget", func.__self__)
        name = getattr(attribute, "__name__", "") + "=" * (name == "__set__")
    home = getattr(func, "__module__", None) or "torch"
    is_torchs = home.partition(".")[0] == "torch" and not home.startswith("torch.distributed")
    if not is_torchs or (op_schemas.is_operator(func) and not op_schemas.is_aten(func)):
        return Op(name, OpKind.UNKNOWN)
    if kind_of(name) in (OpKind.PLAIN, OpKind.METADATA) and name not in UNRELIABLE:
        ROUTINE.add(func)
    return Op(name, kind_of(name))


def norm_arguments(op: Op, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name, if the op normalises its input by that input's own statistics. Otherwise none."""
    if op.name not in NORMS:
        return {}
    if inspect.isfunction(func):
        defaults = {name: each.default for name, each in signature(func).parameters.items()}
    else:
        defaults = {
            each.name: each.default for each in op_schemas.signatures(op_schemas.aten_packet(op.name))[0]
        }
    given = {**defaults, **dict(zip(defaults, args)), **kwargs}
    return given if given.get("training", given.get("use_input_stats", True)) else {}


def taken_as_numbers(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The floating-point tensors that this call turns into numbers, as `torch.add` does its `alpha`."""
    given = [*args, *kwargs.values()]
    if not any(isinstance(value, Tensor) and value.dim() == 0 and is_inexact(value) for value in given):
        return []
    # The trial must not touch a real tensor, even one in a list.
    form = tuple(
        Meta(v.shape, v.dtype, _META) if isinstance(v, Tensor) else None if tensors_in([v]) else v
        for v in given
    )
    key = (
        func,
        tuple(kwargs),
        tuple(type(v) if type(v) is not Meta else (len(v.shape), v.dtype) for v in form),
    )
    if key not in _NUMBERS:
        _NUMBERS[key] = _find_numbers(func, form, tuple(kwargs))
    return [given[at] for at in _NUMBERS[key] if is_inexact(given[at])]


def _find_numbers(func: Any, form: Sequence[Any], keywords: tuple[str, ...]) -> list[int]:
    """Make the call on meta tensors, and see which of them reach `item`."""
    found: list[int] = []

    def handle(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not dispatcher.reads_a_number(op):
            return op(*args, **kwargs)
        found.extend(at for at, value in enumerate(blanks) if value is args[0])
        return 1

    # An op that has no meta kernel has read its numbers by the time that it fails.
    with functorch.Outside(), dispatcher.composites_whole(), contextlib.suppress(Exception):
        blanks = [value.zeros() if type(value) is Meta else value for value in form]
        count = len(blanks) - len(keywords)
        with dispatcher.Dispatched(handle):
            func(*blanks[:count], **dict(zip(keywords, blanks[count:])))
    return found


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += tensors_in(value)
    return found
