import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
actor, critic = nn.Linear(3, 4), nn.Linear(5, 1)
target = copy.deepcopy(critic)
log_alpha = torch.zeros(1, requires_grad=True)
optimizers = [torch.optim.Adam(group) for group in (critic.parameters(), actor.parameters(), [log_alpha])]


def act(state):
    mean, log_std = actor(state).chunk(2, 1)
    policy = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
    action = policy.rsample()
    return torch.cat([state, action.tanh()], 1), policy.log_prob(action).sum(1, keepdim=True)


def update(opt, loss):
    opt.zero_grad()
    loss.backward()
    opt.step()


for _ in range(6):
    state, alpha = torch.randn(8, 3), log_alpha.exp().item()
    with torch.no_grad():
        pair, log_p = act(state + 0.1)
        goal = 1 + 0.9 * (target(pair) - alpha * log_p)
    update(optimizers[0], F.mse_loss(critic(torch.randn(8, 5)), goal))
    pair, log_p = act(state)
    update(optimizers[1], (alpha * log_p - critic(pair)).mean())
    update(optimizers[2], -(log_alpha * (log_p + 2).detach()).mean())
