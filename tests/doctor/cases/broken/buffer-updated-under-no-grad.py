import torch
from torch import nn

torch.manual_seed(0)


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.write, self.read = nn.Linear(4, 4), nn.Linear(4, 1)
        self.register_buffer("slots", torch.zeros(8, 4))

    def forward(self, x):
        update = self.write(x)
        with torch.no_grad():
            self.slots[:] = update
        return self.read(self.slots)


model = Memory()
opt = torch.optim.Adam(model.parameters())
for x in torch.randn(5, 8, 4):
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step()
