"""A closed method that vmap cannot batch is run for each example."""

import pytest
import torch
from torch import func
from torch.testing import assert_close

from tests.rule.helpers import X, rule_with
from torchrules import keep

INDEX = [2, 0, 2]
BATCH = torch.stack([X, -X, 2 * X])


def zeroed_where_negative(grad, x):
    grad = grad * 2 * x
    grad[x < 0] = 0
    return grad


def scattered(x):
    return torch.zeros(3, dtype=x.dtype).index_add_(0, torch.tensor([2, 0, 2]), x * x)


def by_its_sign(x):
    sign = 1 if x.sum() > 0 else -1
    return keep(sign * x * x, sign=sign)


#: Each is a rule's `forward` and `vjp`, and the same function in plain torch.
CASES = {
    "in place into zeros": (
        lambda x: x[[2, 0, 2]].square(),
        lambda grad, x: torch.zeros_like(x).index_add_(0, torch.tensor([2, 0, 2]), grad) * 2 * x,
        lambda x: x[INDEX].square(),
    ),
    "boolean index": (lambda x: x.relu().square(), zeroed_where_negative, lambda x: x.relu().square()),
    "in forward": (
        scattered,
        lambda grad, x: grad[[2, 0, 2]] * 2 * x,
        lambda x: torch.zeros_like(x).index_add(0, torch.tensor(INDEX), x * x),
    ),
    "branch": (by_its_sign, lambda grad, x, sign: grad * 2 * sign * x, lambda x: x.sum().sign() * x * x),
}
MODES = {
    "vmap": lambda f: func.vmap(f)(BATCH),
    "two vmaps": lambda f: func.vmap(func.vmap(f), 1)(torch.stack([BATCH, -BATCH])),
    "jacrev": lambda f: func.jacrev(f)(X),
    "vmap(jacrev)": lambda f: func.vmap(func.jacrev(f))(BATCH),
    "vmap(jacfwd)": lambda f: func.vmap(func.jacfwd(f))(BATCH),
    "grad(vmap)": lambda f: func.grad(lambda x: func.vmap(f)(x).sin().sum())(BATCH),
    "vmap(hessian)": lambda f: func.vmap(func.hessian(lambda x: f(x).sin().sum()))(BATCH),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_plain_torch(case, mode):
    forward, vjp, plain = CASES[case]
    assert_close(MODES[mode](rule_with(forward, vjp=vjp).apply), MODES[mode](plain))
