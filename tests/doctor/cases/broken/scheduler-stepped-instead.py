import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.StepLR(opt, 2)
for x in torch.randn(6, 8, 4):
    opt.zero_grad()
    model(x).square().mean().backward()
    scheduler.step()
