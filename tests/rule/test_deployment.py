"""`decompositions()` and ONNX replace each rule by its `forward`."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchrules
from tests.conftest import IS_OLDEST_TORCH
from tests.rule.helpers import UNPROVABLE, rule_with
from torchrules import Rule, RuleError, keep, opaque

LEVELS = torch.tensor(4.0)


class Round(Rule):
    def forward(x, *, needs):
        return keep((x * UNPROVABLE(LEVELS)).round_() / LEVELS, mask=x > 0 if needs.x else None)

    def partials(mask):
        return mask


class Observe(Rule):
    mutates = ("x", "top")
    nondifferentiable = ("out[1]",)

    def forward(x, *, top, gain):
        top.copy_(top.maximum(x.abs().amax()))
        return x.copy_(Round.apply(x * gain)), x @ torch.tensor([1.0, -2.0, 0.5])

    def vjp(grad):
        return grad[0]


Same = rule_with(lambda x: x, partials=lambda: -1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)
        self.register_buffer("top", torch.zeros(()))

    def forward(self, x):
        hidden = x @ Round.apply(self.layer.weight).T
        _, total = Observe.apply(hidden, top=self.top, gain=1.5)
        return Same.apply(hidden).mul_(2) + hidden + total[:, None] + self.top


def decomposed(model, *inputs, **settings):
    return torch.export.export(model, inputs, **settings).run_decompositions(torchrules.decompositions())


@pytest.mark.parametrize("strict", [False, True])
def test_a_decomposed_program_is_functional_and_computes_the_same(strict):
    model, rows = Model(), torch.export.Dim("rows")
    program = decomposed(model, torch.randn(2, 4), dynamic_shapes=[{0: rows}], strict=strict)
    ops = [node.target for node in program.graph.nodes if hasattr(node.target, "namespace")]
    assert {op.namespace for op in ops} == {"aten"} and not any(op.name().endswith("_") for op in ops)
    module, twin = program.module(), Model()
    twin.load_state_dict(model.state_dict())
    for x in (9 * torch.randn(5, 4), torch.randn(3, 4)):
        assert_close(module(x), twin(x))


def test_it_runs_without_torchrules(tmp_path):
    model, x = Model(), torch.randn(2, 4)
    torch.export.save(decomposed(model, x), tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "example.pt")
    script = (
        "import sys, torch; sys.modules['torchrules'] = None; x, y = torch.load('example.pt'); "
        "torch.testing.assert_close(torch.export.load('model.pt2').module()(x), y)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def applying(function):
    return type("Model", (nn.Linear,), {"forward": function})(2, 2)


def test_it_keeps_autocast():
    product = rule_with(lambda x, w: x @ w, vjp=lambda grad: (0, 0))

    def forward(self, x):
        with torch.autocast("cpu"):
            return product.apply(x, self.weight)

    model, x = applying(forward), torch.randn(2, 2)
    lowered = torch.export.export(model, (x,)).run_decompositions()
    for program in (decomposed(model, x), lowered.run_decompositions(torchrules.decompositions())):
        assert_close(program.module()(x), model(x))


def test_what_cannot_be_turned_into_ops_is_refused():
    hidden = rule_with(opaque(lambda x: x.sin()), partials=lambda: 1)
    with pytest.raises(RuleError, match="is opaque, so it cannot be turned into"):
        decomposed(applying(lambda self, x: hidden.apply(x)), torch.ones(2))

    scaled = rule_with(lambda w: w * getattr(w, "scale", 1), partials=lambda: 1)
    model = applying(lambda self, x: x @ scaled.apply(self.weight))
    model.weight.scale = torch.tensor(3.0)
    with pytest.raises(RuleError, match="attribute `scale`"):
        decomposed(model, torch.ones(2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["module", "program", "TorchScript"])
def test_onnx(how, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    if IS_OLDEST_TORCH and how != "TorchScript":
        pytest.skip("with today's onnxscript, torch cannot export a product with a number")
    scaled = rule_with(lambda w: w * getattr(w, "scale", 1), partials=lambda: 1)
    model = applying(lambda self, x: Same.apply(Round.apply(x @ scaled.apply(self.weight))).mul_(2)).eval()
    if how != "program":
        model.weight.scale = 3
    example, x = torch.randn(3, 2), torch.randn(3, 2)
    source = torch.export.export(model, (example,)) if how == "program" else model
    torch.onnx.export(source, (example,), tmp_path / "m.onnx", dynamo=how != "TorchScript", verbose=False)
    session = runtime.InferenceSession(tmp_path / "m.onnx")
    (y,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close(torch.from_numpy(y), model(x))
