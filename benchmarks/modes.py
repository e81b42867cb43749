"""Eight everyday derivatives in sixteen modes: as Rules, and in the three ways that raw PyTorch offers."""

import collections
import contextlib
import io
import logging
import warnings

import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from benchmarks.everyday import CASES, WAYS


def backward(loss, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    value = loss(*leaves)
    return value, torch.autograd.grad(value, leaves)


def double_backward(loss, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    first = torch.autograd.grad(loss(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(first, leaves, [x.cos() for x in inputs])


def dual(loss, inputs):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(loss(*(forward_ad.make_dual(x, x.cos()) for x in inputs))))


def over_examples(f):
    return lambda x, *shared: func.vmap(lambda x: f(x, *shared))(torch.stack([x, 0.9 * x]))


def compiled(f):
    return torch.compile(f, backend="aot_eager", fullgraph=True)


def exported(loss, inputs):
    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return loss(*inputs)

    return torch.export.export(Model(), tuple((0.9 * x).requires_grad_() for x in inputs)).module()


def every(inputs):
    return tuple(range(len(inputs)))


MODES = {
    "backward": backward,
    "double backward": double_backward,
    "forward_ad": dual,
    "grad": lambda loss, x: func.grad(loss, every(x))(*x),
    "jvp": lambda loss, x: func.jvp(loss, x, x),
    "vmap": lambda loss, x: over_examples(loss)(*x),
    "vmap(grad)": lambda loss, x: over_examples(func.grad(loss, every(x)))(*x),
    "grad(vmap)": lambda loss, x: func.grad(lambda *x: over_examples(loss)(*x).sum(), every(x))(*x),
    "jacrev": lambda loss, x: func.jacrev(loss, every(x))(*x),
    "jacfwd": lambda loss, x: func.jacfwd(loss, every(x))(*x),
    "hessian": lambda loss, x: func.hessian(loss, every(x))(*x),
    "jacfwd(jacfwd)": lambda loss, x: func.jacfwd(func.jacfwd(loss, every(x)), every(x))(*x),
    "checkpoint": lambda loss, x: backward(lambda *x: checkpoint(loss, *x, use_reentrant=False), x),
    "compile": lambda loss, x: backward(compiled(loss), x),
    "compile(vmap(grad))": lambda loss, x: compiled(over_examples(func.grad(loss, every(x))))(*x),
    "export, then train": lambda loss, x: backward(exported(loss, x), x),
}
#: The reference is never compiled.
UNCOMPILED = {"compile": "backward", "compile(vmap(grad))": "vmap(grad)", "export, then train": "backward"}


def flat(tree):
    return (
        tree.detach().flatten()
        if isinstance(tree, torch.Tensor)
        else torch.cat([flat(part) for part in tree])
    )


def loss_of(f):
    return lambda *inputs: (f(*inputs) + 0.3).sin().sum() + sum(x.cos().sum() for x in inputs)


def verdict(case, way, mode):
    torch.manual_seed(0)
    torch.compiler.reset()
    inputs = case.inputs()
    expected = flat(MODES[UNCOMPILED.get(mode, mode)](loss_of(case.reference), inputs))
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # A failed export prints its graph.
            found = flat(MODES[mode](loss_of(case.call(way)), inputs))
    except Exception:
        return "error"
    return "right" if torch.allclose(found, expected, rtol=1e-7, atol=1e-8) else "wrong"


def cell(counts):
    return ", ".join(
        f"**{n} wrong**" if kind == "wrong" else f"{n} {kind}"
        for kind in ("right", "error", "wrong")
        if (n := counts[kind])
    )


def main():
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    totals = {way: collections.Counter() for way in WAYS}
    print(f"| Mode | {' | '.join(WAYS)} |\n{'|---' * (len(WAYS) + 1)}|")
    for mode in MODES:
        row = {way: collections.Counter(verdict(case, way, mode) for case in CASES) for way in WAYS}
        print(f"| {mode} | {' | '.join(map(cell, row.values()))} |", flush=True)
        for way, counts in row.items():
            totals[way] += counts
    print(f"| **all** | {' | '.join(map(cell, totals.values()))} |")
    logging.disable(logging.NOTSET)


if __name__ == "__main__":
    main()
