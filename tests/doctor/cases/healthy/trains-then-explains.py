import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(5):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
for _ in range(20):
    x = torch.randn(1, 4, requires_grad=True)
    model.zero_grad()
    model(x)[0, 1].backward()
    print(x.grad.abs().argmax())
print(torch.autograd.functional.hessian(lambda x: model(x).sum(), torch.randn(4)))
print(torch.func.vmap(torch.func.jacrev(model))(torch.randn(3, 4)).shape)
