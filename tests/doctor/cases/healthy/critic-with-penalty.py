import torch
from torch import nn

torch.manual_seed(0)
maker = nn.Linear(3, 2)
critic = nn.Sequential(nn.Linear(2, 8), nn.LeakyReLU(0.2), nn.Linear(8, 1))
opt_maker, opt_critic = torch.optim.Adam(maker.parameters()), torch.optim.Adam(critic.parameters())
for step in range(14):
    real, fake = torch.randn(8, 2), maker(torch.randn(8, 3)).detach()
    mixed = (0.5 * real + 0.5 * fake).requires_grad_()
    (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    opt_critic.zero_grad()
    (critic(fake).mean() - critic(real).mean() + (slope.norm(dim=1) - 1).square().mean()).backward()
    opt_critic.step()
    if step % 5 == 4:
        opt_maker.zero_grad()
        (-critic(maker(torch.randn(8, 3))).mean()).backward()
        opt_maker.step()
