"""What `forward` is told and what it hands on: `needs`, residuals of every kind, and constant outputs."""

import collections

import numpy as np
import pytest
import torch
from torch import func, nn
from torch.testing import assert_close

import torchrules
from tests.conftest import IS_OLDEST_TORCH
from tests.rule import helpers
from tests.rule.helpers import MODES, SECOND_ORDER, UNPROVABLE, X, backward, compiled, exported, rule_with
from torchrules import Rule, RuleError, explain, keep, opaque


def product(x, w, needs):
    return keep(x * w, rows=x if needs.w else None, columns=w if needs.x else None)


def product_vjp(grad, rows, columns, needs):
    return 2 * grad * columns if needs.x else None, 2 * grad * rows if needs.w else None


def product_like(x, w, *, needs):
    return product(torch.empty_like(x), torch.empty_like(w), needs)


PRODUCTS = {
    "closed": {"forward": lambda x, w, *, needs: product(x, w, needs)},
    "watched": {"forward": lambda x, w, *, needs: UNPROVABLE(product(x, w, needs))},
    "opaque": {"forward": opaque(lambda x, w, *, needs: product(x, w, needs)), "output_like": product_like},
}


def doubled_product(kind):
    return rule_with(**PRODUCTS[kind], vjp=product_vjp)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", PRODUCTS)
def test_forward_is_told_of_every_gradient_that_is_wanted(kind, mode):
    rule = doubled_product(kind)
    found = MODES[mode](lambda x: rule.apply(x, x.new_tensor(3)) + rule.apply(x.new_tensor(5), x.sin()))
    assert_close(found, 6 + 10 * X.cos())


@pytest.mark.skipif(IS_OLDEST_TORCH, reason="torch cannot export a jvp, even of its own ops")
def test_and_of_a_tangent_inside_an_exported_program():
    rule = doubled_product("closed")
    program = exported(lambda x: func.jvp(lambda w: rule.apply(x, w), (x.sin(),), (x,))[1])
    assert_close(program.module()(X), 2 * X * X)


@pytest.mark.parametrize("mode", SECOND_ORDER)
@pytest.mark.parametrize("kind", PRODUCTS)
def test_a_kept_input_has_its_history(kind, mode):
    rule = doubled_product(kind)
    assert_close(SECOND_ORDER[mode](lambda x: rule.apply(x, x.sin())), 4 * X.cos() - 2 * X * X.sin())


@pytest.mark.parametrize("mode", SECOND_ORDER)
def test_so_has_one_inside_a_structure_and_a_detached_one_has_not(mode):
    rule = rule_with(lambda x: keep(x.sin(), r={"x": x, "n": 2}), partials=lambda r: r["n"] * r["x"].cos())
    assert_close(SECOND_ORDER[mode](rule.apply), -2 * X.sin())
    with pytest.raises(RuleError, match="residual `r`"):
        SECOND_ORDER[mode](rule_with(lambda x: keep(x.sin(), r=x.detach()), partials=lambda r: r.cos()).apply)


def test_an_input_that_an_opaque_forward_used_as_scratch_is_kept_as_it_was_left():
    def forward(x):
        y = x.sin()
        np.cos(x.numpy(), out=x.numpy())
        return keep(y, slope=x)

    assert_close(backward(rule_with(opaque(forward), partials=lambda slope: slope).apply), X.cos())


@pytest.mark.parametrize("mode", ["backward", "func.grad", "vmap(grad)", "grad(vmap)"])
@pytest.mark.parametrize("shared", ["input", "output"])
def test_a_change_to_a_tensor_in_a_residuals_memory_is_harmless_or_an_error(shared, mode):
    forward = lambda x: keep(y := x * 1, r=(x if shared == "input" else y)[...])  # noqa: E731
    rule = rule_with(forward, partials=lambda r: r.cos())

    def f(x):
        y = rule.apply(x := x * 1)
        (x if shared == "input" else y).add_(1)
        return y

    if mode == "backward":
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            backward(f)
    else:
        assert_close(MODES[mode](f), X.cos())


def test_examples_may_keep_different_inputs():
    forward = opaque(lambda x, w: keep(x * w, r=x if x > 0 else w))
    rule = rule_with(forward, partials=lambda r: (r, 0))
    assert_close(func.vmap(func.grad(rule.apply))(X, 10 * X), torch.where(X > 0, X, 10 * X))


