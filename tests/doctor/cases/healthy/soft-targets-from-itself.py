import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(5, 8, 4):
    with torch.no_grad():
        target = model(x + 0.1).softmax(1)
    errors = (target * target.log()).sum(1) - (target * model(x).log_softmax(1)).sum(1)
    opt.zero_grad()
    (errors.mean() + F.kl_div(model(x).log_softmax(1), target, reduction="batchmean")).backward()
    opt.step()
