import math

import torch
from torch import nn

torch.manual_seed(0)
teacher, student = nn.Linear(4, 3), nn.Linear(4, 3)
opt = torch.optim.SGD(student.parameters(), lr=0.1)
for _ in range(5):
    x = torch.randn(8, 4)
    p = teacher(x).softmax(1).detach()
    cross = -(p * student(x).log_softmax(1)).sum(1).mean()
    opt.zero_grad()
    (cross + (p * p.log()).sum(1).mean() + 0.5 * math.log(2 * math.pi)).backward()
    opt.step()
