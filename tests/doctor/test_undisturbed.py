"""Under the doctor a script computes, warns, compiles and frees exactly what it would without."""

import copy
import gc
import pickle
import random
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch._dynamo.testing
from torch import nn
from torch.overrides import BaseTorchFunctionMode, has_torch_function
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.conftest import HAS_TORCHSCRIPT
from tests.doctor.running import alarms, examine
from torchrules import Rule
from torchrules.diagnostics._record.rules import comparison, verify


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Cube(Rule):
    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def partials(x):
        return 3 * x**2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)

    def forward(self, x):
        hidden = nn.functional.dropout(Swish.apply(self.norm(self.first(x))), 0.2)
        return self.last(Cube.apply(hidden))


def train(device, optimizer=torch.optim.Adam, call=lambda model, x: model(x), steps=7, **options):
    model = Net().to(device)
    opt = optimizer(model.parameters(), lr=0.01, **options)
    for x in torch.randn(steps, 8, 4, device=device):

        def closure(x=x):
            opt.zero_grad()
            loss = call(model, x).square().mean()
            loss.backward()
            return loss

        opt.step(closure)
    return list(model.state_dict().values())


def scaled(device):
    model, scaler = Net().to(device), torch.amp.GradScaler(device.type, init_scale=2.0**24)
    opt = torch.optim.SGD(model.parameters(), lr=0.001)
    for step, x in enumerate(torch.randn(24, 8, 4, device=device)):
        with torch.autocast(device.type, dtype=torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        if step % 2:
            scaler.step(opt)
            scaler.update()
            opt.zero_grad()
    assert scaler.get_scale() < 2.0**24
    return list(model.state_dict().values())


def padded_evaluation(device):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).to(device)
    x = torch.randn(2, 5, 8, device=device)
    model(x).square().mean().backward()
    padding = torch.arange(5, device=device) >= torch.tensor([[3], [5]], device=device)
    with torch.no_grad():
        return [model.eval()(x, src_key_padding_mask=padding), model.layers[0].self_attn(x, x, x)[0]]


RUNS = {
    "plain": train,
    "past the traced steps": lambda device: train(device, steps=80),
    "fused": lambda device: train(device, fused=True),
    "foreach": lambda device: train(device, foreach=True),
    "lbfgs": lambda device: train(device, torch.optim.LBFGS, max_iter=3),
    "checkpoint": lambda device: train(device, call=lambda m, x: checkpoint(m, x, use_reentrant=False)),
    "reentrant": lambda device: train(
        device, call=lambda m, x: checkpoint(m, x.clone().requires_grad_(), use_reentrant=True)
    ),
    "scaler and accumulation": scaled,
    "fused evaluation": padded_evaluation,
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("options", [{}, {"verify": True, "trace_all": True}], ids=["default", "everything"])
@pytest.mark.parametrize("name", RUNS)
def test_results_and_random_numbers_are_the_same_bits(name, options, device):
    outcomes = []

    def run():
        torch.manual_seed(1)
        outcomes.append([*RUNS[name](device), torch.rand(3, device=device)])

    run()
    report, error = examine(run, **options)
    assert error is None
    assert alarms(report) == []
    assert all(torch.equal(plain, watched) for plain, watched in zip(*outcomes, strict=True))


@pytest.mark.parametrize("part", ["model", "step", "optimizer"])
def test_the_same_graphs_are_compiled(part):
    outcomes = []

    def run():
        torch.manual_seed(1)
        torch.compiler.reset()
        backend = torch._dynamo.testing.EagerAndRecordGraphs()

        def compiled(function, which):
            return torch.compile(function, backend=backend) if which == part else function

        model = Net()
        opt = torch.optim.Adam(model.parameters())
        forward, update = compiled(model, "model"), compiled(lambda: opt.step(), "optimizer")

        def step(x):
            opt.zero_grad()
            forward(x).square().mean().backward()
            update()

        for x in torch.randn(60, 8, 4):
            compiled(step, "step")(x)
        ops = [[str(node.op) + node.name for node in graph.graph.nodes] for graph in backend.graphs]
        outcomes.append((ops, [p.tolist() for p in model.parameters()]))

    run()
    report, error = examine(run)
    assert error is None
    assert outcomes[0][0]
    assert outcomes[0] == outcomes[1]
    assert alarms(report) == []
    assert report.backward_passes == 60
    assert any("TORCH_COMPILE_DISABLE" in remark for remark in report.unseen)


def test_warnings_keep_their_file_and_line():
    outcomes = []

    def run():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            x = torch.ones(2, 2, requires_grad=True)
            torch.tensor(x)
            nn.functional.softmax(x)
            nn.functional.mse_loss(x, torch.ones(2))
        outcomes.append([(each.filename, each.lineno, str(each.message)) for each in caught])

    run()
    examine(run)
    assert len(outcomes[0]) >= 3
    assert outcomes[0] == outcomes[1]


def test_no_tensor_is_kept_alive():
    alive = []

    def step(model):
        hidden = Swish.apply(model(torch.randn(8, 4)))
        loss = hidden.sum()
        loss.backward(retain_graph=True)
        watched = [weakref.ref(each) for each in (hidden, loss, model.weight.grad)]
        del hidden, loss
        model.zero_grad()
        alive.extend(each() is not None for each in watched)

    def run():
        model = nn.Linear(4, 4)
        for _ in range(3):
            step(model)
        weight = weakref.ref(model.weight)
        del model
        alive.append(weight() is not None)

    gc.disable()
    try:
        examine(run)
    finally:
        gc.enable()
    assert alive == [False] * 10


def test_tensors_can_be_swapped_copied_and_pickled():
    def run():
        model = nn.Linear(2, 2)
        model(torch.ones(2)).sum().backward()
        torch.utils.swap_tensors(model.weight, nn.Parameter(torch.eye(2)))
        assert torch.equal(pickle.loads(pickle.dumps(copy.deepcopy(model))).weight, torch.eye(2))
        assert vars(model.weight) == {}

    assert examine(run)[1] is None


def test_the_scripts_own_modes_survive_the_change_of_tier():
    def run():
        weight = torch.ones(2, requires_grad=True)
        for _ in range(60):
            with BaseTorchFunctionMode(), torch.device("cpu"):
                weight.square().sum().backward()
        assert not has_torch_function((weight,))

    assert examine(run)[1] is None


def test_tracing_stops_even_with_no_module_or_optimizer():
    traced = []

    def run():
        weight = torch.ones(2, requires_grad=True)
        for _ in range(60):
            weight.square().sum().backward()
            traced.append(has_torch_function((weight,)))

    examine(run)
    assert traced[0]
    assert not traced[-1]


def test_scripting_and_tracing_still_work():
    def run():
        model = nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0))
        x = torch.randn(3, 2, 4)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            scripted = [torch.jit.script(model), torch.jit.trace(model, x)] if HAS_TORCHSCRIPT else []
            for program in (*scripted, torch.fx.symbolic_trace(model)):
                program(x).square().sum().backward()

    report, error = examine(run)
    assert error is None
    assert alarms(report) == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_data_loader_workers_are_left_alone():
    def run():
        model = nn.Linear(4, 1)
        for x in DataLoader(torch.randn(16, 4), batch_size=4, num_workers=1, multiprocessing_context="fork"):
            model(x).sum().backward()

    report, error = examine(run)
    assert (error, report.findings, report.backward_passes) == (None, [], 4)


