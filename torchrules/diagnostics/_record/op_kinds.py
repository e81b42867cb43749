"""What the tracer must know about ops by name. Whether an op cuts the graph is observed, never listed."""

from typing import Any

from torchrules._words import word_set

#: Ops that tell nothing of a tensor's values, or are followed elsewhere.
IGNORED = word_set("""
    shape dtype device ndim layout is_leaf is_cuda is_cpu is_meta is_sparse is_nested is_quantized is_mps
    is_xpu is_mkldnn grad_fn requires_grad retains_grad output_nr names _version _base _backward_hooks size dim
    numel nelement ndimension stride element_size storage_offset data_ptr is_contiguous is_floating_point
    is_complex is_inference get_device __len__ __hash__ __dir__ _set_grad_enabled
    backward autograd.grad _record_function_enter_new _record_function_exit _parse_to retain_grad
    _has_compatible_shallow_copy_type _make_dual _unpack_dual
""")
#: Ops that give a tensor's values as text.
PRINTS = word_set("__repr__ __format__")
#: Collectives that fill their first argument with their second, from every rank.
GATHERS = word_set(
    "all_gather all_gather_into_tensor all_gather_single all_to_all all_to_all_single reduce_scatter_tensor"
)
#: Ops that use only the shape or type of their first operand.
SHAPED_LIKE_FIRST = word_set("""
    zeros_like ones_like empty_like full_like rand_like randn_like randint_like
    new new_zeros new_ones new_empty new_full new_tensor
""")
#: Ops that use only the shape or type of their later operands.
SHAPED_LIKE_OTHERS = word_set("to type_as view_as expand_as reshape_as")
#: Ops that take a tensor's values out of torch.
ESCAPES = word_set("item tolist numpy __array__ __float__ __int__ __complex__ __dlpack__ __reduce_ex__")
#: Ops by which a script can branch on a tensor's value.
DECISIONS = word_set("__bool__ __index__ __int__ item tolist nonzero unique")
#: Ops whose result shares its operand's memory, without being a view of it.
ALIASES = word_set("data detach")
#: Ops in place that do not read the old values.
OVERWRITES = word_set("copy_ data= set_ zero_ fill_ normal_ uniform_")
IN_PLACE_OPERATORS = word_set(
    "__setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ipow__ __ior__ __iand__"
)
ADDS = word_set("add sub rsub subtract __add__ __radd__ __sub__ __rsub__")
JOINS = word_set("stack cat")
#: Ops that put the terms of a loss together, and ops that weight or reduce one term.
SUMS = JOINS | ADDS | word_set("add_ __iadd__ sub_ __isub__ lerp")
SCALINGS = word_set("""
    mul mul_ div div_ neg mean sum to float double squeeze unsqueeze view reshape flatten clone matmul dot inner
""")
#: Ops that turn finite numbers into others only by overflow, and so are measured only in thorough passes.
TAME = word_set("""
    linear conv1d conv2d conv3d matmul mm bmm einsum embedding add add_ sub rsub __rsub__ mul mul_ neg sum
    relu relu_ gelu silu tanh sigmoid leaky_relu dropout layer_norm max_pool2d avg_pool2d abs
    view reshape flatten transpose permute t T mT contiguous squeeze unsqueeze expand cat stack chunk split
    unbind clone square mean mse_loss l1_loss __getitem__ to float data detach
""")
#: The graph nodes of such ops.
TAME_NODES = word_set("""
    AccumulateGrad Addmm Mm Bmm Convolution Embedding Add Sub Rsub Mul Neg Sum Mean Relu Gelu Silu Tanh Sigmoid
    LeakyRelu NativeLayerNorm View UnsafeView ReshapeAlias Transpose Permute T Clone Squeeze Unsqueeze Expand
    Cat Stack Split Unbind Select Slice ToCopy MaxPool2DWithIndices AvgPool2D Abs NllLoss MseLoss LogSoftmax
""")
#: Ops that can make a NaN, and so are followed on plain data too.
RISKY = word_set(
    "div div_ true_divide __rdiv__ __rtruediv__ log log2 log10 log1p sqrt rsqrt pow exp std acos asin"
)

_known: dict[Any, str] = {}


def name_of(func: Any) -> str:
    """The name of an op, such as `add`. Reading the attribute `data` is `data`, and setting it is `data=`."""
    name = _known.get(func)
    if name is None:
        name = str(getattr(func, "__name__", func))
        if name in ("__get__", "__set__", "__delete__"):
            name = getattr(func.__self__, "__name__", "property") + ("" if name == "__get__" else "=")
        elif name == "grad":
            name = "autograd.grad"
        name = name.removesuffix(".default")
        if len(_known) < 10_000:
            _known[func] = name
    return name


def node_kind(node_name: str) -> str:
    """The op that a graph node is named after, such as `Pow` for `PowBackward0`."""
    return node_name.rpartition("::")[2].partition("Backward")[0]


def whose_values_matter(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments of an op, without those that give only a shape or a type."""
    if name in SHAPED_LIKE_FIRST:
        return args[1:]
    return args[:1] if name in SHAPED_LIKE_OTHERS else args
