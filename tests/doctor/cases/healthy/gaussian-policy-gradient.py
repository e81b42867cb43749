import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
actor, critic = nn.Linear(3, 2), nn.Linear(5, 1)
log_std = nn.Parameter(torch.zeros(2))
opt = torch.optim.Adam([log_std, *actor.parameters(), *critic.parameters()])
for _ in range(6):
    state = torch.randn(8, 3)
    policy = torch.distributions.Normal(actor(state), log_std.exp())
    action = policy.sample()
    reward = torch.from_numpy(-np.abs(action.numpy()).sum(1))
    value = critic(torch.cat([state, action], 1)).squeeze(1)
    advantage = (reward - value).detach()
    loss = -(policy.log_prob(action).sum(1) * advantage).mean() + F.mse_loss(value, reward)
    opt.zero_grad()
    (loss - 0.01 * policy.entropy().mean()).backward()
    opt.step()
