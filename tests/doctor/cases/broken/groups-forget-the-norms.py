import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1))
weights = [p for name, p in model.named_parameters() if p.dim() > 1]
biases = [layer.bias for layer in model if isinstance(layer, nn.Linear)]
opt = torch.optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0}])
for x in torch.randn(5, 8, 4):
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step()
