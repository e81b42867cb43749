"""The assertions explain what the doctor's laws find."""

import pytest
import torch

from torchrules.testing import assert_gradients


def test_an_exception_in_backward_is_given_both_lines():
    layer = torch.nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="inplace operation") as raised, assert_gradients(layer):
        gate = layer(torch.ones(2)).sigmoid()
        gate *= 2
        gate.sum().backward()
    (note,) = raised.value.__notes__
    assert "error[modified-in-place]" in note
    assert "gate *= 2" in note
    assert "sigmoid saves it here" in note


def test_another_exception_is_left_as_it_is():
    with pytest.raises(KeyError) as raised, assert_gradients(torch.nn.Linear(2, 2)):
        raise KeyError
    assert not hasattr(raised.value, "__notes__")


def test_a_missing_gradient_is_traced_to_a_checkpoint():
    layers = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(2))
    with pytest.raises(AssertionError, match="recomputation-differs"), assert_gradients(layers):
        h = torch.ones(2, requires_grad=True)
        for layer in layers:
            h = torch.utils.checkpoint.checkpoint(lambda h: layer(h), h, use_reentrant=True)  # noqa: B023
        h.sum().backward()
