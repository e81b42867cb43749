import torch
from torch import nn

torch.manual_seed(0)
left, right, merged = (nn.Linear(4, 1) for _ in range(3))
mix = torch.tensor(0.3, requires_grad=True)
opt = torch.optim.SGD([mix], lr=0.1)
for _ in range(5):
    state = {k: mix * v + (1 - mix) * right.state_dict()[k] for k, v in left.state_dict().items()}
    merged.load_state_dict(state)
    loss = merged(torch.randn(8, 4)).abs().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
