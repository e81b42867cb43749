import torch
from torch import nn

torch.manual_seed(0)


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8))
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        with torch.no_grad():
            features = self.backbone(x)
        return self.head(features)


model = Probe()
opt = torch.optim.Adam(model.parameters())
for _ in range(5):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
