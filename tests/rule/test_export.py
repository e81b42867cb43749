"""Rules in exported programs."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import func
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from tests.interop.functions import Cube
from tests.rule.helpers import X, backward, exported, rule_with
from tests.rule.zoo import CASES, Sin, gradients, inputs_of, scalar
from torchrules import Rule, RuleError, from_function, opaque


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def reloaded(program):
    stored = io.BytesIO()
    torch.export.save(program, stored)
    return torch.export.load(io.BytesIO(stored.getvalue()))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_the_rule_survives_export(name, strict):
    torch.compiler.reset()
    case = CASES[name]
    example, inputs = tuple(inputs_of(case, 3, 4)), inputs_of(case, 5, 6)
    shapes = (tuple([Dim.AUTO] * x.dim() for x in example),)
    program = torch.export.export(Model(scalar(case.rule)), example, dynamic_shapes=shapes, strict=strict)
    model, reference = reloaded(program).module(), scalar(case.reference)
    assert_close(gradients(model, inputs), gradients(reference, inputs))
    assert_close(func.hessian(model)(*inputs), func.hessian(reference)(*inputs))
    with torch.inference_mode():
        assert_close(model(*inputs), reference(*inputs))


def test_decompositions_keep_the_rule():
    x = torch.randn(3)
    program = torch.export.export(Model(Sin.apply), (x.clone().requires_grad_(),))
    model = reloaded(program.run_decompositions()).module()
    assert_close(gradients(lambda x: model(x).sum(), [x]), (x.sin().sum(), (2 * x.cos(),)))


def test_a_rule_under_vmap_trains_until_it_is_decomposed():
    x = torch.randn(3)
    program = torch.export.export(Model(func.vmap(Sin.apply)), (x,))
    assert_close(gradients(lambda x: program.module()(x).sum(), [x]), (x.sin().sum(), (2 * x.cos(),)))
    lowered = reloaded(program.run_decompositions()).module()
    assert_close(lowered(x), x.sin())
    with pytest.raises(RuleError, match="before run_decompositions"):
        gradients(lambda x: lowered(x).sum(), [x])


def test_an_opaque_forward_needs_output_like():
    rule = type("Mine", (Rule,), {"forward": opaque(lambda x: x.sum()), "vjp": lambda grad: grad})
    with pytest.raises(RuleError, match="output_like"):
        torch.export.export(Model(rule.apply), (torch.ones(2),))


RULES = """
import torch, torchrules

class Apply(torchrules.Rule):
    def forward(x, *, f, dims, dtype):
        return f(x).flip(dims).to(dtype)
    def vjp(grad, dims):
        return 2 * grad.flip(dims)

def make(factor):
    class Scaled(torchrules.Rule):
        def forward(x):
            return x.round()
        def partials():
            return factor
    return Scaled

def halve(x, by=2):
    return x / by

BY_THREE, BY_FIVE = make(3), make(5)
"""
LOAD = """
import torch, torchrules
torchrules.Rule
x = torch.ones(2, requires_grad=True)
model = torch.export.load("good.pt2").module()
model(x).sum().backward()
print(x.grad.tolist(), model.function.weight.grad.tolist())
try:
    torch.export.load("lambda.pt2").module()(x)
except torchrules.RuleError as error:
    print(error)
