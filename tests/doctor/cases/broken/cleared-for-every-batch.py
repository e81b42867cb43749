import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for index, x in enumerate(torch.randn(12, 8, 4), 1):
    opt.zero_grad()
    model(x).square().mean().backward()
    if index % 4 == 0:
        opt.step()
