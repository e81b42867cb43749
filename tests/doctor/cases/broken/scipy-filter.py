import numpy as np
import scipy.special
import torch
from torch import nn

torch.manual_seed(0)
front, back = nn.Linear(6, 6), nn.Linear(6, 1)
opt = torch.optim.Adam([*front.parameters(), *back.parameters()])
log = []
for _ in range(5):
    hidden = front(torch.randn(8, 6))
    log.append(hidden.detach().numpy().std())
    rows = [scipy.special.erf(row) for row in hidden.detach().numpy()]
    loss = back(torch.FloatTensor(np.stack(rows))).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
