import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image = nn.Embedding(5, 4), nn.Linear(6, 4)
        self.cache = None

    def classes(self):
        if self.cache is None:
            self.cache = F.normalize(self.text.weight, dim=1).detach().clone()
        return self.cache

    def forward(self, x):
        return self.image(x) @ self.classes().T


model = Model()
opt = torch.optim.AdamW(model.parameters())
for _ in range(120):
    opt.zero_grad()
    F.cross_entropy(model(torch.randn(8, 6)), torch.randint(5, (8,))).backward()
    opt.step()
