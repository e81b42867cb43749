"""What the doctor does differently on a device: it waits for nothing, and backward runs on another thread."""

import contextlib

import pytest
import torch

from tests.device.accelerator import DEVICE, ONLY_STAND_IN, standin, waits
from tests.doctor.running import alarms, examine


def train(device, start, steps, *, in_forward=False, stops=False):
    embed = torch.nn.Linear(3, 2, device=device)
    optimizer = torch.optim.SGD(embed.parameters(), lr=0.001)
    for step in range(steps):
        a, b = torch.randn(2, 4, 3, device=device)
        if step == start:
            b[0] = a[0]
        size = (embed(a) - embed(b)).square().sum(1)
        loss = ((size.log() if in_forward else size.sqrt()) - 1).square().mean()
        if stops and not loss.isfinite():
            raise FloatingPointError
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def summary(run, **options):
    torch.manual_seed(0)
    return [
        (each.code, each.subjects, each.location, each.evidence)
        for each in alarms(examine(run, **options)[0])
    ]


@pytest.mark.parametrize(
    ("start", "steps", "options"),
    [(70, 90, {}), (70, 71, {}), (70, 400, {"stops": True}), (70, 90, {"in_forward": True})],
)
def test_a_late_nan_gets_the_cpus_finding(start, steps, options):
    on_cpu = summary(lambda: train("cpu", start, steps, **options))
    assert [code for code, *_ in on_cpu] == ["nonfinite-gradient"]
    assert summary(lambda: train(DEVICE, start, steps, **options)) == on_cpu


def test_steps_that_are_not_checked_wait_for_nothing():
    counts = []
    with waits() as seen:
        examine(lambda: train(DEVICE, None, 300), on_backward=lambda _: counts.append(len(seen)))
    steps_that_wait = [step for step in range(100, 300) if counts[step] != counts[step - 1]]
    assert steps_that_wait == [193, 290]


def test_a_node_that_the_devices_thread_made_is_traced_to_its_line():
    def run(device):
        net = torch.nn.Linear(3, 3, bias=False, device=device)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        for _ in range(4):
            x = torch.zeros(4, 3, device=device, requires_grad=True).exp().log()
            (slope,) = torch.autograd.grad(net(x).abs().pow(1.5).sum(), x, create_graph=True)
            optimizer.zero_grad()
            (slope - 1).square().mean().backward()
            optimizer.step()

    ((_, _, place, _),) = found = summary(lambda: run(DEVICE))
    assert "autograd.grad" in place.source
    assert found == summary(lambda: run("cpu"))


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, sign):
        ctx.x, ctx.sign = x, sign
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return ctx.sign * grad * ctx.x.cos(), None


def sines(sign, steps=3):
    weight = torch.randn(4, device=DEVICE, requires_grad=True)
    for _ in range(steps):
        Sine.apply(weight, sign).square().sum().backward()


@ONLY_STAND_IN
@pytest.mark.parametrize("verify", [False, True])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_backward_is_checked_without_float64(sign, verify, monkeypatch):
    monkeypatch.setattr(standin, "no_float64", True)
    report, _ = examine(lambda: sines(sign), verify=verify)
    assert [each.code for each in report.findings] == ["backward-disagrees"] * (sign < 0)
    assert report.unseen == []


@ONLY_STAND_IN
@pytest.mark.parametrize("verify", [False, True])
def test_nothing_is_read_while_a_graph_is_captured(verify, monkeypatch):
    @contextlib.contextmanager
    def capturing():
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            yield

    def run():
        sines(1)
        with capturing():
            standin.reads.clear()
            sines(1, steps=1)
            assert standin.reads == []

    report, error = examine(run, verify=verify)
    assert error is None
    assert ["CUDA graph" in text for text in report.unseen] == [True]
