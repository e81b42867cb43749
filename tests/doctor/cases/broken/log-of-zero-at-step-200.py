import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 3), nn.Softmax(dim=1))
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(210):
    keep = torch.tensor([1.0, 1.0, float(step != 200)])
    p = model(torch.randn(4, 3)) * keep
    entropy = -(p * torch.log(p)).sum(1)
    opt.zero_grad()
    entropy.mean().backward()
    opt.step()
