import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(5, 8, 4):
    decay = sum(p.square().sum() for p in model.state_dict().values())
    opt.zero_grad()
    (model(x).square().mean() + 0.1 * decay).backward()
    opt.step()
