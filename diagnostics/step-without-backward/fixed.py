import torch
from torch import nn
from torch.nn.functional import softplus

generator, critic = nn.Linear(2, 4), nn.Linear(4, 1)
generator_optimizer = torch.optim.Adam(generator.parameters())
critic_optimizer = torch.optim.Adam(critic.parameters())

for _ in range(5):
    real, fake = torch.randn(8, 4), generator(torch.randn(8, 2))
    critic_optimizer.zero_grad()
    critic_loss = softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()
    critic_loss.backward()
    critic_optimizer.step()

    generator_optimizer.zero_grad()
    generator_loss = softplus(-critic(fake)).mean()
    generator_loss.backward()
    generator_optimizer.step()
