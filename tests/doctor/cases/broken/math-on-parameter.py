import math

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_temperature = nn.Parameter(torch.zeros(()))
        self.project = nn.Linear(4, 3)

    def temperature(self):
        return math.exp(self.log_temperature)

    def forward(self, x):
        return self.project(x) / self.temperature()


model = Scaled()
opt = torch.optim.Adam(model.parameters())
for _ in range(4):
    opt.zero_grad()
    loss = F.cross_entropy(model(torch.randn(8, 4)), torch.randint(3, (8,)))
    loss.backward()
    opt.step()
    print(loss.item(), model.log_temperature.item())
