"""`from_function` and `override` on other people's code, unedited."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.interop.agreement import assert_agrees
from torchrules import Rule, from_function, override

pytestmark = pytest.mark.frameworks

TARGET = torch.tensor([0, 3])


@pytest.mark.parametrize(
    ("module", "name", "rest"),
    [
        ("entmax.activations", "SparsemaxFunction", (-1,)),
        ("entmax.activations", "Entmax15Function", (-1, 2)),
        ("entmax.root_finding", "EntmaxBisectFunction", (1.3,)),
        ("entmax.root_finding", "SparsemaxBisectFunction", ()),
        ("entmax.root_finding", "NormmaxBisectFunction", ()),
        ("entmax.root_finding", "BudgetBisectFunction", ()),
        ("entmax.losses", "SparsemaxLossFunction", (TARGET,)),
        ("entmax.losses", "Entmax15LossFunction", (TARGET,)),
        ("entmax.losses", "EntmaxBisectLossFunction", (TARGET,)),
        ("snntorch.surrogate", "StraightThroughEstimator", ()),
        ("snntorch.surrogate", "Triangular", (1.0,)),
        ("snntorch.surrogate", "FastSigmoid", (25,)),
        ("snntorch.surrogate", "ATan", (2.0,)),
        ("snntorch.surrogate", "Sigmoid", (25,)),
        ("snntorch.surrogate", "SpikeRateEscape", (1, 25)),
        ("snntorch.surrogate", "SparseFastSigmoid", (25, 1)),
        ("kornia.losses.focal", "_TargetLogSoftmax", (TARGET[:, None], None)),
    ],
)
def test_agrees_with_the_functions_own_backward(module, name, rest):
    function = getattr(pytest.importorskip(module), name, None) or pytest.skip(f"this version has no {name}")
    rule = from_function(function)
    assert_agrees(lambda x: function.apply(x, *rest), lambda x: rule.apply(x, *rest), torch.randn(3, 2, 4))


def test_kornias_null_space():
    function = pytest.importorskip("kornia.geometry.epipolar.essential")._NullSpaceBasis
    rule = from_function(function)
    assert_agrees(
        lambda x: function.apply(x)[0], lambda x: rule.apply(x)[0], torch.randn(2, 1, 5, 9).double()
    )


def converting(monkeypatch, function, call):
    def converted(x):
        with monkeypatch.context() as patch:
            patch.setattr(function, "apply", from_function(function).apply)
            return call(x)

    return converted


def test_an_adjoint_solver_trains_its_module(monkeypatch):
    adjoint = pytest.importorskip("torchdiffeq._impl.adjoint")

    class Field(nn.Linear):
        def forward(self, t, y):
            return super().forward(y).tanh()

    field, y = Field(2, 2), torch.randn(2)

    def solve(y):
        return adjoint.odeint_adjoint(field, y, torch.tensor([0.0, 1.0]))[-1].sum()

    expected = torch.autograd.grad(solve(y), field.weight)
    assert_close(
        torch.autograd.grad(converting(monkeypatch, adjoint.OdeintAdjointMethod, solve)(y), field.weight),
        expected,
    )


def test_a_linear_operator(monkeypatch):
    library = pytest.importorskip("linear_operator")

    def solve(root):
        return library.to_linear_operator(root @ root.mT + torch.eye(3)).solve(torch.ones(3, 1).double())

    function = library.functions._solve.Solve
    assert_agrees(solve, converting(monkeypatch, function, solve), torch.randn(2, 3, 3).double())


def test_override_reaches_into_a_third_party_model():
    transformers = pytest.importorskip("transformers")

    class Blocked(Rule):
        surrogate = True

        def forward(x):
            return nn.functional.silu(x)

        def partials():
            return 0

    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    model.gradient_checkpointing_enable()
    with override(nn.functional.silu, Blocked):
        loss = model(TARGET[None], use_cache=False).last_hidden_state.sum()
    loss.backward()
    assert not model.layers[0].mlp.gate_proj.weight.grad.any()
    assert model.layers[0].mlp.up_proj.weight.grad.any()
