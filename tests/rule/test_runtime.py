"""Rules among the rest of torch: memory, grad modes, autocast, threads, pickling, randomness."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
import torch
from torch import func
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchrules
from tests.rule.zoo import (
    CASES,
    Exp,
    Identity,
    NumpySin,
    Project,
    ScaledSin,
    Sin,
    gradients,
    inputs_of,
    scalar,
)
from torchrules import Rule, RuleError, keep, opaque


@pytest.mark.parametrize("name", CASES)
def test_saved_tensors_are_freed_without_the_collector(name):
    case = CASES[name]
    gradients(scalar(case.rule), inputs_of(case))
    gc.disable()
    try:
        for backward in (True, False):
            inputs = [x.requires_grad_() * 1 for x in inputs_of(case)]
            out = case.rule(*inputs)
            alive = [weakref.ref(tensor) for tensor in (*inputs, out)]
            if backward:
                out.sum().backward()
            del inputs, out
            assert [ref() for ref in alive] == [None] * len(alive)
    finally:
        gc.enable()


def test_only_what_is_asked_for_is_saved():
    x = torch.randn(3, requires_grad=True)
    for rule, count in ((Identity, 0), (Sin, 1), (Exp, 1)):
        for _ in range(2):
            packed = []
            with torch.autograd.graph.saved_tensors_hooks(
                lambda t, packed=packed: packed.append(0), lambda t: t
            ):
                out = rule.apply(x)
            assert len(packed) == count
            assert out.grad_fn.name() == f"{rule.__name__}Backward"


@pytest.mark.parametrize(
    "forward", [lambda x: x, lambda x: x.view(-1), lambda x: x.detach(), lambda x: (x * 1)[:]]
)
def test_an_output_may_be_changed_in_place(forward):
    rule = type("Alias", (Rule,), {"forward": forward, "partials": lambda: 1})
    x = torch.tensor([1.0, 2.0])

    def f(x):
        y = x * 1
        return rule.apply(y).mul_(3) + y

    for _ in range(2):
        assert_close(gradients(lambda x: f(x).sum(), [x]), (torch.tensor(12.0), (torch.full((2,), 4.0),)))
    assert_close(func.jvp(f, (x,), (x,)), (4 * x, 4 * x))


def test_a_saved_input_that_is_changed_later_is_noticed():
    for _ in range(2):
        x = torch.ones(2, requires_grad=True) * 1
        out = Sin.apply(x)
        x.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def test_a_saved_constant_that_is_changed_later_is_noticed():
    members = {"nondifferentiable": ("k",), "forward": lambda x, k: x * k, "partials": lambda k: (k, None)}
    rule = type("Scale", (Rule,), members)
    for _ in range(2):
        x, k = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True) * 1
        out = rule.apply(x, k)
        k.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def test_a_closure_keeps_the_values_it_had_in_forward():
    rule = type("Apply", (Rule,), {"forward": lambda x, *, f: f(x), "vjp": lambda grad, f: f(grad)})
    x, total = torch.ones((), requires_grad=True), 0
    for k in (1, 10, 100):
        total = total + rule.apply(x, f=lambda z: k * z)  # noqa: B023 (the mistake that is being survived)
    assert torch.autograd.grad(total, x)[0] == 111


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CASES)
def test_without_gradients(name, mode):
    case = CASES[name]
    inputs = [x.requires_grad_() for x in inputs_of(case)]
    case.rule(*inputs)
    with mode():
        for given in (inputs, [x * 1 for x in inputs]):
            out = case.rule(*given)
            assert not out.requires_grad
            assert_close(out, case.reference(*given))


def test_no_grad_inside_and_outside_a_transform():
    x = torch.tensor(0.5, requires_grad=True)
    assert func.grad(lambda x: x + torch.no_grad()(Sin.apply)(x))(x) == 1
    with torch.no_grad():
        found = func.grad(Sin.apply)(x)
        assert_close(func.jacfwd(Project.apply)(x.view(1, 1), x.view(1, 1)).flatten(), x.cos().view(1))
    assert not found.requires_grad


def test_the_derivative_runs_under_the_autocast_of_forward(device):
    x, weight = (torch.randn(4, 4, device=device, requires_grad=True) for _ in range(2))
    with torch.autocast(device.type, torch.bfloat16):
        out, expected = Project.apply(x, weight), 2 * (x.sin() @ weight)
    assert out.dtype is torch.bfloat16
    assert_close(*(torch.autograd.grad(y.sum(), (x, weight)) for y in (out, expected)), rtol=0.02, atol=0.05)
    out, expected = Project.apply(x, weight).sum(), torch.autograd.grad(2 * (x.sin() @ weight).sum(), x)
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(torch.autograd.grad(out, x), expected)


def test_threads():
    def work(name):
        case = CASES[name]
        inputs = inputs_of(case)
        for _ in range(5):
            assert_close(gradients(scalar(case.rule), inputs), gradients(scalar(case.reference), inputs))
            assert_close(*(func.jacrev(func.grad(scalar(f)))(*inputs) for f in (case.rule, case.reference)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, CASES))


def test_batched_cotangents():
    x = torch.randn(3, dtype=torch.float64)
    for name in ("partials", "from-out", "identity", "recompute"):
        case = CASES[name]
        jacobians = (
            torch.autograd.functional.jacobian(f, x, vectorize=True) for f in (case.rule, case.reference)
        )
        assert_close(*jacobians)


def test_batched_cotangents_reach_opaque_methods_and_nested_rules():
    x = torch.randn(3)
    double = type("Double", (Rule,), {"forward": opaque(lambda x: 2 * x), "partials": lambda: 2})
    for vjp in (opaque(lambda grad: torch.as_tensor(2 * grad.numpy())), lambda grad: double.apply(grad)):
        rule = type("Mine", (Rule,), {"forward": lambda x: x.sin(), "vjp": vjp})
        assert_close(torch.autograd.functional.jacobian(rule.apply, x, vectorize=True), 2 * torch.eye(3))


def test_a_local_rule_travels_by_cloudpickle():
    class Local(Rule):
        def forward(x, *, k):
            return x.round()

        def partials(k):
            return k

    Local.apply(torch.ones(1), k=1)
    script = (
        "import pickle, sys, torch; print(torch.func.grad(pickle.load(sys.stdin.buffer))(torch.ones(())))"
    )
    sent = cloudpickle.dumps(Local.module(k=3))
    done = subprocess.run([sys.executable, "-c", script], input=sent, capture_output=True)
    assert done.stdout.strip() == b"tensor(3.)", done.stderr.decode()


def test_modules_pickle_copy_and_move():
    model = torch.nn.Sequential(ScaledSin.module(shift=torch.tensor(1.0)), Sin.module())
    stored = io.BytesIO()
    torch.save(model, stored)
    stored.seek(0)
    x = torch.randn(3)
    for twin in (
        torch.load(stored, weights_only=False),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert_close(func.vmap(func.grad(twin[0]), (0, None))(x, 2.0), 4 * (x + 1).cos())
    assert model.to("meta")[0].shift.is_meta
    assert not model.state_dict()
    assert pickle.loads(pickle.dumps((Sin, Sin.apply, Sin.function))) == (Sin, Sin.apply, Sin.function)


def test_a_modules_options_are_checked_and_can_be_scheduled():
    layer = ScaledSin.module()
    layer.shift = 2.0
    assert_close(layer(torch.zeros(()), 1.0), torch.tensor(2.0).sin())
    assert repr(layer) == "RuleModule(ScaledSin, shift=2.0)"
    with pytest.raises(RuleError, match="Did you mean `shift`"):
        ScaledSin.module(shif=1)


def test_function_is_an_autograd_function():
    assert issubclass(Sin.function, torch.autograd.Function)
    assert Sin.function.apply is Sin.apply


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_fx_and_jit_tracing_keep_the_rule():
    x = torch.randn(3)
    scripted = [torch.jit.trace(Sin.apply, torch.zeros(3))] if hasattr(torch.jit, "trace") else []
    for traced in (torch.fx.symbolic_trace(lambda x: Sin.apply(x)), *scripted):
        assert_close(gradients(lambda x, f=traced: f(x).sum(), [x]), (x.sin().sum(), (2 * x.cos(),)))


class Dropout(Rule):
    random = True

    def forward(x):
        noise = torch.rand_like(x)
        return keep(x * noise, noise=noise)

    def partials(noise):
        return noise


class OpaqueDropout(Dropout):
    @opaque
    def forward(x):
        noise = torch.rand_like(x)
        return keep(x * noise, noise=noise)

    def output_like(x):
        return keep(torch.empty_like(x), noise=torch.empty_like(x))


@pytest.mark.parametrize("rule", [Dropout, OpaqueDropout])
def test_random_forwards_follow_vmap(rule):
    ones = torch.ones(3, 4)
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(rule.apply)(ones)
    for f in (rule.apply, lambda x: rule.apply(ones[0]) * x):
        for randomness, distinct in (("same", 1), ("different", 3)):
            mapped = func.vmap(f, randomness=randomness)
            out, pull = func.vjp(mapped, ones)
            assert len(out.unique(dim=0)) == distinct
            assert_close(pull(ones)[0], out)
            assert not torch.equal(mapped(ones), out)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("rule", [Dropout, OpaqueDropout])
def test_random_forwards_replay_under_checkpoint(rule, reentrant):
    x = torch.ones(5, requires_grad=True)
    out = checkpoint(rule.apply, x, use_reentrant=reentrant)
    out.sum().backward()
    assert_close(x.grad, out)


def test_the_same_draw_cannot_come_from_a_new_generator():
    forward = opaque(lambda x: x * np.random.default_rng().random())
    members = {"random": True, "forward": forward, "partials": lambda: 1}
    with pytest.raises(RuleError, match="cannot repeat its draw"):
        func.vmap(type("Noisy", (Rule,), members).apply, randomness="same")(torch.ones(2))


def test_vmap_keeps_examples_apart_when_partials_is_only_a_surrogate():
    members = {"forward": lambda x: x / x.abs().max(), "partials": lambda: 1}
    x = torch.randn(3, 4)
    assert_close(func.vmap(type("Normalise", (Rule,), members).apply)(x), x / x.abs().amax(1, keepdim=True))


def test_an_opaque_elementwise_rule_serves_a_batch_in_one_call():
    shapes = []

    class Spied(NumpySin):
        @opaque(elementwise=True)
        def forward(x, scale):
            shapes.append((tuple(x.shape), tuple(scale.shape)))
            return NumpySin.forward(x, scale)

    x, scale = torch.randn(5, 3), torch.randn(7)
    found = func.vmap(func.vmap(Spied.apply, (0, None)), (None, 0))(x, scale)
    assert_close(found, x.sin() * scale[:, None, None])
    assert shapes == [((1, 5, 3), (7, 1, 1))]


def test_explain():
    class Clip(Rule):
        def forward(x):
            return keep(x * 1, limit=x.abs())

        def vjp(grad, limit):
            return grad.clamp(max=limit)

    text = torchrules.explain(Clip, torch.ones(2, 3))
    assert "backward (vjp)      written: `vjp`" in text
    assert "forward mode (jvp)  unavailable: Clip.vjp must be linear" in text
    assert "higher order        unavailable: Clip.vjp cannot be differentiated" in text
    assert "`limit` (2, 3): 24 bytes" in text
    assert "derived from `partials`" in torchrules.explain(ScaledSin)
    assert "unavailable" not in torchrules.explain(ScaledSin, torch.ones(2), 2.0, options={"shift": 1})
    with pytest.raises(RuleError, match="from_function"):
        torchrules.explain(torch.autograd.Function)
