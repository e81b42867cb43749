import pytest
import torch


@pytest.fixture
def x(device):
    return torch.randn(3, device=device, requires_grad=True)
