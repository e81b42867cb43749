import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
actor, critic = nn.Linear(3, 2), nn.Linear(3, 1)
opt = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
for _ in range(3):
    states, actions, old, values = torch.randn(8, 3), [], [], []
    for state in states:
        policy = torch.distributions.Normal(actor(state), 1.0)
        actions.append(policy.sample())
        old.append(policy.log_prob(actions[-1]).sum().item())
        values.append(critic(state).item())
    returns = torch.tensor(values) + torch.randn(8)
    for _ in range(3):
        log_p = torch.distributions.Normal(actor(states), 1.0).log_prob(torch.stack(actions)).sum(1)
        ratio, advantage = (log_p - torch.tensor(old)).exp(), returns - torch.tensor(values)
        loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
        opt.zero_grad()
        (loss + F.mse_loss(critic(states).squeeze(1), returns)).backward()
        opt.step()
