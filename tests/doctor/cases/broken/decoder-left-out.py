import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder = nn.Linear(6, 2)
decoder = nn.Linear(2, 6)
opt = torch.optim.Adam(encoder.parameters())
for _ in range(5):
    x = torch.randn(8, 6)
    opt.zero_grad()
    F.mse_loss(decoder(encoder(x)), x).backward()
    opt.step()
