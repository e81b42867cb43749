import torch
from torch import nn

torch.manual_seed(0)


class Probe:
    def __init__(self, layer):
        layer.register_forward_hook(self.remember)

    def remember(self, module, inputs, output):
        self.seen = output.detach()


def main():
    body = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
    head = nn.Linear(8, 2)
    probe = Probe(body[1])
    opt = torch.optim.Adam([*body.parameters(), *head.parameters()])
    for _ in range(5):
        body(torch.randn(8, 4))
        head(probe.seen).square().mean().backward()
        opt.step()
        opt.zero_grad()


main()
