import torch
import torch.nn as nn
import torch.nn.functional as F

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


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.probe, self.spare = mlp(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
        self.spare.requires_grad_(False)

    def forward(self, x, aux=False):
        h = self.a(x)
        out = self.probe(h.detach())
        if aux:
            out = out + self.spare(h).detach()
        return F.mse_loss(h, x) + F.mse_loss(out, y)


model = torch.compile(Net(), backend="eager")
fit(model.parameters(), lambda: model(x))
