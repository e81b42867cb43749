import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    x, y = torch.randn(8, 4, requires_grad=True), torch.randint(2, (8,))
    clean = F.cross_entropy(model(x), y)
    (slope,) = torch.autograd.grad(clean, x, retain_graph=True)
    opt.zero_grad()
    (clean + F.cross_entropy(model(x + 0.1 * slope / slope.norm()), y)).backward()
    opt.step()