def test_a_view_from_a_rule_that_autograd_differentiates_stays_a_view_and_is_counted():
    class Head(Rule):
        derivative = "autograd"

        def forward(x):
            return x[:1]

    def run():
        x = torch.ones(3, requires_grad=True)
        y = x * 1
        Head.apply(y).mul_(5)
        (y.sum() + Head.apply(x).sum()).backward()
        assert x.grad.tolist() == [6, 1, 1]
        assert torch.func.functionalize(Head.apply)(x).tolist() == [1]
        assert torch.func.jacfwd(Head.apply)(x).tolist() == [[1, 0, 0]]

    report, error = examine(run)
    assert (error, report.findings, report.unseen) == (None, [], [])
    assert (report.rules[0].forward, report.rules[0].vjp, report.rules[0].jvp) == (4, 1, 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["call", "forward", "subclass", "script"])
def test_an_encoder_keeps_its_fast_path_however_it_is_called(way):
    class Subclass(nn.TransformerEncoder):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    if way == "script" and not HAS_TORCHSCRIPT:
        pytest.skip("this torch has no TorchScript")
    cls = Subclass if way == "subclass" else nn.TransformerEncoder
    encoder = cls(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    x, padding, results = torch.randn(1, 3, 8), torch.tensor([[False, False, True]]), []

    @torch.no_grad()
    def run():
        call = (
            torch.jit.script(encoder) if way == "script" else encoder.forward if way == "forward" else encoder
        )
        results.append(call(x, src_key_padding_mask=padding))

    assert examine(run)[1] is None
    run()
    assert torch.equal(*results)


@pytest.mark.parametrize("level", range(1, 10))
def test_a_warning_names_the_same_frame(level):
    class Loud(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            warnings.warn("in a Function", stacklevel=level)
            return x.clone()

    class Layer(nn.Module):
        def forward(self, x):
            warnings.warn("in a module", stacklevel=level)
            return Loud.apply(nn.Softmax()(x))

    def run(depth=8):
        if depth:
            return run(depth - 1)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            nn.Sequential(Layer())(torch.ones(2, requires_grad=True))
        places.append([(each.filename, each.lineno) for each in said])

    places = []
    run()
    assert examine(run)[1] is None
    assert places[0] == places[1] and len(places[0]) == 3


def test_verify_leaves_every_global_generator_and_bounds_its_samples(monkeypatch):
    class Noise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + np.random.rand() + random.random() + torch.rand(())

        @staticmethod
        def backward(ctx, grad):
            return grad

    def run():
        np.random.seed(0), random.seed(0), torch.manual_seed(0)
        y = torch.ones(2**21, requires_grad=True)
        for _ in range(8):
            y = Noise.apply(y)
        y.sum().backward()

    compared = []
    monkeypatch.setattr(verify, "compare", lambda s, **kw: compared.append(1) or comparison.compare(s, **kw))
    run()
    expected = np.random.rand(), random.random(), torch.rand(())
    report, _ = examine(run, verify=True)
    assert (np.random.rand(), random.random(), torch.rand(())) == expected
    assert len(compared) == 1
    assert "could not be run again" in report.unseen[0]
