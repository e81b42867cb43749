"""A backward pass that has failed inside a derivative may be tried again."""

import numpy as np
import pytest
import torch

from tests.rule.helpers import X, rule_with
from torchrules import keep, opaque

FAILURES = []


def run_out_of_memory():
    if FAILURES:
        raise FAILURES.pop()


def in_an_array(grad, slope):
    slope = slope if isinstance(slope, np.ndarray) else slope.numpy()
    slope *= grad.numpy()
    run_out_of_memory()
    return torch.from_numpy(slope)


def from_a_stack(grad, factors):
    while factors:
        grad = grad * factors.pop()
        run_out_of_memory()
    return grad


RULES = {
    "array": rule_with(lambda x: keep(2 * x, slope=np.full(3, 2.0)), vjp=opaque(in_an_array)),
    "list": rule_with(lambda x: keep(2 * x, factors=[1.0, 2.0]), vjp=from_a_stack),
    "consumed": rule_with(
        lambda x: keep(2 * x, slope=torch.full_like(x, 2)), vjp=opaque(in_an_array), consumes=("slope",)
    ),
}


def retried(rule, retain_graph):
    out = rule.apply(x := X.clone().requires_grad_())
    FAILURES.append(MemoryError())
    with pytest.raises(MemoryError):
        out.backward(torch.full_like(x, 3), retain_graph=retain_graph)
    return torch.autograd.grad(out, x, torch.full_like(x, 3))[0].tolist()


@pytest.mark.parametrize(
    ("name", "retain_graph"), [("array", False), ("list", False), *((n, True) for n in RULES)]
)
def test_what_it_used_up_is_put_back(name, retain_graph):
    assert retried(RULES[name], retain_graph) == [6] * 3


def test_a_residual_that_it_has_consumed_for_good_is_refused():
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        retried(RULES["consumed"], False)
