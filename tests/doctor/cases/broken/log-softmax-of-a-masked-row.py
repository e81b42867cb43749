import math

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
labels = (y[:, 0] > 0).long()


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


def fit(params, loss_fn, n=10):
    opt = torch.optim.Adam(params, lr=0.01)
    for _ in range(n):
        opt.zero_grad()
        loss_fn().backward()
        opt.step()


model = mlp(4, 2)


def loss():
    scores = model(x) + torch.zeros(32, 2).masked_fill(y > 0, -math.inf)
    return F.nll_loss(scores.log_softmax(1), labels)


fit(model.parameters(), loss)