@pytest.mark.parametrize("wrap", [lambda f: f, compiled])
@pytest.mark.parametrize("kind", PRODUCTS)
def test_a_frozen_weight_saves_nothing_for_its_own_gradient(kind, wrap):
    f, x, w = wrap(doubled_product(kind).apply), X.clone().requires_grad_(), X.cos()
    for wanted, count in ((False, 1), (True, 2), (False, 1)):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, s=saved: s.append(t) or t, lambda t: t):
            f(x, w.requires_grad_(wanted))
        assert sum(tensor.shape == X.shape for tensor in saved) == count


def test_nothing_is_needed_without_grad_mode_or_of_a_constant():
    told = []
    forward = lambda x, w, *, needs: told.append((needs.x, needs.w)) or x * w  # noqa: E731
    rule, x = (
        rule_with(forward, nondifferentiable="w", partials=lambda w: (w, None)),
        X.clone().requires_grad_(),
    )
    rule.apply(x, x)
    with torch.no_grad():
        rule.module()(x, x)
        func.jvp(rule.apply, (X, X), (X, X))
    assert told == [(True, False), (False, False), (True, False)]
    with pytest.raises(TypeError, match="needs"):
        rule.apply(x, x, needs=None)
    with pytest.raises(RuleError, match=r"Write `\*, needs`"):
        rule_with(lambda x, needs: x, partials=lambda: 1)


def test_explain_lists_what_is_saved_for_the_inputs_that_require_grad():
    text = explain(doubled_product("closed"), X.clone().requires_grad_(), X)
    assert "`w` (3,): 24 bytes" in text


def test_a_part_without_tensors_is_the_very_same_object():
    class Log:
        def __init__(self):
            self.runs, self.me = [], lambda: self

    log, made, seen = Log(), [], []

    def forward(x):
        made.append((np.ones(2), [1]))
        return keep(x * 1, state=(x + 1, log, made[-1]))

    def vjp(grad, state):
        state[1].runs.append(len(seen))
        seen.append(state[2])
        return grad

    rule = rule_with(opaque(forward), vjp=opaque(vjp))
    backward(lambda x: rule.apply(rule.apply(x)))
    func.vmap(func.grad(rule.apply))(X)
    assert log.runs == [0, 1, 2, 3, 4]
    assert sorted(map(id, seen)) == sorted(map(id, made))


@pytest.mark.parametrize("mode", ["backward", "vmap(grad)", "grad(vmap)", "fullgraph"])
def test_each_run_has_its_own_though_they_are_equal(mode):
    rule = rule_with(
        opaque(lambda x: keep(x * 1, stack=[2])),
        output_like=lambda x: keep(torch.empty_like(x), stack=[2]),
        vjp=lambda grad, stack: grad * stack.pop(),
    )
    assert_close(MODES[mode](lambda x: rule.apply(rule.apply(x))), X.new_full((3,), 4))


@pytest.mark.parametrize("holder", ["array", "dict"])
def test_what_the_next_example_writes_over_is_still_its_own(holder):
    array, table = np.zeros(()), {}

    def forward(x):
        array[...] = table["slope"] = float(x.cos())
        return keep(x.sin(), r={"slope": array} if holder == "array" else table)

    rule = rule_with(opaque(forward), vjp=lambda grad, r: grad * float(r["slope"]))
    assert_close(func.vmap(func.grad(rule.apply))(X), X.cos())


@pytest.mark.parametrize("mode", ["backward", "jacfwd", "vmap(grad)", "fullgraph"])
def test_a_jax_pullback(mode):
    jax = pytest.importorskip("jax")

    class Sine(Rule):
        @opaque
        def forward(x):
            y, pullback = jax.vjp(jax.numpy.sin, x.numpy())
            return keep(torch.tensor(np.array(y)), pullback=pullback)

        def output_like(x):
            return keep(torch.empty_like(x), pullback=None)

        @opaque
        def vjp(grad, pullback):
            return torch.tensor(np.array(pullback(grad.numpy())[0]))

    assert_close(MODES[mode](lambda x: Sine.apply(x.float()).double()), X.cos(), rtol=1e-5, atol=1e-5)


Pair = collections.namedtuple("Pair", "value slope")


