import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(5, 4):
    logits = model(x)
    peak = logits.max().detach()
    largest = logits.max().item()
    opt.zero_grad()
    ((logits - peak).exp().sum().log() + peak - logits[0]).backward(retain_graph=True)
    ((logits - largest).exp().sum().log() + largest - logits[1]).backward()
    opt.step()
