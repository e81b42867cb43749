import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)


@staticmethod
def backward(x):
    model(x).square().mean().backward()


for _ in range(6):
    x = torch.randn(8, 4)
    backward(x)
    with torch.no_grad():
        nudges = [0.05 * p.grad for p in model.parameters()]
        for p, nudge in zip(model.parameters(), nudges):
            p.add_(nudge)
    opt.zero_grad()
    backward(x)
    with torch.no_grad():
        for p, nudge in zip(model.parameters(), nudges):
            p.sub_(nudge)
    opt.step()
    opt.zero_grad()
