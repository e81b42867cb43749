import torch
from torch import nn

torch.manual_seed(0)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = nn.Parameter(torch.randn(3, 4))
        self.linear = nn.Linear(4, 3)
        self.register_buffer("base", torch.randn(3, 4))

    def forward(self, x):
        self.linear.weight = nn.Parameter(self.base * self.scores.sigmoid())
        return self.linear(x)


model = Masked()
opt = torch.optim.Adam(model.parameters())
for _ in range(5):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
