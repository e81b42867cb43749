import torch

torch.manual_seed(0)


def loss(params, x):
    choice = (x @ params["router"]).argmax(1)
    return (x * params["experts"][choice]).square().mean()


params = {"router": torch.randn(4, 3), "experts": torch.randn(3, 4)}
for _ in range(4):
    grads = torch.func.grad(loss)(params, torch.randn(8, 4))
    params = {name: p - 0.1 * grads[name] for name, p in params.items()}
