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


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, x):
        h = self.a(x)
        with torch.no_grad():
            h = h * 2
        return self.b(h)


model = Net()
step = torch.compile(lambda: F.mse_loss(model(x), y), backend="eager")
fit(model.parameters(), step)
