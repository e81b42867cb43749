import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(5, 8, 4):
    logits = model(x)
    p = logits.softmax(1).detach().numpy()
    entropy = torch.from_numpy(-(p * np.log(p)).sum(1))
    errors = F.cross_entropy(logits, torch.randint(3, (8,)), reduction="none")
    opt.zero_grad()
    (errors + 0.1 * entropy).mean().backward()
    opt.step()
