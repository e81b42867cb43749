import torch
from torch import nn

torch.manual_seed(0)
critic = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
optimizer = torch.optim.SGD(critic.parameters(), lr=0.1)
for _ in range(4):
    x = torch.randn(8, 4, requires_grad=True)
    score = critic(x).mean()
    (slope,) = torch.autograd.grad(score, x, retain_graph=True)
    optimizer.zero_grad()
    (score + 10 * slope.square().sum()).backward()
    optimizer.step()
