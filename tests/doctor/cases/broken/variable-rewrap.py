import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    loss = model(torch.randn(8, 4)).square().mean()
    loss = torch.autograd.Variable(loss, requires_grad=True)
    opt.zero_grad()
    loss.backward()
    opt.step()
