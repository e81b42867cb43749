import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(2, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.5)
x = torch.tensor([[2.0, 2.0], [-2.0, -2.0]])
y = torch.tensor([[1.0], [-1.0]])
for _ in range(30):
    opt.zero_grad()
    F.relu(1 - y * model(x)).mean().backward()
    opt.step()
