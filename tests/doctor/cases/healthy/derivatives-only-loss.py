import torch
from torch import nn

torch.manual_seed(0)


class Solver(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
        self.points = torch.rand(16, 1, requires_grad=True)

    def forward(self):
        (du,) = torch.autograd.grad(self.net(self.points).sum(), self.points, create_graph=True)
        (ddu,) = torch.autograd.grad(du.sum(), self.points, create_graph=True)
        return (ddu + self.points.sin()).square().mean()


solver = Solver()
opt = torch.optim.Adam(solver.parameters())
for _ in range(5):
    opt.zero_grad()
    solver().backward()
    opt.step()
