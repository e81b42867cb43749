"""What only a GPU has: streams, graph capture, its own generator, half precision and Triton.

Those that take `device` run on the CPU too, which checks the test itself.
"""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.conftest import NEEDS_CUDA
from tests.doctor.running import alarms, examine
from tests.rule.zoo import Sin
from torchrules import Rule, RuleError, from_function, keep, opaque
from torchrules.testing import check


class Relu(Rule):
    """Its backward is transposed from this, with a check that must not read from the device."""

    def forward(x):
        return x.relu()

    def jvp(tangent, x):
        return torch.where(x > 0, 2 * tangent, 0.0)


RULES = [(Sin, lambda x: 2 * x.cos()), (Relu, lambda x: 2.0 * (x > 0))]


def on_a_side_stream(work):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        result = work()
    torch.cuda.current_stream().wait_stream(side)
    return result


@NEEDS_CUDA
@pytest.mark.parametrize(("rule", "slope"), RULES)
def test_a_rule_on_a_side_stream(rule, slope):
    x = torch.randn(1 << 22, device="cuda", requires_grad=True)
    on_a_side_stream(lambda: rule.apply(x)).sum().backward()
    torch.testing.assert_close(x.grad, slope(x.detach()))


@NEEDS_CUDA
@pytest.mark.parametrize(("rule", "slope"), RULES)
def test_a_rule_is_captured_and_replayed_at_other_inputs(rule, slope):
    x = torch.randn(64, device="cuda", requires_grad=True)
    on_a_side_stream(lambda: [rule.apply(x).sum().backward() for _ in range(3)])
    x.grad, graph = None, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rule.apply(x).sum().backward()
    x.data.normal_()
    graph.replay()
    torch.testing.assert_close(x.grad, slope(x.detach()))


