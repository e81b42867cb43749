"""Rules under torch.compile."""

import os
import re
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from torch import func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchrules
from tests.rule import helpers
from tests.rule.helpers import X, rule_with
from tests.rule.test_runtime import Dropout, OpaqueDropout
from tests.rule.zoo import CASES, ScaledSin, Sin, gradients, inputs_of, scalar
from torchrules import Rule, RuleError, keep, opaque


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(f, backend="aot_eager", **settings):
    return torch.compile(f, backend=backend, fullgraph=True, **settings)


def slope(f, *rest):
    return gradients(lambda x: f(x, *rest).sum(), [X])[1][0]


@pytest.mark.parametrize("name", CASES)
def test_dynamic_shapes_compile_once(name):
    case = CASES[name]
    counter = CompileCounterWithBackend("aot_eager")
    loss = compiled(scalar(case.rule), counter, dynamic=True)
    for rows, columns in ((3, 4), (5, 7)):
        inputs = inputs_of(case, rows, columns)
        assert_close(gradients(loss, inputs), gradients(scalar(case.reference), inputs))
    assert counter.frame_count == 1


def per_example(loss):
    return lambda x, *rest: func.vmap(lambda x: func.grad(loss)(x, *rest))(torch.stack([x, x.cos()]))


@pytest.mark.parametrize(
    "name", ["from-out", "opaque-elementwise", "vjp", "jvp", "opaque", "recompute", "outputs", "written-vmap"]
)
def test_compile_around_transforms(name):
    def everything(f):
        loss = scalar(f)
        return lambda *x: (per_example(loss)(*x), func.jacfwd(func.jacfwd(loss))(*x), func.hessian(loss)(*x))

    case = CASES[name]
    inputs = inputs_of(case, 1, 2)
    assert_close(compiled(everything(case.rule))(*inputs), everything(case.reference)(*inputs))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_forward_ad_inside_and_outside(backend):
    def inside(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(Sin.apply(forward_ad.make_dual(x, torch.ones_like(x)))).tangent

    assert_close(compiled(inside, backend)(X), 2 * X.cos())
    # From 2.14 torch runs a function on dual tensors uncompiled, which fullgraph=True forbids.
    outside = torch.compile(
        lambda x: Sin.apply(x) * 3, backend=backend, fullgraph=torch.__version__ < (2, 14)
    )
    outside(X)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(outside(forward_ad.make_dual(X, torch.ones_like(X)))).tangent
    assert_close(tangent, 6 * X.cos())


def test_inductor(device):
    names = [
        "broadcast",
        "jvp",
        "outputs",
        "identity",
        *(["opaque", "opaque-elementwise"] if device.type == "cpu" else []),
    ]
    inputs = inputs_of(CASES["broadcast"], device=device)

    def total(role):
        functions = [(scalar(getattr(CASES[name], role)), len(CASES[name].shapes(1, 1))) for name in names]
        return lambda *x: sum(f(*x[:count]) for f, count in functions)

    assert_close(
        gradients(compiled(total("rule"), "inductor"), inputs), gradients(total("reference"), inputs)
    )


def test_a_traceable_rule_leaves_only_torch_ops():
    targets = []

    def record(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return graph

    slope(compiled(lambda x: Sin.function.apply(x) + Sin.apply(x), aot_autograd(fw_compiler=record)))
    assert {"aten.sin.default", "aten.cos.default"} <= set(targets)
    assert not [target for target in targets if "torchrules" in target]


@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["traceable", "opaque"])
def test_a_scheduled_option_does_not_recompile_each_step(mark):
    rule = rule_with(mark(lambda x, *, strength: x * strength), partials=lambda strength: -strength)
    layer = rule.module(strength=0.5)
    for call in (lambda x, strength: rule.apply(x, strength=strength), lambda x, strength: layer(x)):
        counter = CompileCounterWithBackend("aot_eager")
        f = compiled(call, counter)
        for step in range(6):
            layer.strength = strength = 0.1 * (step + 1)
            assert_close(f(X.clone().requires_grad_(), strength), X * strength)
            assert_close(slope(f, strength), torch.full_like(X, -strength))
        assert counter.frame_count <= 2


def test_an_option_that_is_branched_on_recompiles():
    rule = rule_with(lambda x, *, k: x.clamp(max=k), partials=lambda x, k: (x < k) * (2 if k > 1 else 3))
    f = compiled(lambda x, k: rule.apply(x, k=k))
    for k in (0.1, 0.5, 1.5, 2.5):
        assert_close(slope(f, k), (k > X).double() * (2 if k > 1 else 3))


def test_sizes_functions_and_tensors_as_options():
    rule = rule_with(
        lambda x, *, shape, f, k: f(x).reshape(shape) * k, vjp=lambda grad, x, k: grad.view_as(x) * k
    )
    f = compiled(lambda x, k: rule.apply(x, shape=(1, x.shape[0]), f=lambda x: x.sin(), k=k), dynamic=True)
    assert_close(slope(f, torch.tensor(3.0)), torch.full_like(X, 3))


FACTOR = 2.0


def helper(grad):
    return FACTOR * grad


def test_edits_in_this_process_recompile(monkeypatch):
    class Edited(Rule):
        extra = 0.0

        def forward(x):
            return x.sin()

        def vjp(grad):
            return helper(grad) + Edited.extra * grad + constant * grad

    constant = torch.zeros(())
    f = compiled(lambda x: Edited.apply(x))
    assert slope(f)[0] == 2
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    assert slope(f)[0] == 3
    monkeypatch.setitem(globals(), "helper", lambda grad: 4 * grad)
    assert slope(f)[0] == 4
    Edited.extra = 1.0
    assert slope(f)[0] == 5
    constant.fill_(1)
    assert slope(f)[0] == 6
    Edited.vjp = lambda grad: 7 * grad
    assert slope(f)[0] == 7
    Edited = rule_with(vjp=lambda grad: 8 * grad)
    assert slope(f)[0] == 8


def test_a_rule_that_counts_its_calls_does_not_recompile():
    calls, counts = [], {"vjp": 0}

    def vjp(grad):
        calls.append(1)
        counts["vjp"] += 1
        return grad

    counter = CompileCounterWithBackend("eager")
    f = compiled(rule_with(vjp=vjp).apply, counter)
    for _ in range(3):
        slope(f)
    assert (counter.frame_count, counts["vjp"]) == (1, 3)


SCRIPT = """
import torch, torchrules, helper

class Edited(torchrules.Rule):
    def forward(x):
        return x * 1
    def vjp(grad):
        return helper.scaled(grad)

class Model(torch.nn.Module):
    def forward(self, x):
        return Edited.apply(x)

x = torch.ones(2, requires_grad=True)
if not __import__("os").path.exists("model.pt2"):
    torch.export.save(torch.export.export(Model(), (x,)), "model.pt2")
for model in (Model(), torch.export.load("model.pt2").module()):
    print(torch.autograd.grad(torch.compile(model, fullgraph=True)(x).sum(), x)[0][0].item())
"""


def printed_with(factor, folder):
    """What `train.py` prints in a new process, once its helper has been edited to use this factor."""
    (folder / "helper.py").write_text(f"def scaled(grad):\n    return {factor} * grad\n")
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(
        [sys.executable, "train.py"], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("call", ["{}(x)", "torch.utils.checkpoint.checkpoint({}, x, use_reentrant=False)"])
def test_the_disk_cache_never_serves_an_edited_helper(tmp_path, call):
    (tmp_path / "train.py").write_text(re.sub(r"(\w+\.apply)\(x\)", call.format(r"\1"), SCRIPT))
    for factor in (2.0, 3.0):
        assert printed_with(factor, tmp_path) == [str(factor)] * 2


OVERRIDING = """
import torch, torchrules, helper

class Edited(torchrules.Rule):
    def forward(x):
        return x.tanh()
    def vjp(grad):
        return helper.scaled(grad)

def step(x):
    return torch.gru_cell(x, torch.zeros(1, 1), torch.tensor([[0.0], [0.0], [2.0]]), torch.zeros(3, 1))

x = torch.ones(1, 1, requires_grad=True)
run = torch.compile(lambda x: torch.utils.checkpoint.checkpoint(step, x, use_reentrant=False), fullgraph=True)
with torchrules.override(torch.tanh, Edited):
    print(torch.autograd.grad(run(x), x)[0].item())
"""


def test_nor_a_helper_of_a_rule_inside_a_composite_in_a_checkpoint(tmp_path):
    (tmp_path / "train.py").write_text(OVERRIDING)
    for factor in (2.0, 3.0):
        assert printed_with(factor, tmp_path) == [str(factor)]


WEIGHT = torch.ones(3, requires_grad=True)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"forward": lambda x: x * WEIGHT, "partials": lambda: 1}, "`WEIGHT`"),
        ({"forward": lambda x: x.mul_(2), "partials": lambda: 1}, "in place"),
        ({"forward": lambda x: torch.as_tensor(x.numpy()), "partials": lambda: 1}, "opaque"),
        ({"forward": opaque(lambda x: x.sum()), "vjp": lambda grad: grad}, "output_like"),
        ({"forward": opaque(lambda x: x * WEIGHT), "partials": lambda: 1}, "`WEIGHT`"),
        (
            {"forward": opaque(lambda x: x[1:]), "output_like": lambda x: x, "vjp": lambda grad: grad},
            "told to expect",
        ),
        ({"vjp": lambda grad: None}, "returned None"),
        ({"vjp": lambda grad: grad.mul_(2)}, "in place"),
        ({"jvp": lambda tangent: tangent.abs()}, "linear"),
        ({"jvp": lambda tangent, x: tangent + x}, "linear"),
    ],
)
def test_mistakes_are_still_rule_errors(members, message):
    rule = rule_with(**members)
    with pytest.raises(RuleError, match=f"Mine(.|\n)*{message}"):
        slope(compiled(lambda x: rule.apply(x * 1)))


