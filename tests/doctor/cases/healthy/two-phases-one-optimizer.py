import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder, decoder, head = nn.Linear(6, 3), nn.Linear(3, 6), nn.Linear(3, 2)
opt = torch.optim.Adam(nn.ModuleList([encoder, decoder, head]).parameters())
for _ in range(8):
    x = torch.randn(8, 6)
    opt.zero_grad()
    F.mse_loss(decoder(encoder(x)), x).backward()
    opt.step()
for _ in range(8):
    x = torch.randn(8, 6)
    opt.zero_grad()
    F.cross_entropy(head(encoder(x).detach()), (x[:, 0] > 0).long()).backward()
    opt.step()
