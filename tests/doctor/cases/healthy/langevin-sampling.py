import torch
from torch import nn

torch.manual_seed(0)
energy = nn.Sequential(nn.Linear(2, 8), nn.SiLU(), nn.Linear(8, 1))
opt = torch.optim.Adam(energy.parameters())
for real in torch.randn(4, 8, 2):
    x = torch.randn(8, 2, requires_grad=True)
    for _ in range(4):
        x = x - 0.1 * torch.autograd.grad(energy(x).sum(), x)[0] + 0.01 * torch.randn(8, 2)
    opt.zero_grad()
    (energy(real).mean() - energy(x.detach()).mean()).backward()
    opt.step()
