import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder, decoder, probe = nn.Linear(6, 3), nn.Linear(3, 6), nn.Linear(3, 2)
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
for x in torch.randn(5, 8, 6):
    opt.zero_grad()
    F.mse_loss(decoder(encoder(x)), x).backward()
    opt.step()
opt = torch.optim.Adam(probe.parameters())
for x in torch.randn(30, 8, 6):
    opt.zero_grad()
    probe(encoder(x)).square().mean().backward()
    opt.step()
