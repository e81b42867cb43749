import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder, codes, decoder = nn.Linear(6, 3), nn.Embedding(5, 3), nn.Linear(3, 6)
opt = torch.optim.Adam(nn.ModuleList([encoder, codes, decoder]).parameters())
for _ in range(6):
    x = torch.randn(8, 6)
    z = encoder(x)
    q = codes(torch.cdist(z, codes.weight).argmin(1))
    loss = (
        F.mse_loss(decoder(z + (q - z).detach()), x) + F.mse_loss(q, z.detach()) + F.mse_loss(z, q.detach())
    )
    opt.zero_grad()
    loss.backward()
    opt.step()
