import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizers = {p: torch.optim.Adam([p], fused=True) for p in model.parameters()}


def apply(p):
    optimizers[p].step()
    optimizers[p].zero_grad()


for p in model.parameters():
    p.register_post_accumulate_grad_hook(apply)
for _ in range(6):
    model(torch.randn(8, 4)).square().mean().backward()
