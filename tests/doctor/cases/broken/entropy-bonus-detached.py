import torch
import torch.nn as nn

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


def fit(params, loss_fn, n=10):
    opt = torch.optim.Adam(params, lr=0.01)
    for _ in range(n):
        opt.zero_grad()
        loss_fn().backward()
        opt.step()


pol = mlp(4, 3)


def loss():
    d = torch.distributions.Categorical(logits=pol(x))
    a = d.sample()
    ent = d.entropy().mean().detach()
    return -(d.log_prob(a) * y[:, 0]).mean() - 0.01 * ent


fit(pol.parameters(), loss)
