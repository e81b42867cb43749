import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
scorer, reader = nn.Linear(4, 3), nn.Linear(4, 2)
opt = torch.optim.Adam([*scorer.parameters(), *reader.parameters()])
for _ in range(5):
    x = torch.randn(8, 3, 4)
    choice = torch.distributions.Categorical(logits=scorer(x.mean(1)))
    picked = choice.sample()
    errors = F.cross_entropy(reader(x[torch.arange(8), picked]), torch.randint(2, (8,)), reduction="none")
    opt.zero_grad()
    (errors.mean() + (choice.log_prob(picked) * errors.detach()).mean()).backward()
    opt.step()
