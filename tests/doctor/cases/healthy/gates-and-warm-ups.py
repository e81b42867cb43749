import torch
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, with_extra):
        super().__init__()
        self.with_extra = with_extra
        self.main, self.extra, self.prior = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.heads = nn.ModuleDict({"a": nn.Linear(4, 1), "b": nn.Linear(4, 1)})

    def forward(self, x, task):
        hidden = self.main(x)
        if self.with_extra:
            hidden = self.extra(hidden)
        return self.heads[task](hidden), self.prior(hidden)


net = Net(with_extra=False)
net.extra.requires_grad_(False)
opt = torch.optim.Adam(net.parameters())
for step in range(6):
    out, prior = net(torch.randn(8, 4), "a")
    opt.zero_grad()
    (out.square().mean() + max(0, step - 10) * prior.square().mean()).backward()
    opt.step()