@NEEDS_CUDA
@pytest.mark.parametrize(("rule", "slope"), RULES)
def test_a_rule_waits_for_nothing(rule, slope):
    x = torch.randn(64, device="cuda", requires_grad=True)
    torch.autograd.grad(rule.apply(x).sum(), x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        (gradient,) = torch.autograd.grad(rule.apply(x).sum(), x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(gradient, slope(x.detach()))


@NEEDS_CUDA
@pytest.mark.parametrize(("rule", "slope"), RULES)
def test_reduce_overhead(rule, slope):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: rule.apply(x).sum(), mode="reduce-overhead", fullgraph=True)
    for _ in range(5):
        x = torch.randn(64, device="cuda", requires_grad=True)
        compiled(x).backward()
        torch.testing.assert_close(x.grad, slope(x.detach()))


def test_a_kept_draw_is_the_one_that_forward_made(device):
    class Drop(Rule):
        random = True

        def forward(x):
            mask = torch.rand_like(x) > 0.5
            return keep(x * mask, mask=mask)

        def vjp(grad, mask):
            return grad * mask

    x = torch.ones(256, device=device, requires_grad=True)
    y = checkpoint(Drop.apply, x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, y.detach())
    assert 0 < y.sum() < 256


def test_a_draw_that_is_repeated_in_the_derivative_is_refused(device):
    class Redrawn(Rule):
        def forward(x):
            return x * torch.rand_like(x)

        def vjp(grad):
            return grad * torch.rand_like(grad)

    with pytest.raises(RuleError, match="draw"):
        Redrawn.apply(torch.ones(8, device=device, requires_grad=True)).sum().backward()


def train(device, steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 1)).to(device)
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(device.type, 2.0**20)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = model(torch.randn(32, 8, device=device)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def test_half_precision_with_a_scaler_is_quiet_and_unchanged(device):
    results = [train(device, 70)]
    report, error = examine(lambda: results.append(train(device, 70)))
    assert (error, report.findings) == (None, [])
    assert torch.equal(*results)


def test_a_late_nan_is_found(device):
    def run():
        weight = torch.ones(4, device=device, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=1e-4)
        for step in range(90):
            optimizer.zero_grad()
            (weight * float(step != 70)).sqrt().sum().backward()
            optimizer.step()

    (finding,) = alarms(examine(run)[0])
    assert "sqrt" in finding.location.source
    assert finding.evidence[0] == "first seen in backward pass 71"


@pytest.fixture
def kernels(device):
    """On the CPU, TRITON_INTERPRET=1 runs them."""
    if device.type == "cpu" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("needs a GPU, or Triton's interpreter")
    pytest.importorskip("triton")
    from tests.device import kernels

    return kernels


@pytest.fixture
def cube(kernels):
    class Cube(Rule):
        @opaque(elementwise=True)
        def forward(x):
            return kernels.launch(kernels.cube, x, x)

        def output_like(x):
            return torch.empty_like(x)

        @opaque(elementwise=True)
        def vjp(grad, x):
            return kernels.launch(kernels.cube_backward, x, grad)

    return Cube


@pytest.mark.parametrize(
    "gradient_of",
    [
        lambda f, x: torch.autograd.grad(f(x.requires_grad_()).sum(), x)[0],
        lambda f, x: torch.func.vmap(torch.func.grad(lambda row: f(row).sum()))(x),
        lambda f, x: torch.autograd.grad(torch.compile(f, fullgraph=True)(x.requires_grad_()).sum(), x)[0],
    ],
    ids=["backward", "vmap(grad)", "compile"],
)
def test_triton_kernels_as_forward_and_vjp(cube, gradient_of, device):
    x = torch.randn(3, 100, device=device)
    torch.testing.assert_close(gradient_of(lambda x: cube.apply(x), x), 3 * x.detach() ** 2)


def test_a_second_derivative_through_a_triton_kernel_is_refused(cube, device):
    x = torch.randn(8, device=device, requires_grad=True)
    with pytest.raises(RuleError):
        (slope,) = torch.autograd.grad(cube.apply(x).sum(), x, create_graph=True)
        slope.sum().backward()


@NEEDS_CUDA
@pytest.mark.parametrize("device", [torch.device("cuda")])
@pytest.mark.parametrize("mark", [opaque, lambda method: method], ids=["opaque", "watched"])
@pytest.mark.parametrize("victim", ["x", "grad"])
def test_a_triton_kernel_that_overwrites_an_argument_is_refused(kernels, mark, victim):
    def vjp(grad, x):
        return kernels.launch(kernels.cube_backward, x, grad, out={"x": x, "grad": grad}[victim])

    rule = type(
        f"Overwrites_{victim}_{mark.__name__}", (Rule,), {"forward": lambda x: x**3, "vjp": mark(vjp)}
    )
    x = torch.randn(300, device="cuda", requires_grad=True)
    with pytest.raises(RuleError, match=f"changed `{victim}` in place"):
        rule.apply(x).backward(torch.ones_like(x))


@NEEDS_CUDA
@pytest.mark.parametrize("device", [torch.device("cuda")])
def test_what_a_triton_kernel_only_reads_takes_no_other_kernel(cube):
    x, seed = torch.randn(300, device="cuda", requires_grad=True), torch.ones(300, device="cuda")
    torch.autograd.grad(cube.apply(x), x, seed)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.autograd.grad(cube.apply(x), x, seed)
        torch.cuda.synchronize()
    launched = [each.name for each in profile.events() if each.device_type.name == "CUDA"]
    assert launched == ["cube", "cube_backward"]


@NEEDS_CUDA
@pytest.mark.parametrize("device", [torch.device("cuda")])
def test_triton_kernels_are_captured(cube):
    test_a_rule_is_captured_and_replayed_at_other_inputs(cube, lambda x: 3 * x * x)


STOPS_BEING_LINEAR = """
import torch
from torchrules import Rule

class Shifted(Rule):
    forward = lambda x: x.relu()
    jvp = lambda tangent, x: tangent + (x > 5)

for value in (1.0, 6.0):
    x = torch.full((2,), value, device="cuda", requires_grad=True)
    Shifted.apply(x).sum().backward()
    print(x.grad.tolist(), flush=True)
"""


@NEEDS_CUDA
def test_the_device_asserts_a_check_that_has_passed_once():
    done = subprocess.run(
        [sys.executable, "-c", STOPS_BEING_LINEAR], capture_output=True, text=True, check=False
    )
    assert (done.returncode != 0, done.stdout.splitlines()[0]) == (True, "[1.0, 1.0]")
    assert done.stdout.count("[1.0") == 1
    assert "Shifted.jvp must be linear" in done.stdout + done.stderr


class Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return nn.functional.conv2d(x, weight, padding=1)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return nn.grad.conv2d_input(x.shape, weight, grad, padding=1), nn.grad.conv2d_weight(
            x, weight.shape, grad, padding=1
        )


class Product(Rule):
    def forward(x, weight):
        return x @ weight

    def vjp(grad, x, weight):
        return grad @ weight.T, x.T @ grad


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def test_rounding_to_tf32_is_not_taken_for_nonlinearity(device):
    x, tangent = torch.randn(2, 4, 64, 16, 16, device=device)
    weight = torch.randn(64, 64, 3, 3, device=device)
    _, found = torch.func.jvp(lambda x: from_function(Convolve).apply(x, weight), (x,), (tangent,))
    torch.testing.assert_close(found, Convolve.apply(tangent, weight), rtol=0, atol=0.2)


@pytest.mark.parametrize("verify", [False, True])
def test_rounding_to_tf32_raises_no_alarm(device, verify, tf32):
    def run():
        weight = torch.randn(64, 64, 3, 3, device=device, requires_grad=True)
        matrix = torch.randn(64, 64, device=device, requires_grad=True)
        for _ in range(3):
            hidden = Convolve.apply(torch.randn(2, 64, 8, 8, device=device), weight)
            Product.apply(hidden.view(-1, 64), matrix).square().mean().backward()

    report, error = examine(run, verify=verify)
    assert (error, report.findings, report.unseen) == (None, [], [])


def test_check_passes_a_rule_that_computes_in_tf32(device, tf32):
    class Single(Rule):
        def forward(x, weight):
            return (x.float() @ weight.float()).tanh()

        def vjp(grad, x, weight, out):
            inner = grad * (1 - out * out)
            return inner @ weight.float().T, x.float().T @ inner

    inputs = torch.randn(2, 32, 32, device=device).div(3).unbind()
    modes = ["backward", "vmap", "jvp"]
    assert check(Single, *inputs, modes=modes).passed == modes
    assert check(Product, *inputs, modes=modes).passed == modes


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_the_dropout_of_a_recurrent_layer_is_a_draw(kind, device):
    class Again(Rule):
        def forward(x):
            return layers(x)[0]

        def vjp(grad, x):
            with torch.enable_grad():
                return torch.autograd.grad(layers(x)[0], x, grad)[0]

    x = torch.randn(5, 2, 8, device=device, requires_grad=True)
    layers = kind(8, 8, 2).to(device).requires_grad_(False)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (Again.apply(x), layers(x)[0])))
    layers.dropout = 0.5
    for _ in range(2):
        with pytest.raises(RuleError, match="draws"):
            Again.apply(x).sum().backward()