def with_slope(pack=lambda *parts: parts, constant="out[1]", **members):
    def vjp(grad, out):
        (first, second), (_, slope) = (list(v.values()) if type(v) is dict else v for v in (grad, out))
        assert second is None
        return 2 * first * slope

    members = members if "jvp" in members or "derivative" in members else {"vjp": vjp, **members}
    return rule_with(lambda x: pack(x.sin(), x.cos()), nondifferentiable=(constant,), **members)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "members", [{}, {"jvp": lambda tangent, out: (2 * tangent * out[1], None)}], ids=["vjp", "jvp"]
)
def test_a_constant_output_has_no_derivative(members, mode):
    rule = with_slope(**members)
    assert_close(MODES[mode](lambda x: torch.mul(*rule.apply(x))), 2 * X.cos() ** 2)


@pytest.mark.parametrize("mode", ["backward", "fullgraph"])
def test_nor_when_autograd_differentiates_forward(mode):
    rule = with_slope(derivative="autograd")
    assert_close(MODES[mode](lambda x: torch.mul(*rule.apply(x))), X.cos() ** 2)


@pytest.mark.parametrize("mode", SECOND_ORDER)
def test_a_derivative_that_reads_one_treats_it_as_a_residual(mode):
    refuses, recomputes = with_slope(), with_slope(recompute=True)
    with pytest.raises(RuleError, match=r"the constant `out\[1\]`"):
        SECOND_ORDER[mode](lambda x: refuses.apply(x)[0])
    assert_close(SECOND_ORDER[mode](lambda x: recomputes.apply(x)[0]), -2 * X.sin())


@pytest.mark.parametrize(
    ("pack", "constant"),
    [
        (lambda *parts: parts, "out[-1]"),
        (lambda *parts: list(parts), "out[1]"),
        (Pair, "out.slope"),
        (Pair, "out[1]"),
        (lambda a, b: {"value": a, "slope": b}, 'out["slope"]'),
    ],
)
def test_a_constant_is_named_as_python_would_reach_it(pack, constant):
    out = with_slope(pack, constant).apply(X.clone().requires_grad_())
    assert [part.requires_grad for part in (out.values() if type(out) is dict else out)] == [True, False]
    with pytest.raises(RuleError, match=r"returned no `out\[2\]`"):
        with_slope(pack, "out[2]").apply(X)


@pytest.mark.parametrize("wrap", [lambda f: f, compiled])
def test_a_modules_gradient_by_name(wrap):
    class Adjoint(Rule):
        def forward(net, x):
            return net(x)

        def vjp(grad, net, x):
            run = lambda weights, x: func.functional_call(net, weights, (x,))  # noqa: E731
            return func.vjp(run, dict(net.named_parameters()), x)[1](2 * grad)

    net, x = (
        nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.BatchNorm1d(3)).eval(),
        torch.randn(2, 3),
    )
    net[2].weight = net[0].weight
    ours, theirs = wrap(lambda x: Adjoint.apply(net, x))(x), 2 * net(x)
    assert_close(*(torch.autograd.grad(y.sum(), list(net.parameters())) for y in (ours, theirs)))


@pytest.mark.parametrize(
    ("names", "said"), [(["weight"], "None for `layer.bias`"), (["weight", "bais"], "no parameter 'bais'")]
)
def test_a_name_that_is_missing_or_unknown(names, said):
    rule = rule_with(lambda layer: layer.bias * 1, vjp=lambda grad: dict.fromkeys(names, 0))
    with pytest.raises(RuleError, match=said):
        rule.apply(nn.Linear(2, 2)).sum().backward()


class Positive(Rule):
    @opaque
    def forward(x):
        (where,) = map(torch.from_numpy, np.nonzero(x.numpy() > 0))
        return keep(x[where], where=where)

    def output_like(x):
        count = torch.library.get_ctx().new_dynamic_size()
        return keep(x.new_empty(count), where=x.new_empty(count, dtype=torch.int64))

    def vjp(grad, x, where):
        return torch.zeros_like(x).index_add(0, where, 2 * grad)


