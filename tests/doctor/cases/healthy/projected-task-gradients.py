import torch
from torch import nn

torch.manual_seed(0)
trunk, heads = nn.Linear(4, 4), nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])
params = [*trunk.parameters(), *heads.parameters()]
opt = torch.optim.SGD(params, lr=0.1)
for _ in range(5):
    hidden = trunk(torch.randn(8, 4))
    tasks = [
        torch.autograd.grad(h(hidden).square().mean(), params, retain_graph=True, allow_unused=True)
        for h in heads
    ]
    opt.zero_grad()
    for p, *grads in zip(params, *tasks):
        p.grad = sum(g for g in grads if g is not None)
    opt.step()
