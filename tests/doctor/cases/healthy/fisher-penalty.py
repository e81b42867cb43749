import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 2)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.randn(8, 4)).square().mean().backward()
fisher = [p.grad.square() for p in model.parameters()]
anchors = [p.detach().clone() for p in model.parameters()]
for x in torch.randn(5, 8, 4):
    penalty = sum((f * (p - a).square()).sum() for f, p, a in zip(fisher, model.parameters(), anchors))
    opt.zero_grad()
    (model(x).abs().mean() + penalty).backward()
    opt.step()
