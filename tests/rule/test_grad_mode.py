"""Modules that ask about grad mode, which is off in `forward` and on where a derivative runs them again."""

import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.rule.helpers import REVERSE, X, backward, by_autograd, recomputed, rule_with
from torchrules import RuleError

TRACKER = []
Recomputed = rule_with(lambda f, x: f(x), vjp=recomputed)


class Conditional(nn.Module):
    """It calls `store` only if `asks` says that there is a graph."""

    def __init__(self, asks, store):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(0.7, dtype=X.dtype))
        self.asks, self.store, self.aux, self.losses = asks, store, None, []

    @functools.cached_property
    def gain(self):
        return self.weight.exp()

    def forward(self, x):
        out = (self.weight * x).sin()
        if self.asks(out):
            self.store(self, out)
        return out


QUESTIONS = {
    "grad mode": lambda out: torch.is_grad_enabled(),
    "requires_grad": lambda out: out.requires_grad,
    "grad_fn": lambda out: out.grad_fn is not None,
}
LATE_STORES = {
    "attribute": lambda module, out: setattr(module, "aux", out.sum()),
    "nest": lambda module, out: setattr(module, "stats", {"losses": [out.sum()]}),
    "list": lambda module, out: module.losses.append(out.sum()),
    "global": lambda module, out: TRACKER.append(out.sum()),
    "penalty": lambda module, out: setattr(module, "aux", module.weight.square()),
}
LATE = "only with grad mode on"


@pytest.mark.parametrize("vjp", [recomputed, by_autograd])
@pytest.mark.parametrize("store", LATE_STORES)
@pytest.mark.parametrize("asks", QUESTIONS)
def test_a_loss_that_is_stored_only_with_a_graph_is_refused(asks, store, vjp):
    module, rule = Conditional(QUESTIONS[asks], LATE_STORES[store]), rule_with(lambda f, x: f(x), vjp=vjp)
    with pytest.raises(RuleError, match=LATE):
        rule.apply(module, X).sum().backward()
    TRACKER.clear()


@pytest.mark.parametrize("mode", REVERSE)
def test_a_loss_that_is_stored_only_with_a_graph_is_refused_in_each_mode(mode):
    module = Conditional(QUESTIONS["grad mode"], LATE_STORES["attribute"])
    with pytest.raises(RuleError, match=LATE):
        REVERSE[mode](lambda x: Recomputed.apply(module, x))


@pytest.mark.parametrize("vjp", [recomputed, by_autograd])
@pytest.mark.parametrize(
    "store",
    [
        lambda module, out: setattr(module, "aux", out.detach()),
        lambda module, out: module.losses.append(float(out.detach().sum())),
        lambda module, out: module.gain,
    ],
    ids=["detached", "number", "cached_property"],
)
def test_a_constant_or_a_cache_may_be_stored_only_with_a_graph(store, vjp):
    module, rule = Conditional(QUESTIONS["requires_grad"], store), rule_with(lambda f, x: f(x), vjp=vjp)
    assert_close(backward(lambda x: rule.apply(module, x)), 0.7 * (0.7 * X).cos())


def test_a_tensor_may_be_stored_with_a_graph_for_its_gradient():
    def store(module, out):
        module.aux = out
        out.retain_grad()

    module = Conditional(QUESTIONS["requires_grad"], store)
    (3 * rule_with(lambda f, x: f(x), vjp=by_autograd).apply(module, X)).sum().backward()
    assert_close(module.aux.grad, torch.full_like(X, 3))


def test_what_an_inner_module_stores_in_every_grad_mode_is_not_late():
    class Inner(Conditional):
        def forward(self, x):
            self.aux = (out := (self.weight * x).sin()).sum()
            return out if out.requires_grad else out.clone()

    model = nn.Sequential(Inner(None, None))
    assert_close(backward(lambda x: Recomputed.apply(model, x)), 0.7 * (0.7 * X).cos())
