import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    x = torch.randn(8, 4, requires_grad=True)
    y = model(x)
    main, extra = y[:, 0].square().mean(), y[:, 1].abs().mean()
    a, b = (torch.autograd.grad(each, model[0].weight, retain_graph=True)[0].norm() for each in (main, extra))
    opt.zero_grad()
    (main + (a / b) * extra + 1e-3).backward()
    opt.step()
