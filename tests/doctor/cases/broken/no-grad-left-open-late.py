import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(200):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
    if step == 150:
        torch.autograd.set_grad_enabled(False)
