import torch
from torch import nn

torch.manual_seed(0)


class Hyper(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Linear(3, 8)
        self.target = nn.Linear(4, 2)

    def forward(self, code, x):
        weights = self.generator(code).view(2, 4)
        self.target.weight.data.copy_(weights)
        return self.target(x)


net = Hyper()
opt = torch.optim.Adam(net.parameters())
for _ in range(5):
    opt.zero_grad()
    net(torch.ones(3), torch.randn(6, 4)).square().mean().backward()
    opt.step()
