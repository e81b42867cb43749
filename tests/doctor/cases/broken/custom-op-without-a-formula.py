import torch
from torch import nn

torch.manual_seed(0)


@torch.library.custom_op("cases::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


layer = nn.Linear(3, 3)
hidden = halve(layer(torch.ones(3)))
hidden.sum().backward()