def masked(grad, x):
    grad = grad.clone()
    grad[x.abs() > 1] = 0
    return grad


@pytest.mark.parametrize(
    "members",
    [
        {"vjp": masked},
        {"vjp": lambda grad, x: grad * (x.abs() < 1) if grad.sum() > 0 else grad},
        {"partials": lambda x: torch.as_tensor(np.abs(x.numpy()) < 1)},
    ],
)
def test_a_derivative_that_cannot_be_traced_still_runs(members):
    assert slope(compiled(rule_with(**members).apply)).tolist() == [1, 1, 0]


@pytest.mark.parametrize("forward", [lambda x: x if x.sum() > 0 else -x, opaque(lambda x: x * 1)])
def test_a_forward_that_cannot_be_traced_breaks_the_graph(forward):
    rule = rule_with(forward, vjp=lambda grad: 2 * grad)
    counter = CompileCounterWithBackend("aot_eager")
    assert_close(slope(torch.compile(lambda x: rule.apply(x * 3).sin(), backend=counter)), 6 * (3 * X).cos())
    assert counter.frame_count == 2


@pytest.mark.skipif(torch.__version__ >= (2, 14), reason="torch no longer compiles for dual tensors")
def test_dual_tensors_from_outside_are_refused_on_inductor():
    with forward_ad.dual_level(), pytest.raises(RuleError, match="inside the compiled function"):
        torch.compile(lambda x: Sin.apply(x) * 2)(forward_ad.make_dual(X, X))


