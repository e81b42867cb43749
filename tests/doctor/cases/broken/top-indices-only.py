import torch
from torch import nn

torch.manual_seed(0)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.table = nn.Linear(4, 5), nn.Embedding(5, 2)

    def forward(self, x):
        scores = self.gate(x).softmax(1)
        self.entropy = -(scores * scores.log()).sum(1).mean().item()
        _, chosen = scores.topk(2)
        return self.table(chosen).sum(1)


model = Router()
opt = torch.optim.Adam(model.parameters())
for x in torch.randn(5, 8, 4):
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step()
