import torch
from torch import nn

torch.manual_seed(0)
query = nn.Linear(4, 4)
opt = torch.optim.Adam(query.parameters())
mask = torch.ones(5, 5, dtype=torch.bool).triu()
for _ in range(4):
    x = torch.randn(5, 4)
    scores = query(x) @ x.T + torch.zeros(5, 5).masked_fill(mask, float("-inf"))
    weights = scores.softmax(-1)
    opt.zero_grad()
    (weights @ x).square().mean().backward()
    opt.step()
