import torch
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)

    def forward(self, x):
        return nn.Linear(4, 1)(self.body(x))


model = Net()
opt = torch.optim.Adam(model.parameters())
for x in torch.randn(5, 8, 4):
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step()
