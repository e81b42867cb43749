import torch
from torch import func
from torch.testing import assert_close


def assert_agrees(original, converted, batch):
    """`converted` under torch.func against `original` under plain autograd, for each example in `batch`."""
    outputs = torch.stack([original(x) for x in batch])
    jacobians = []
    for x, out in zip(batch, outputs):
        # Forward runs anew for each row, since a backward may use up its ctx.
        basis = torch.eye(out.numel(), dtype=out.dtype).view(-1, *out.shape)
        leaf = x.clone().requires_grad_()
        rows = [torch.autograd.grad(original(leaf), leaf, row.clone())[0] for row in basis]
        jacobians.append(torch.stack(rows).view(*out.shape, *x.shape))
    jacobians = torch.stack(jacobians)
    gradients = jacobians.flatten(1, outputs.dim() - 1).sum(1)

    assert_close(func.vmap(converted)(batch), outputs)
    assert_close(func.vmap(func.grad(lambda x: converted(x).sum()))(batch), gradients)
    assert_close(func.grad(lambda batch: func.vmap(converted)(batch).sum())(batch), gradients)
    assert_close(func.jacrev(converted)(batch[0]), jacobians[0])
    assert_close(func.vmap(func.jacfwd(converted))(batch), jacobians)
    leaf = batch[0].clone().requires_grad_()
    converted(leaf).sum().backward()
    assert_close(leaf.grad, gradients[0])
