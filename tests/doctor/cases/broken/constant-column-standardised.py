import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
x = torch.randn(16, 3)
x[:, 1] = 2.0
x = (x - x.mean(0)) / x.std(0)
model = nn.Linear(3, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in x.split(4):
    opt.zero_grad()
    F.mse_loss(model(batch), torch.ones(4, 1)).backward()
    opt.step()