@pytest.mark.parametrize("how", ["fullgraph", "graph break", "lowered"])
def test_a_size_that_depends_on_values(how):
    class Model(nn.Module):
        def forward(self, x):
            return Positive.apply(Positive.apply(x).sin()).square().sum()

    f = {
        "fullgraph": lambda: compiled(Model()),
        "graph break": lambda: compiled(Model(), fullgraph=False),
        "lowered": lambda: torch.export.export(Model(), (X,)).run_decompositions().module(),
    }[how]()
    for x in (X, -X, -X.abs(), 2 * X):
        assert_close(backward(f, x), 4 * (2 * x).sin() * (x > 0) * (x.sin() > 0))


def scales_in_place(grad, slope):
    slope *= grad.numpy()
    return torch.from_numpy(slope)


def unwinds(grad, slope):
    while slope["tape"]:
        grad = grad * torch.from_numpy(slope["tape"].pop())
    return grad


@pytest.mark.parametrize(
    ("pack", "vjp"), [(lambda slope: slope, scales_in_place), (lambda slope: {"tape": [slope]}, unwinds)]
)
def test_a_residual_that_the_derivative_uses_up_is_whole_for_its_next_run(pack, vjp):
    forward = torchrules.opaque(lambda x: torchrules.keep(x.sin(), slope=pack(x.cos().numpy().copy())))
    rule, x = helpers.rule_with(forward, vjp=torchrules.opaque(vjp)), helpers.X.clone().requires_grad_()
    assert_close(torch.func.jacrev(rule.apply)(helpers.X), helpers.X.cos().diag())
    out = rule.apply(x)
    for factor in (2, 3):
        assert_close(
            torch.autograd.grad(factor * out.sum(), x, retain_graph=True)[0], factor * helpers.X.cos()
        )


def test_a_list_of_the_callers_that_is_kept_may_be_emptied():
    def vjp(grad, queue):
        return grad * queue.pop()

    rule, queue = helpers.rule_with(lambda x, *, q: torchrules.keep(x * 2, queue=q), vjp=vjp), [2.0]
    assert_close(helpers.backward(lambda x: rule.apply(x, q=queue)), torch.full_like(helpers.X, 2))
    assert not queue


def test_a_residual_that_goes_back_to_a_pool():
    pool = []

    def forward(x):
        return keep(x.sin(), slope=torch.cos(x, out=pool.pop() if pool else torch.empty_like(x)))

    def vjp(grad, slope):
        pool.append(slope)
        return grad * slope

    rule = rule_with(forward, vjp=vjp)
    for _ in range(3):
        assert_close(backward(rule.apply), X.cos())
    assert len(pool) == 1


def test_a_surrogates_residual_that_is_both_input_and_output_has_no_higher_derivative():
    def forward(x):
        out = x.double()
        return keep(out, value=out)

    rule = rule_with(forward, vjp=lambda grad, value: grad * value, surrogate=True)
    assert_close(backward(rule.apply), X)
    with pytest.raises(RuleError, match="the residual `value`"):
        SECOND_ORDER["double backward"](rule.apply)


class Adjoint:
    """A solver whose reverse sweep uses up its own state."""

    def __init__(self, x):
        self.slopes, self.cursor, self.total = collections.deque([np.cos(x)]), 1, np.zeros_like(x)

    def reverse(self, grad):
        while self.cursor:
            self.cursor -= 1
            self.total += self.slopes.pop() * grad
        return self.total


@pytest.mark.parametrize("mode", ["jacrev", "jacfwd", "forward_ad"])
def test_an_object_that_the_derivative_uses_up_is_put_back(mode):
    rule = rule_with(
        opaque(lambda x: keep(x.sin(), solver=Adjoint(x.numpy()))),
        vjp=opaque(lambda grad, solver: torch.from_numpy(solver.reverse(grad.numpy()))),
    )
    assert_close(helpers.FIRST_ORDER[mode](rule.apply), X.cos())


@pytest.mark.parametrize("mode", ["backward", "vmap(grad)"])
def test_a_single_run_leaves_the_object_as_it_made_it(mode):
    made = []
    rule = rule_with(
        opaque(lambda x: made.append(Adjoint(x.numpy())) or keep(x.sin(), solver=made[-1])),
        vjp=opaque(lambda grad, solver: torch.as_tensor(solver.reverse(grad.numpy()))),
    )
    assert_close(helpers.FIRST_ORDER[mode](rule.apply), X.cos())
    assert {each.cursor for each in made} == {0}
