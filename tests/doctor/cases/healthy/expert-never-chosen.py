import torch
from torch import nn

torch.manual_seed(0)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 4)
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
        nn.init.constant_(self.gate.bias[3:], -20)

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(1).topk(2)
        out = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == index)
            out = out.index_add(0, rows, weights[rows, slots, None] * expert(x[rows]))
        return out


model = Experts()
opt = torch.optim.Adam(model.parameters())
for x in torch.randn(6, 8, 4):
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step()
