import torch
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

    @torch.no_grad()
    def embed(self, x):
        return self.encoder(x).tanh()

    def forward(self, x):
        return self.head(self.embed(x))


model = Model()
opt = torch.optim.Adam(model.parameters())
for _ in range(5):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
print(model.embed(torch.ones(4)))
