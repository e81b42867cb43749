import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)


def fit(params, loss_fn, n=10):
    opt = torch.optim.Adam(params, lr=0.01)
    for _ in range(n):
        opt.zero_grad()
        loss_fn().backward()
        opt.step()


gate, experts = nn.Linear(4, 3), nn.Linear(4, 3)


def loss():
    scores = gate(x)
    load = F.one_hot(scores.argmax(1), 3).float().mean(0)
    return F.mse_loss((scores.softmax(1) * experts(x)).sum(1, keepdim=True), y) + 0.01 * load.var()


fit([*gate.parameters(), *experts.parameters()], loss)
