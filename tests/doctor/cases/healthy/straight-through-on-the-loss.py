import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(5, 8, 4):
    out = model(x)
    soft, hard = out.sigmoid().mean(), (out > 0).float().mean()
    opt.zero_grad()
    (hard + soft - soft.detach()).backward()
    opt.step()
