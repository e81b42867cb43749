"""Faults inside an installed package are as grave as the user's own, and show their line there."""

import importlib
import sys

import pytest
import torch
from torch import nn

import torchrules
from tests.doctor.running import alarms, examine
from tests.doctor.test_verdicts import X, fit

PACKAGE = """\
import torch
from torch import nn

class Wrong(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 3 * x
    @staticmethod
    def backward(ctx, grad):
        return 2 * grad  # wrong

class Scribbles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x
    @staticmethod
    def backward(ctx, grad):
        grad.mul_(2)  # scribbles
        return grad

def length(x):
    return (0 * x).square().sum().sqrt() + x  # length

def steps(x):
    return x.round()  # steps

def stopped(x):
    return x.detach()  # stopped

@torch.no_grad()  # frozen
def frozen(x):
    return x.tanh()

def penalised(x):
    penalty = x.abs().mean().item()  # penalised
    return x.square().mean() + 0.1 * penalty

class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.pooler = nn.Linear(4, 4)  # pooler

    def forward(self, x):
        return self.body(x)

def load():
    model = Encoder()
    for layer in model.children():
        for name, value in list(layer.named_parameters()):
            setattr(layer, name, nn.Parameter(value.detach().clone()))
    return model

def adapt(model):
    model.body.adapter = nn.Linear(4, 4)  # adapter
    return model
"""


@pytest.fixture
def kit(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "kit.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    yield importlib.import_module("kit")
    del sys.modules["kit"]


def through(function):
    torch.manual_seed(0)
    body, scale = nn.Linear(4, 4), nn.Parameter(torch.ones(()))
    fit([scale, *body.parameters()], lambda: function(body(X)).square().mean() * scale)


def marked(places):
    return [place.source.partition("  # ")[2] for place in places if place.file.endswith("kit.py")]


FAULTS = {
    "wrong": (lambda kit: kit.Wrong.apply, "backward-disagrees"),
    "scribbles": (lambda kit: lambda x: x + kit.Scribbles.apply(x), "cotangent-mutated"),
    "length": (lambda kit: kit.length, "nonfinite-gradient"),
    "steps": (lambda kit: kit.steps, "zero-gradient"),
    "stopped": (lambda kit: kit.stopped, "detached"),
    "frozen": (lambda kit: kit.frozen, "grad-mode-off"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_a_library_is_an_error_with_both_lines(kit, name):
    function, code = FAULTS[name]
    (finding,) = alarms(examine(lambda: through(function(kit)), verify=True)[0])
    assert (finding.severity, finding.code, finding.location.file) == ("error", code, __file__)
    assert marked(finding.related)[0] == name


@pytest.mark.parametrize("name", FAULTS)
def test_a_source_package_is_the_users_own_code(kit, name):
    function, code = FAULTS[name]
    with torchrules.doctor(verify=True, source=["kit"]) as report:
        through(function(kit))
    (finding,) = alarms(report)
    assert (finding.severity, finding.code, marked([finding.location])) == ("error", code, [name])
    (finding,) = alarms(examine(lambda: through(function(kit)), verify=True)[0])
    assert finding.location.file == __file__


def test_a_source_that_never_ran_is_owned_up_to(kit):
    with torchrules.doctor(source=["kit", "kti"]) as report:
        through(kit.stopped)
    assert [text for text in report.unseen if "kti" in text] == report.unseen != []


def test_a_constant_term_in_a_library(kit):
    def run():
        body = nn.Linear(4, 4)
        fit(body.parameters(), lambda: kit.penalised(body(X)))

    (finding,) = alarms(examine(run)[0])
    assert (finding.code, marked(finding.related)[0]) == ("constant-loss-term", "penalised")


def train(make):
    model, head = make(), nn.Linear(4, 1)
    fit([*model.parameters(), *head.parameters()], lambda: head(model(X)).square().mean())


@pytest.mark.parametrize("how", ["built", "loaded", "partly frozen"])
def test_a_spare_head_is_a_note(kit, how):
    def make():
        model = kit.load() if how == "loaded" else kit.Encoder()
        model.body.requires_grad_(how != "partly frozen")
        return model

    (finding,) = examine(lambda: train(make))[0].findings
    assert (finding.severity, finding.code) == ("note", "unused-parameter")
    assert how == "loaded" or marked(finding.related)[0] == "pooler"


@pytest.mark.parametrize("maker", ["Encoder", "load"])
def test_an_adapter_that_never_trains_is_a_warning(kit, maker):
    (finding,) = alarms(examine(lambda: train(lambda: kit.adapt(getattr(kit, maker)())))[0])
    assert (finding.code, marked(finding.related)[0]) == ("unused-parameter", "adapter")
