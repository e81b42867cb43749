import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder = nn.Linear(4, 3)
opt = torch.optim.SGD(encoder.parameters(), lr=0.1)
for x in torch.randn(4, 8, 4):
    with torch.no_grad():
        z = encoder(x)
    z.requires_grad_()
    F.cross_entropy(z @ z.T, torch.arange(8)).backward()
    opt.zero_grad()
    for chunk, cotangent in zip(x.split(4), z.grad.split(4)):
        encoder(chunk).backward(cotangent)
    opt.step()
