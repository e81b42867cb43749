import torch
from torch import nn

torch.manual_seed(0)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return x * self.scale

    def backward(self, data):
        return data / self.scale


flow = Scale()
optimizer = torch.optim.SGD(flow.parameters(), lr=0.01)
for _ in range(4):
    optimizer.zero_grad()
    flow(torch.randn(4, 3)).square().mean().backward()
    optimizer.step()
samples = flow.backward(torch.randn(2, 3))
