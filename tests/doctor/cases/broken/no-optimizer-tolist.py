import torch

torch.manual_seed(0)
position = torch.tensor([1.0, 2.0], requires_grad=True)
stiffness = torch.tensor(3.0, requires_grad=True)
for _ in range(5):
    x, y = position.tolist()
    energy = stiffness * (x * x + y * y)
    energy.backward()
    with torch.no_grad():
        for p in (position, stiffness):
            if p.grad is not None:
                p -= 0.01 * p.grad
                p.grad = None
