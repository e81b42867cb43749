import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
maker, critic = nn.Linear(3, 2), nn.Linear(2, 1)
opt_critic = torch.optim.Adam(critic.parameters())
opt_maker = torch.optim.Adam(critic.parameters())
for _ in range(5):
    fake = maker(torch.randn(8, 3))
    opt_critic.zero_grad()
    F.softplus(critic(fake.detach())).mean().backward()
    opt_critic.step()
    opt_maker.zero_grad()
    F.softplus(-critic(fake)).mean().backward()
    opt_maker.step()
