import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4), nn.LayerNorm(4))
nn.init.zeros_(model[3].weight)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    (F.mse_loss(x + model(x), -x) / 4).backward()
opt.step()
