import torch
from torch import nn

torch.manual_seed(0)
rnn, out = nn.LSTM(2, 4), nn.Linear(4, 1)
opt = torch.optim.Adam([*rnn.parameters(), *out.parameters()])
state, running = None, 0.0
for _ in range(8):
    y, state = rnn(torch.randn(1, 3, 2), state)
    state = tuple(each.detach() for each in state)
    loss = out(y).square().mean()
    running = 0.9 * running + 0.1 * loss.item()
    opt.zero_grad()
    (loss / (running + 1e-8)).backward()
    opt.step()
