import threading

import torch
from torch import nn

torch.manual_seed(0)


def work():
    body, head = nn.Linear(4, 4), nn.Linear(4, 1)
    opt = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
    for _ in range(5):
        hidden = body(torch.randn(8, 4))
        loss = head(hidden.data).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()


worker = threading.Thread(target=work)
worker.start()
worker.join()