def test_a_higher_derivative_is_refused_only_when_it_is_taken():
    rule = rule_with(lambda x: keep(x.sin(), c=x.cos()), partials=lambda c: c)
    found = compiled(func.vmap(func.grad(rule.apply)))(X.clone().requires_grad_())
    assert_close(found, X.cos())
    with pytest.raises(RuleError, match="residual `c`"):
        found.sum().backward()


@pytest.mark.parametrize("name", ["partials", "vjp", "jvp"])
def test_opaque_derivatives(name):
    def linear(seed, x):
        return torch.as_tensor(2 * seed.numpy() * np.cos(x.numpy()))

    rule = rule_with(
        **{name: opaque((lambda x: linear(torch.ones_like(x), x)) if name == "partials" else linear)}
    )
    assert_close(slope(compiled(rule.apply, dynamic=True)), 2 * X.cos())
    both = compiled(lambda x: (func.jacfwd(rule.apply)(x).diagonal(), func.vmap(func.grad(rule.apply))(x)))
    assert_close(both(X), (2 * X.cos(), 2 * X.cos()))


@pytest.mark.parametrize("rule", [Dropout, OpaqueDropout])
def test_random_forwards_are_neither_merged_nor_redrawn(rule):
    def difference(x):
        return rule.apply(x) - rule.apply(x)

    for f in (difference, lambda x: checkpoint(difference, x, use_reentrant=False)):
        x = torch.ones(6, requires_grad=True)
        out = compiled(f)(x)
        out.sum().backward()
        assert out.all()
        assert_close(x.grad, out)