"""


def test_training_in_a_new_process(tmp_path, monkeypatch):
    (tmp_path / "exported_rules.py").write_text(RULES)
    monkeypatch.syspath_prepend(tmp_path)
    import exported_rules as rules

    class Net(torch.nn.Module):
        def __init__(self, f):
            super().__init__()
            self.f, self.weight = f, torch.nn.Parameter(torch.tensor([1.0, 2.0]))

        def forward(self, x):
            return rules.BY_FIVE.apply(
                rules.Apply.apply(x * self.weight, f=self.f, dims=(0,), dtype=torch.float64)
            )

    for name, f in (("good", rules.halve), ("lambda", lambda x: x)):
        torch.export.save(torch.export.export(Model(Net(f)), (torch.ones(2),)), tmp_path / f"{name}.pt2")
    done = subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.startswith(
        "[10.0, 20.0] [10.0, 10.0]\nApply was exported with an argument that cannot"
    ), done.stderr


def test_key_format_1_still_runs():
    slots = [["tensor", 0, 1, None], ["constant", 1, 1, 3], ["constant", 1, 1, 0.0]]
    key = {"format": 1, "rule": "ScaledSin", "module": "tests.rule.zoo", "fingerprint": "", "local": "gone-0"}
    x = torch.randn(3)

    def run(x, **changes):
        return torch.ops.torchrules.apply(
            json.dumps({**key, "stays": False, "slots": slots, **changes}), [x], []
        )[0].sum()

    assert_close(gradients(run, [x]), (3 * x.sin().sum(), (6 * x.cos(),)))
    with pytest.raises(RuleError, match="no such rule is defined here"):
        run(x, rule="Missing")
    with pytest.raises(RuleError, match="newer torchrules"):
        run(x, format=2)


def test_a_converted_function_trains_in_a_new_process(tmp_path):
    program = torch.export.export(from_function(Cube).module(), (torch.ones(()),))
    torch.export.save(program, tmp_path / "cube.pt2")
    script = "import sys, torch, torchrules; torchrules.Rule; "
    script += "print(torch.func.grad(torch.export.load(sys.argv[1]).module())(torch.tensor(2.0)))"
    command = [sys.executable, "-c", script, tmp_path / "cube.pt2"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.strip() == "tensor(12.)", done.stderr


class Product(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x @ x)
    backward = staticmethod(lambda ctx, grad: grad * 2)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("is_converted", [False, True])
def test_a_rule_inside_autocast(is_converted, strict):
    rule = from_function(Product) if is_converted else rule_with(lambda x: x @ x, vjp=lambda grad: grad * 2)
    layer, x = torch.nn.Linear(2, 2), torch.eye(2) + 1

    def call(x):
        with torch.autocast("cpu"):
            return rule.apply(layer(x)) + rule.apply(x)

    model = type("Mixed", (torch.nn.Module,), {"forward": lambda self, x: call(x)})()
    model.layer = layer
    program = torch.export.export(model, (x,), strict=strict)
    for module in (program.module(), program.run_decompositions().module()):
        assert_close((module(x), backward(module, x)), (call(x), backward(call, x)))


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_keeps_the_rule(mode, pre_dispatch):
    rule = rule_with(lambda x: x.round(), partials=lambda: 5)
    graph = make_fx(lambda x: rule.apply(x) * 2, tracing_mode=mode, pre_dispatch=pre_dispatch)(X)
    assert backward(graph).tolist() == [10, 10, 10]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x[x > 0].sum() * x,
        lambda x: x * x.max().item(),
        lambda x: x.nonzero().sum() + x,
        lambda x: x[x > 0] * x.masked_select(x < 0).sum(),
    ],
)
def test_sizes_and_numbers_that_depend_on_values_inside_forward(forward, strict):
    rule = type("Inner", (Rule,), {"forward": forward, "vjp": lambda grad, x: 3 * x * grad.sum()})
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: rule.apply(x).mean()})()
    program = torch.export.export(model, (torch.tensor([1.0, -1.0, 0.0, -2.0]),), strict=strict)
    for module in (program.module(), program.run_decompositions().module()):
        x = torch.tensor([1.0, 2.0, -3.0, 4.0], requires_grad=True)
        out = module(x)
        assert_close((out, torch.autograd.grad(out, x)[0]), (forward(x).mean(), 3 * x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("number", [lambda x: (x > 0).sum().item(), lambda x: (x.max().item(), 1)])
def test_a_returned_number_that_depends_on_values_is_refused(number, strict):
    rule = type("Counts", (Rule,), {"forward": lambda x: (x * 2, number(x)), "vjp": lambda grad: grad[0]})
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: rule.apply(x)})()
    with pytest.raises(RuntimeError, match="forward returns a Python number"):
        torch.export.export(model, (torch.ones(3),), strict=strict)


def test_exporting_leaves_a_rules_counts_and_caches_as_they_were():
    table, filled, cache, calls = torch.zeros(8).double(), set(), {}, []

    def scale(size):
        if size not in filled:
            table[size] = 1 / size
            filled.add(size)
        return table[size] * cache.setdefault(size, torch.ones(size))

    rule = rule_with(
        lambda x: (calls.append(1), x * scale(len(x)))[1], vjp=lambda grad: grad * scale(len(grad))
    )
    program = exported(rule.apply).module()
    assert (filled, cache, calls) == (set(), {}, [])
    assert_close(backward(program), torch.full_like(X, 1 / 3))
    assert calls == [1]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("is_read", [False, True])
def test_a_tensor_that_forward_stores_may_not_be_read_by_the_model(is_read, strict):
    state, x = {"scale": torch.ones(())}, torch.tensor([1.0, 4.0])
    rule = rule_with(lambda x: state.update(scale=x.max()) or x * 2, partials=lambda: 2)

    class Model(torch.nn.Module):
        def forward(self, x):
            return rule.apply(x) / (state["scale"] if is_read else 2)

    if is_read:
        with pytest.raises(RuleError, match="stores a tensor where the model can read it"):
            torch.export.export(Model(), (x,), strict=strict)
    else:
        assert torch.export.export(Model(), (x,), strict=strict).module()(x).tolist() == [1, 4]
        assert state["scale"] == 4


def test_an_export_leaves_no_tensor_in_an_argument():
    def forward(x, *, cache):
        return x * cache.setdefault("mask", x > 0)

    cache, rule = {}, rule_with(forward, partials=lambda x: x > 0)
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: rule.apply(x, cache=cache)})()
    with pytest.raises(RuleError, match="stores a tensor"):
        torch.export.export(model, (torch.ones(2),))
    assert cache == {}


def test_the_model_finds_the_number_that_forward_stored():
    state = {"size": 1}
    in_a_global = rule_with(lambda x: state.update(size=len(x)) or 2 * x, partials=lambda: 2)
    in_an_option = rule_with(lambda x, *, info: info.update(size=len(x)) or 2 * x, partials=lambda: 2)

    def with_an_option(x):
        info = {"size": 1}
        return in_an_option.apply(x, info=info) / info["size"]

    for model in (with_an_option, lambda x: in_a_global.apply(x) / state["size"]):
        program = exported(model).module()
        assert state == {"size": 1}
        assert_close(backward(program), torch.full_like(X, 2 / 3))


def test_a_strict_export_refuses_to_read_that_number():
    state = {"size": 1}
    rule = rule_with(lambda x: state.update(size=len(x)) or 2 * x, partials=lambda: 2)
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: rule.apply(x) / state["size"]})()
    with pytest.raises(RuntimeError, match="changes something that the model reads too"):
        torch.export.export(model, (X,), strict=True)


def test_a_returned_setting_may_not_change_after_the_export():
    config = {"scale": 2.0}
    rule = rule_with(lambda x: (x * config["scale"], config["scale"]), vjp=lambda grad: grad[0])
    program = exported(lambda x: torch.div(*rule.apply(x))).module()
    assert_close(program(X), X)
    config["scale"] = 8.0
    with pytest.raises(RuleError, match=r"returned the number 8\.0, but the program was exported for 2\.0"):
        program(X)


def test_a_float_that_depends_on_values_is_refused_as_an_option():
    rule = rule_with(lambda x, *, scale: x * scale, partials=lambda scale: scale)
    with pytest.raises(RuleError, match="is given a number that depends on values"):
        exported(lambda x: rule.apply(x, scale=x.max().item()))


def test_exporting_leaves_a_count_in_a_tensor_as_it_was():
    calls = torch.zeros(())
    program = exported(rule_with(lambda x: (calls.add_(1), 2 * x)[1], partials=lambda: 2).apply).module()
    assert calls == 0
    assert (backward(program).tolist(), calls) == ([2] * 3, 1)
