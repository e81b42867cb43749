import torch

torch.manual_seed(0)
angle = torch.tensor(0.1, requires_grad=True)
optimizer = torch.optim.SGD([angle], lr=0.1)
for _ in range(4):
    direction = torch.tensor([angle.cos(), angle.sin()], requires_grad=True)
    optimizer.zero_grad()
    direction[0].backward()
    optimizer.step()
