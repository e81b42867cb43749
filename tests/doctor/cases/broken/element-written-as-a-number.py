import torch

torch.manual_seed(0)
gain = torch.tensor(1.0, requires_grad=True)
shift = torch.zeros(2, requires_grad=True)
opt = torch.optim.SGD([gain, shift], lr=0.1)
for _ in range(5):
    matrix = torch.eye(2)
    matrix[0, 1] = gain.item()
    opt.zero_grad()
    (matrix @ torch.ones(2) + shift).square().sum().backward()
    opt.step()
