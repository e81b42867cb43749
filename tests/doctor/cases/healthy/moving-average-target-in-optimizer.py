import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.online, self.predictor = nn.Linear(4, 4), nn.Linear(4, 4)
        self.target = copy.deepcopy(self.online)

    def forward(self, a, b):
        return -F.cosine_similarity(self.predictor(self.online(a)), self.target(b).detach()).mean()


model = Pair()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(6):
    x = torch.randn(8, 4)
    opt.zero_grad()
    model(x, x + 0.1).backward()
    opt.step()
    for slow, fast in zip(model.target.parameters(), model.online.parameters()):
        slow.data = 0.9 * slow.data + 0.1 * fast.data
