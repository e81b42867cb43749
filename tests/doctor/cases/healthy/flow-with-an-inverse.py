import torch
from torch import nn

torch.manual_seed(0)


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return x * self.log_scale.exp()

    def backward(self, z):
        return z / self.log_scale.exp()


flow = Affine()
opt = torch.optim.Adam(flow.parameters())
for _ in range(5):
    opt.zero_grad()
    (flow(torch.randn(8, 2)).square().mean() - flow.log_scale.sum()).backward()
    opt.step()
print(flow.backward(torch.ones(2)))