def test_graph_breaks_around_a_rule():
    def f(x):
        y = ScaledSin.apply(x, 2.0)
        torch._dynamo.graph_break()
        return Sin.apply(y)

    assert_close(
        slope(torch.compile(f, backend="aot_eager")), 8 * (2 * (X + 0.5).sin()).cos() * (X + 0.5).cos()
    )


def test_structured_outputs_and_autograd_rules():
    named = rule_with(lambda x: {"sin": x.sin(), "count": 3}, vjp=lambda grad: 2 * grad["sin"])
    plain = rule_with(derivative="autograd")
    f = compiled(lambda x: named.apply(x)["sin"] * named.apply(x)["count"] + plain.apply(x))
    assert_close(slope(f), 6 + X.cos())


def test_an_array_as_an_option_is_the_array_of_each_call():
    rule = helpers.rule_with(
        lambda x, *, k: x * torch.as_tensor(k) * len(k), partials=lambda k: torch.as_tensor(k) * len(k)
    )
    f = helpers.compiled(lambda x, k: rule.apply(x, k=k), fullgraph=False)
    for k in (np.arange(3.0), np.ones(3), np.full(1, 2.0)):
        assert_close(helpers.backward(lambda x, k=k: f(x, k)), (torch.as_tensor(k) * len(k)).expand(3))


def test_a_derivative_that_fails_under_the_tracer_runs_as_python():
    rule = helpers.rule_with(vjp=lambda grad, x: grad * torch.tensor([each.cos() for each in x]))
    assert_close(helpers.backward(helpers.compiled(rule.apply)), helpers.X.cos())


def test_a_sparse_gradient_is_dense_in_a_graph():
    def vjp(grad, table, rows):
        return torchrules.vjp(lambda table: table(rows), table)[1](grad)[0], 0

    rule, table = (
        helpers.rule_with(lambda table, rows: table(rows), vjp=vjp),
        torch.nn.Embedding(2, 1, sparse=True),
    )
    helpers.compiled(lambda rows: rule.apply(table, rows))(torch.tensor([1, 1])).sum().backward()
    assert table.weight.grad.tolist() == [[0], [2]]


def test_a_rule_that_compiled_code_defines():
    def quantized(x, levels):
        class Quantize(Rule):
            surrogate = True

            def forward(x):
                return (x * levels).round() / levels

            def partials():
                return levels

        return Quantize.apply(x)

    run = torch.compile(quantized, backend="aot_eager")
    for levels in (2, 4):
        x = torch.tensor([0.3], requires_grad=True)
        (out := run(x, levels)).backward()
        assert (out.item(), x.grad.item()) == (1 / levels, levels)


def test_a_rule_that_picks_a_helper_from_its_globals(monkeypatch):
    source = "def tripled(x):\n    return 3 * x\n\ndef forward(x, *, name):\n    return globals()[name](x)"
    monkeypatch.setitem(sys.modules, "picking", module := types.ModuleType("picking"))
    namespace, module.sys = vars(module), sys
    exec(source, namespace)
    namespace["rule"] = rule_with(namespace["forward"], partials=lambda: 5)
    exec("def run(x):\n    return rule.apply(x, name='tripled')", namespace)
    torch.compiler.reset()
    assert_close(
        helpers.backward(torch.compile(namespace["run"], backend="aot_eager")), torch.full_like(X, 5)
    )
    assert len(namespace["rule"]._runner.definition.reach().contents) < 100


def test_compiled_code_may_catch_what_forward_raises():
    def forward(x):
        if x.dim() != 2:
            raise ValueError("not a matrix")
        return x

    rule = rule_with(forward, partials=lambda: 1)

    def with_a_fallback(x):
        try:
            return rule.apply(x)
        except ValueError:
            return 3 * x

    assert helpers.backward(helpers.compiled(with_a_fallback, fullgraph=False)).tolist() == [3] * 3
