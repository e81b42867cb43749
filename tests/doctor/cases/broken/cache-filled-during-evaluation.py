import torch
from torch import nn

torch.manual_seed(0)


class Kernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.width = nn.Parameter(torch.ones(()))
        self.out = nn.Linear(5, 1)
        self.table = {}

    def weights(self, size):
        if size not in self.table:
            self.table[size] = torch.exp(-torch.arange(size) / self.width)
        return self.table[size]

    def forward(self, x):
        return self.out(x * self.weights(x.shape[1]))


model = Kernel()
with torch.no_grad():
    print(model(torch.randn(2, 5)).mean())
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    opt.zero_grad()
    model(torch.randn(8, 5)).square().mean().backward()
    opt.step()
