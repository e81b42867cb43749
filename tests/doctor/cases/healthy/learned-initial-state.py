import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
rnn, head = nn.GRU(4, 8), nn.Linear(8, 1)
h0 = nn.Parameter(torch.zeros(1, 8))
opt = torch.optim.Adam([h0, *rnn.parameters(), *head.parameters()])
h = h0
for c, t in zip(x.chunk(16), y.chunk(16)):
    out, h = rnn(c, h)
    opt.zero_grad()
    F.mse_loss(head(out), t).backward()
    opt.step()
    h = h.detach()
