"""Read from an autograd graph whether it is linear in its leaves."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from torchrules._words import word_set

#: Linear in all their arguments together. A constant among those arguments is an offset.
_LINEAR = word_set("""
    AccumulateGrad Add Alias AsStrided AsStridedScatter BlockDiag Cat ChannelShuffle Chunk Clone Coalesce Col2Im
    Complex Conj ConjPhysical ConstantPadNd CopyBackwards Cumsum Deg2Rad DiagEmbed Diagonal DiagonalScatter
    Expand FftC2C FftC2R FftR2C Fill Flip Gather Im2Col Index IndexAdd IndexCopy IndexFill IndexPut
    IndexPutImpl IndexSelect MaskedFill MaskedScatter MaskedSelect MaxUnpool2D MaxUnpool3D Mean NarrowCopy Neg
    NegView Permute PixelShuffle PixelUnshuffle Put Rad2Deg Repeat ReshapeAlias ReshapeCopy Roll Rot90 Rsub
    Scatter ScatterAdd Select SelectScatter Slice SliceScatter SparseSum Split SplitWithSizes Squeeze Stack Sub
    Sum T Take ToCopy ToDense ToSparse Trace Transpose Tril Triu Unbind Unfold UnsafeIndex UnsafeIndexPut
    UnsafeSplit UnsafeSplitWithSizes UnsafeView Unsqueeze View ViewAsComplex ViewAsReal Where Zero
""")
_LINEAR_FAMILIES = ("AdaptiveAvgPool", "AvgPool", "ReflectionPad", "ReplicationPad", "Upsample")
#: These may hold their offset as a Python number, which is no edge of the graph.
_NUMBER_OFFSETS = word_set("""
    AddBackward1 SubBackward1 RsubBackward1 ConstantPadNdBackward0 FillBackward0 FillBackward2 IndexFillBackward0
    MaskedFillBackward0 ScatterBackward1
""")
#: Products: linear in any one factor.
_PRODUCTS = word_set("Bmm Dot LinalgCross Mm Mul Mv Trilinear Vdot")
#: A product and a term to add: the positions of the factors.
_PRODUCT_PLUS = {
    **dict.fromkeys(("Addbmm", "Addcmul", "Addmm", "Addmv", "Addr", "Baddbmm", "SparseAddmm"), (1, 2)),
    **dict.fromkeys(("Convolution", "Linear"), (0, 1)),
}
#: Linear in the argument at this position alone.
_LINEAR_IN = {
    **dict.fromkeys(("CholeskySolve", "GridSampler2D", "GridSampler3D", "Ldexp", "TriangularSolve"), 0),
    **dict.fromkeys(("NllLoss", "NllLoss2D", "SpecialXlog1Py", "Xlogy"), 0),
    **dict.fromkeys(("LinalgLuSolve", "LinalgSolveEx", "LinalgSolveTriangular"), 1),
}
#: Linear in the first two arguments, and not in the third.
_LINEAR_IN_TWO = word_set("Addcdiv Lerp")
#: Linear, and transposed by autograd, or not, by settings that the graph does not show.
_UNREADABLE = word_set("CopySlices Embedding EmbeddingBag IndexReduce ScatterReduce SegmentReduce")


@dataclass
class Linearity:
    """What the graph of a map shows, and what is left to check on values."""

    #: The first op found that is not linear.
    nonlinear_op: str | None = None
    #: Something is added, which must prove to be zero.
    has_offset: bool = False
    #: Some op can be judged only by its values.
    needs_probe: bool = False


def read_graph(outputs: Iterable[Tensor]) -> Linearity:
    linearity = Linearity()
    # Visited nodes stay in this list, root first, so that a deep graph is not freed by recursion.
    nodes: list[Any] = list({output.grad_fn for output in outputs} - {None})
    seen = set(nodes)
    for node in nodes:
        edges = [edge for edge, _ in node.next_functions]
        _judge(node, [at for at, edge in enumerate(edges) if edge is not None], len(edges), linearity)
        for edge in edges:
            if edge is not None and edge not in seen:
                seen.add(edge)
                nodes.append(edge)
    return linearity


@functools.lru_cache(maxsize=1024)
def _names_of(node_name: str) -> tuple[str, str]:
    """The node's name and its op's, such as `MulBackward0` and `Mul`."""
    name = node_name.rpartition("::")[2]
    return name, re.sub(r"Backward\d+(_copy)?$", "", name)


def _judge(node: Any, live: list[int], edge_count: int, linearity: Linearity) -> None:
    name, op = _names_of(node.name())
    if isinstance(node, BackwardCFunction) or op in _UNREADABLE:
        linearity.needs_probe = True
        return
    adds = op in _LINEAR or op in _PRODUCT_PLUS or op in _LINEAR_IN_TWO
    linearity.has_offset |= name in _NUMBER_OFFSETS or (adds and len(live) < edge_count)
    if op in _PRODUCTS:
        linear = len(live) == 1
    elif op in _PRODUCT_PLUS:
        linear = not set(_PRODUCT_PLUS[op]) <= set(live)
    elif op in _LINEAR_IN:
        linear = live == [_LINEAR_IN[op]]
    elif op in _LINEAR_IN_TWO:
        linear = 2 not in live
    elif name in ("DivBackward0", "DivBackward1") or op.endswith(("Backward", "BackwardData")):
        # The latter are torch's own backward kernels, linear in the gradient they are given.
        linear = live == [0]
    else:
        linear = op in _LINEAR or op.startswith(_LINEAR_FAMILIES)
    if not linear and linearity.nonlinear_op is None:
        linearity.nonlinear_op = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", op).lower()
