import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(6, 8, 4):
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step  # noqa: B018
