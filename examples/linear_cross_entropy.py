"""A language model's last layer and its loss as one rule, which never holds the logits of all the tokens.

Each chunk's gradients are made in `forward`, while its logits are at hand. `needs` skips a frozen weight's, and
`consumes` lets the derivative scale them where they lie.
"""

import torch
from torch.nn import functional

from torchrules import Rule, keep


def chunked(x, weight, target, chunk, wants_x, wants_weight):
    """The mean loss, and its gradients for `x` and `weight` where they are wanted."""
    loss, exact = x.new_zeros(()), torch.promote_types(weight.dtype, torch.float32)
    to_x, to_weight = [], torch.zeros_like(weight) if wants_weight else None
    for rows, labels in zip(x.split(chunk), target[:, None].split(chunk)):
        scores = (rows @ weight.T).log_softmax(1, dtype=exact)
        loss = loss - scores.gather(1, labels).sum()
        if wants_x or wants_weight:
            slope = scores.exp_().scatter_add_(1, labels, scores.new_full(labels.shape, -1)).div_(len(x))
        if wants_x:
            to_x.append(slope.to(weight.dtype) @ weight)
        if wants_weight:
            to_weight = to_weight + slope.T.to(rows.dtype) @ rows
    return loss / len(x), torch.cat(to_x) if wants_x else None, to_weight


class LinearCrossEntropy(Rule):
    consumes = ("to_x", "to_weight")

    @staticmethod
    def forward(x, weight, target, *, chunk=256, needs):
        loss, to_x, to_weight = chunked(x, weight, target, chunk, needs.x, needs.weight)
        return keep(loss, to_x=to_x, to_weight=to_weight)

    @staticmethod
    def vjp(grad, to_x, to_weight, needs):
        return {
            "x": to_x.mul_(grad) if needs.x else None,
            "weight": to_weight.mul_(grad) if needs.weight else None,
        }


def main():
    torch.manual_seed(0)
    x, weight = torch.randn(100, 16, requires_grad=True), torch.randn(500, 16, requires_grad=True)
    target = torch.randint(500, (100,))

    def fused(x, weight):
        return 3 * LinearCrossEntropy.apply(x, weight, target, chunk=32)

    def plain(x, weight):
        return 3 * functional.cross_entropy(x @ weight.T, target)

    for ours in (fused, torch.compile(fused, fullgraph=True, backend="aot_eager")):
        for inputs, wanted in (((x, weight), (x, weight)), ((x, weight.detach()), x)):
            found, expected = (torch.autograd.grad(f(*inputs), wanted) for f in (ours, plain))
            torch.testing.assert_close(found, expected)
    with torch.autocast("cpu"):
        losses = fused(x, weight), plain(x, weight)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, (x, weight)) for each in losses), rtol=0, atol=2e-3
    )
    tangents = torch.randn_like(x), torch.randn_like(weight)
    torch.testing.assert_close(*(torch.func.jvp(f, (x, weight), tangents) for f in (fused, plain)))
    print("The fused loss has the gradients of linear + cross_entropy, with the weight trained or frozen.")


if __name__ == "__main__":
    main()
