import torch
from torch import nn

torch.manual_seed(0)


class Margin(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(3, 4))

    def forward(self, z, y):
        return (z - self.centres[y]).square().mean()


model, criterion = nn.Linear(6, 4), Margin()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    opt.zero_grad()
    criterion(model(torch.randn(8, 6)), torch.randint(3, (8,))).backward()
    opt.step()
