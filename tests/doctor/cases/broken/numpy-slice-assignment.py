import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
encoder, head = nn.Linear(5, 3), nn.Linear(6, 1)
opt = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)


def features(x):
    table = np.zeros((len(x), 6), dtype=np.float32)
    table[:, :3] = encoder(x).detach()
    table[:, 3:] = x[:, :3]
    return table


def predict(batch):
    return head(batch)


for _ in range(5):
    x = torch.randn(8, 5)
    loss = predict(torch.from_numpy(features(x))).square().mean()
    print(loss.item())
    opt.zero_grad()
    loss.backward()
    opt.step()
