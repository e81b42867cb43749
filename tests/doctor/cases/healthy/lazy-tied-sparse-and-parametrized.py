import torch
from torch import nn

torch.manual_seed(0)
embed = nn.Embedding(10, 4, sparse=True)
body = nn.Sequential(
    nn.LazyLinear(4), nn.BatchNorm1d(4), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
)
first, second = nn.Linear(4, 4), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
tied = nn.Linear(4, 4)
tied.weight = first.weight
dense = torch.optim.AdamW(nn.ModuleList([body, first, second, tied]).parameters(), foreach=True)
sparse = torch.optim.SparseAdam(embed.parameters())
for _ in range(5):
    dense.zero_grad()
    sparse.zero_grad()
    tied(second(first(body(embed(torch.randint(10, (8,))))))).square().mean().backward()
    dense.step()
    sparse.step()
