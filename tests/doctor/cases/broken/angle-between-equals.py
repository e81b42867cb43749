import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
embed = nn.Embedding(4, 1)
opt = torch.optim.SGD(embed.parameters(), lr=0.1)
for _ in range(4):
    unit = F.normalize(embed.weight, dim=1)
    angles = torch.acos(unit @ unit.T)
    opt.zero_grad()
    angles.mean().backward()
    opt.step()
