import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    scores = torch.exp(model(torch.randn(8, 4)) / 0.005)
    p = scores / scores.sum(1, keepdim=True)
    opt.zero_grad()
    p[:, 0].mean().backward()
    opt.step()
