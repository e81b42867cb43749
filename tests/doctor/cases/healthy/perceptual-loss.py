import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
features = nn.Sequential(nn.Linear(6, 8), nn.ReLU())
features.load_state_dict(copy.deepcopy(features.state_dict()))
model = nn.Linear(6, 6)
opt = torch.optim.Adam(model.parameters())
for _ in range(5):
    x = torch.randn(8, 6)
    opt.zero_grad()
    F.mse_loss(features(model(x)), features(x).detach()).backward()
    opt.step()
