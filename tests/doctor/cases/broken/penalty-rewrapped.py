import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    norms = torch.tensor([p.norm() for p in model.parameters()], requires_grad=True)
    loss = model(torch.randn(8, 4)).square().mean() + 0.1 * norms.sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
