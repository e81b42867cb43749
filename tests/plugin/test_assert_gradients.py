import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchrules.testing import assert_gradients


@pytest.fixture
def model(device):
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).to(device)


@pytest.fixture
def batch(device):
    return torch.ones(3, 2, device=device)


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda model, batch: model(batch).sum().backward(),
        lambda model, batch: (model(batch).sum().backward(), model.zero_grad()),
        lambda model, batch: torch.autograd.grad(model(batch).sum(), list(model.parameters())),
        lambda model, batch: checkpoint(model, batch, use_reentrant=False).sum().backward(),
        lambda model, batch: (
            torch.compile(model, backend="aot_eager", fullgraph=True)(batch).sum().backward()
        ),
    ],
    ids=["backward", "cleared", "grad", "checkpoint", "compiled"],
)
def test_passes(model, batch, differentiate):
    with assert_gradients(model):
        differentiate(model, batch)


def test_a_cut_is_explained_with_its_line(model, batch):
    with pytest.raises(AssertionError) as failure, assert_gradients(model):
        model[1](model[0](batch).detach()).sum().backward()
    headline, explanation = str(failure.value).split("\n", 1)
    assert (
        headline == "Sequential.0.weight, Sequential.0.bias received no gradient (2 of 4 trainable tensors)."
    )
    assert "test_assert_gradients.py:" in explanation and "model[0](batch).detach()" in explanation


def test_a_leftover_gradient_does_not_count_and_is_kept(model, batch):
    model(batch).sum().backward()
    with pytest.raises(AssertionError, match="2 of 4"), assert_gradients(model):
        model.zero_grad(set_to_none=False)
        model[1](batch).sum().backward()
    assert model[0].weight.grad is not None


def test_a_leftover_nan_does_not_count_either():
    x = torch.ones(1, requires_grad=True)
    x.grad = torch.tensor([torch.nan])
    with assert_gradients(x):
        x.sum().backward()


def test_one_gradient_that_is_not_finite_fails():
    x = torch.zeros(2, requires_grad=True)
    with (
        pytest.raises(AssertionError, match=r"(?s)argument 1 .* not finite.*x\.sqrt\(\)"),
        assert_gradients(x),
    ):
        x.sqrt().sum().backward()
        x.grad = None
        x.sum().backward()


def test_frozen_parameters_are_passed_over_unless_there_is_nothing_else(model, batch):
    model[0].requires_grad_(False)
    with assert_gradients(model, model.parameters()):
        model(batch).sum().backward()
    with pytest.raises(AssertionError, match="nothing to assert"), assert_gradients(model[0]):
        model(batch).sum().backward()


def test_lazy_sparse_and_intermediate_tensors():
    model = nn.Sequential(nn.Embedding(5, 2, sparse=True), nn.LazyLinear(1))
    scale = torch.ones(1, requires_grad=True) * 2
    with assert_gradients(model, {"scale": scale}):
        (model(torch.tensor([1, 1])) * scale).sum().backward()
        model.zero_grad()


def test_gradients_assigned_by_a_functional_loop(model, batch):
    with assert_gradients(model):
        loss = lambda weights: torch.func.functional_call(model, weights, batch).sum()  # noqa: E731
        for name, gradient in torch.func.grad(loss)(model.state_dict()).items():
            model.get_parameter(name).grad = gradient


@pytest.mark.parametrize("arguments", [(), ("model",), (nn.Linear,), ([1.0],)])
def test_misuse(arguments):
    with pytest.raises(TypeError, match="assert_gradients"):
        assert_gradients(*arguments)


@pytest.mark.parametrize("stale", [False, True])
def test_a_layer_that_the_block_unfreezes_is_watched(model, batch, stale):
    if stale:
        model(batch).sum().backward()
    model[0].requires_grad_(False)
    with assert_gradients(model):
        assert not model[0].weight.requires_grad
        model.requires_grad_(True)
        model(batch).sum().backward()
        model.zero_grad()


def test_named_parameters_keep_their_names(model, batch):
    complaint = r"^0\.weight, 0\.bias received no gradient"
    with pytest.raises(AssertionError, match=complaint), assert_gradients(model.named_parameters()):
        model[1](batch).sum().backward()


def test_modules_of_one_class_are_told_apart(model, batch):
    complaint = r"^\(argument 2\)\.weight, \(argument 2\)\.bias received no gradient"
    with pytest.raises(AssertionError, match=complaint), assert_gradients(model[0], model[1]):
        model[0](batch).sum().backward()


def test_finite_gradients_whose_sum_overflows_fail(device):
    weight = torch.ones(1, dtype=torch.float16, device=device, requires_grad=True)
    with pytest.raises(AssertionError, match="not finite"), assert_gradients(weight):
        for _ in range(2):
            (weight * 60_000).backward()


@pytest.mark.filterwarnings("error")
def test_saving_a_watched_tensor_gives_no_warning(batch):
    with assert_gradients(batch.requires_grad_()):
        batch.sum().backward()
        torch.save(batch, io.BytesIO())


def test_a_frozen_layer_inside_a_transform(model, batch):
    model[0].requires_grad_(False)

    def never_trained(row):
        with assert_gradients(model):
            return model(row)

    with pytest.raises(AssertionError, match="2 of 2 trainable"):
        torch.func.vmap(never_trained)(batch)
