import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
temperature = nn.Parameter(torch.ones(()))
opt = torch.optim.Adam(model.parameters())
for x in torch.randn(5, 8, 4):
    opt.zero_grad()
    F.cross_entropy(model(x) / temperature, torch.randint(3, (8,))).backward()
    opt.step()
