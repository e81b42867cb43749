import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
multiplier = torch.zeros((), requires_grad=True)
descent, ascent = (
    torch.optim.SGD(model.parameters(), lr=0.1),
    torch.optim.SGD([multiplier], lr=0.1, maximize=True),
)
for _ in range(6):
    loss, excess = model(torch.randn(8, 4)).square().mean(), model.weight.norm() - 0.1
    descent.zero_grad()
    (loss + multiplier.detach() * excess).backward()
    descent.step()
    ascent.zero_grad()
    (loss.detach() + multiplier * excess.detach()).backward()
    ascent.step()
