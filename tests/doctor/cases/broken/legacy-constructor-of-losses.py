import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
losses = [model(x).square().sum() for x in torch.randn(3, 4)]
total = torch.Tensor(losses).mean()
total.backward()
opt.step()
