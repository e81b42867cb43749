import torch
from torch import nn
from torch.nn.functional import softplus

generator, critic = nn.Linear(2, 4), nn.Linear(4, 1)
generator_optimizer = torch.optim.Adam(generator.parameters())
critic_optimizer = torch.optim.Adam(critic.parameters())

for _ in range(5):
    real, noise = torch.randn(8, 4), torch.randn(8, 2)
    critic_optimizer.zero_grad()
    critic_loss = softplus(-critic(real)).mean() + softplus(critic(generator(noise))).mean()
    critic_loss.backward()
    critic_optimizer.step()

    critic.requires_grad_(False)
    generator_optimizer.zero_grad()
    softplus(-critic(generator(noise))).mean().backward()
    generator_optimizer.step()
