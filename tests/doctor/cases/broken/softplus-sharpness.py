import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Act(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return F.softplus(x, beta=float(self.beta))


model = nn.Sequential(nn.Linear(3, 3), Act(), nn.Linear(3, 1))
opt = torch.optim.Adam(model.parameters())
for _ in range(5):
    opt.zero_grad()
    model(torch.randn(8, 3)).square().mean().backward()
    opt.step()
