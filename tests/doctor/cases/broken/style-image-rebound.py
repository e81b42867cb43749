import torch
import torch.nn as nn

torch.manual_seed(1)
x = torch.randn(32, 4)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


vgg = mlp(4, 4).eval()
img = x.clone().requires_grad_()
opt = torch.optim.Adam([img], 0.1)
for _ in range(10):
    opt.zero_grad()
    vgg(img).pow(2).mean().backward()
    opt.step()
    img = img.detach().clamp(-1, 1)
