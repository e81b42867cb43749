"""A closed method that vmap cannot batch is run for each example."""

import pytest
import torch
from torch import func
from torch.testing import assert_close

from tests.rule.helpers import UNPROVABLE, X, backward, compiled, rule_with
from torchrules import RuleError, keep, opaque

INDEX = [2, 0, 2]
BATCH = torch.stack([X, -X, X.abs()])


def zeroed_where_negative(grad, x):
    grad = grad * 2 * x
    grad[x < 0] = 0
    return grad


def scattered(x):
    return torch.zeros(3, dtype=x.dtype).index_add_(0, torch.tensor([2, 0, 2]), x * x)


def by_its_sign(x):
    sign = 1 if x.sum() > 0 else -1
    return keep(sign * x * x, sign=sign)


def root_with_jitter(x):
    """The square root of x, or of x + 9 if any element is negative."""
    try:
        return torch.linalg.cholesky(x.diag()).diagonal()
    except torch.linalg.LinAlgError:
        return (x + 9).sqrt()


def by_retrying(x):
    for _ in range(9):
        try:
            if x.isfinite().all():
                return x * x
        except RuntimeError:
            continue
    return 0 * x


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
    "fallback": (
        root_with_jitter,
        lambda grad, x: grad / (2 * root_with_jitter(x)),
        lambda x: (x + 9 * (x.min() < 0)).sqrt(),
    ),
    "retry": (by_retrying, lambda grad, x: grad * 2 * x, lambda x: x * x),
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


@pytest.mark.parametrize("case", ["fallback", "retry"])
def test_a_watched_method_cannot_hide_the_error_of_a_whole_batch(case):
    forward, vjp, _ = CASES[case]
    with pytest.raises(RuleError, match="opaque"):
        MODES["vmap"](rule_with(lambda x: UNPROVABLE(forward(x)), vjp=vjp).apply)


@pytest.mark.parametrize("case", ["fallback", "retry"])
def test_a_compiled_method_catches_what_it_would_eagerly(case):
    forward, vjp, plain = CASES[case]
    run = compiled(rule_with(forward, vjp=vjp).apply, fullgraph=False)
    for x in BATCH:
        assert_close((run(x), backward(run, x)), (plain(x), backward(plain, x)))


@pytest.mark.parametrize(
    "vjp",
    [zeroed_where_negative, lambda grad, x: grad * 2 * x.relu() if grad.any() else torch.zeros_like(x)],
    ids=["boolean index", "branch"],
)
def test_the_older_vmap_is_looped_too(vjp):
    found = torch.autograd.functional.jacobian(
        rule_with(lambda x: x.relu() ** 2, vjp=vjp).apply, X, vectorize=True
    )
    assert_close(found, (2 * X.relu()).diag())


@pytest.mark.parametrize("state", [dict, lambda: [0.0]], ids=["dict", "list"])
def test_each_example_finds_what_its_own_forward_left_in_a_container(state):
    @opaque
    def forward(x, *, scales):
        scales[0] = x.abs().max().item()
        return x / scales[0]

    rule = rule_with(forward, vjp=lambda grad, scales: grad / scales[0])
    found = func.vmap(func.grad(lambda x: rule.apply(x, scales=state())))(torch.tensor([1.0, 2.0, 4.0]))
    assert found.tolist() == [1, 0.5, 0.25]


def test_state_that_is_expanded_over_the_examples_is_refused():
    rule = rule_with(
        opaque(lambda x, *, total: x * total.add_(x)), partials=lambda total: total, mutates=("total",)
    )
    with pytest.raises(RuleError, match="the same for all the examples"):
        func.vmap(lambda x, total: rule.apply(x, total=total))(X, X.new_zeros(()).expand(3))
