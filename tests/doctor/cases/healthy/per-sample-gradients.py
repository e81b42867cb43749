import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)


def loss(weights, x):
    return torch.func.functional_call(model, weights, (x,)).square().sum()


for _ in range(5):
    weights = {name: p.detach() for name, p in model.named_parameters()}
    grads = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, torch.randn(8, 4))
    for name, p in model.named_parameters():
        p.grad = grads[name].clamp(-1, 1).mean(0)
    opt.step()
