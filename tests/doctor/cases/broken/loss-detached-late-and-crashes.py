import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)


def objective(out, hard):
    if hard:
        return (out > 0).float().mean()
    return out.sigmoid().mean()


for step in range(200):
    opt.zero_grad()
    objective(model(torch.randn(8, 4)), step >= 150).backward()
    opt.step()
