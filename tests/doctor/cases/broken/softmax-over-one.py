import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.out = nn.Linear(4, 1), nn.Linear(4, 1)

    def forward(self, x):
        weights = F.softmax(self.score(x), dim=-1)
        return self.out((weights * x).sum(1))


model = Pool()
opt = torch.optim.Adam(model.parameters())
for _ in range(5):
    opt.zero_grad()
    model(torch.randn(8, 5, 4)).square().mean().backward()
    opt.step()
