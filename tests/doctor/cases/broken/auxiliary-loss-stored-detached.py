import torch
from torch import nn

torch.manual_seed(0)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 3)

    def forward(self, x):
        p = self.gate(x).softmax(1)
        self.balance = p.mean(0).square().sum().detach()
        return p


router = Router()
opt = torch.optim.Adam(router.parameters())
for _ in range(4):
    losses = {"task": router(torch.randn(8, 4))[:, 0].mean(), "balance": 0.1 * router.balance}
    opt.zero_grad()
    sum(losses.values()).backward()
    opt.step()
