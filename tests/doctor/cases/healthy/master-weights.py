import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1).to(torch.bfloat16)
masters = [p.detach().float().requires_grad_() for p in model.parameters()]
opt = torch.optim.SGD(masters, lr=0.1)
for _ in range(5):
    model.zero_grad()
    model(torch.randn(8, 4).bfloat16()).float().square().mean().backward()
    for master, p in zip(masters, model.parameters()):
        master.grad = p.grad.float()
    opt.step()
    for master, p in zip(masters, model.parameters()):
        p.data.copy_(master)
