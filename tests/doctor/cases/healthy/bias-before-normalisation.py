import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv1d(1, 2, 1), nn.InstanceNorm1d(2), nn.Flatten(), nn.Linear(4, 2), nn.BatchNorm1d(2)
)
scorer = nn.Linear(2, 1)
opt = torch.optim.SGD([*model.parameters(), *scorer.parameters()], lr=0.01)
for x in torch.randn(6, 2, 1, 2):
    scores = scorer(model(x))
    opt.zero_grad()
    F.logsigmoid(scores[0] - scores[1]).neg().sum().backward()
    opt.step()
