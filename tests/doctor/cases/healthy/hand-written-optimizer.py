import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Momentum:
    def __init__(self, params):
        self.params = list(params)
        self.speeds = [torch.zeros_like(p) for p in self.params]

    def step(self):
        for p, speed in zip(self.params, self.speeds):
            speed.mul_(0.9).add_(p.grad)
            p.data = p.data - 0.05 * speed
            p.grad = None


online = nn.Linear(4, 2)
target = copy.deepcopy(online)
opt = Momentum(online.parameters())
for x in torch.randn(6, 8, 4):
    F.mse_loss(online(x), 1 + 0.9 * target(x).detach()).backward()
    opt.step()
