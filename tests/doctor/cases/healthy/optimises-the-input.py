import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
image = torch.randn(1, 6, requires_grad=True)
opt = torch.optim.Adam([image], lr=0.1)
for _ in range(6):
    opt.zero_grad()
    (-net(image)[0, 1]).backward()
    opt.step()
