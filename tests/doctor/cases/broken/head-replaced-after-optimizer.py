import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 10))
opt = torch.optim.Adam(model.parameters())
model[2] = nn.Linear(8, 3)
for _ in range(4):
    opt.zero_grad()
    F.cross_entropy(model(torch.randn(8, 4)), torch.randint(3, (8,))).backward()
    opt.step()
