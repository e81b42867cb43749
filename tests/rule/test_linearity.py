"""Ops that a `vjp` may apply to its cotangent: forward mode must be the transpose of its matrix."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.testing import assert_close

import torchrules
from tests.rule import helpers
from tests.rule.helpers import X, rule_with
from torchrules import Rule, RuleError
from torchrules._rule.primitives import transpose
from torchrules.testing import assert_fires

A = torch.randn(4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 3 * torch.eye(4)
INDEX = torch.tensor([2, 0, 0, 3])


def assembled(g):
    total = torch.zeros_like(g)
    total[1:] += g[:-1]
    total[0] = 2 * g[3]
    return total


class Solve(Rule):
    def forward(a, b):
        return torch.linalg.solve(a, b)

    def vjp(grad, a, out):
        to_b = Solve.apply(a.mT, grad)
        return -to_b @ out.mT, to_b


LINEAR = [
    lambda g: A @ g @ A - g.mT / A,
    lambda g: torch.einsum("ij,jk,kl->il", A, g, A),
    lambda g: g - g.mean(0) + g.trace() + g.sum(1, keepdim=True).expand_as(g),
    lambda g: g.cumsum(0).flip(1).roll(1, 0).tril() + g.triu().rot90(),
    lambda g: g[INDEX] + g.gather(0, INDEX.expand(4, 4)) + g.index_select(1, INDEX),
    lambda g: torch.zeros_like(g).index_add(0, INDEX, g).scatter_add(1, INDEX.expand(4, 4), g),
    lambda g: torch.where(A > 0, g, 0).masked_fill(A > 1, 0),
    lambda g: F.pad(g[1:], (0, 0, 1, 0)) + F.pad(g[None, :, 1:], (1, 0), mode="reflect")[0],
    lambda g: torch.cat(g.split(2)[::-1]) + torch.stack(g.unbind(1)) + torch.diag_embed(g.diagonal()),
    lambda g: torch.fft.irfft(torch.fft.rfft(g) * 1j, 4) + torch.fft.fft2(g).conj().imag,
    lambda g: torch.linalg.solve(A, g) + torch.linalg.solve_triangular(A.triu(), g, upper=True),
    lambda g: torch.linalg.lu_solve(*torch.linalg.lu_factor(A), g) + torch.cholesky_solve(g, A.tril()),
    lambda g: F.conv2d(g[None], A[None, None, :3, :3], padding=1)[0] + F.linear(g, A, g[0]),
    lambda g: F.interpolate(F.avg_pool2d(g[None, None], 2), scale_factor=2, mode="bilinear")[0, 0],
    lambda g: torch.addcmul(g, g, A) + torch.addcdiv(g, g, A) + torch.lerp(g, g.mT, A) + torch.addmm(g, A, g),
    lambda g: torch.outer(g @ A[0], A[1]) + g[0].dot(A[0]) + torch.kron(g[:2, :2], A[:2, :2]),
    lambda g: (g.float() * 2).type_as(g).clone().contiguous().repeat(2, 1)[2:6].neg() + g.new_zeros(4),
    lambda g: func.vjp(lambda a: F.gelu(F.layer_norm(a, (4,))).softmax(0).tanh().sigmoid().relu(), A)[1](g)[
        0
    ],
    lambda g: func.vmap(lambda row: A @ row)(g),
    lambda g: sum(g * k for k in range(3)),
    lambda g: Solve.apply(A, g),
    assembled,
]


@pytest.mark.parametrize("linear", LINEAR)
def test_transpose(linear):
    rule = type("Linear", (Rule,), {"forward": lambda x: x * 1, "vjp": lambda grad: linear(grad)})
    matrix = torch.stack([linear(basis.view(4, 4)).flatten() for basis in torch.eye(16, dtype=A.dtype)])
    mirrored = by_jvp(lambda tangent: linear(tangent))
    for _ in range(3):  # Later calls may rest on the first one's proof.
        assert_close(func.jacfwd(rule.apply)(A).reshape(16, 16), matrix)
        assert_close(pulled(mirrored, A).flatten(), matrix.sum(1))


def by_jvp(jvp, forward=lambda x, *, k=1: x * 1):
    return type("ByJvp", (Rule,), {"forward": forward, "jvp": jvp})


def pulled(rule, x, **options):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(rule.apply(x, **options), x, torch.ones_like(x))[0]


def test_a_closed_derivative_is_proved_linear_once(monkeypatch):
    rule, x = by_jvp(lambda tangent, x, *, k: tangent.cumsum(0) * x * k / x.shape[0]), A[0]
    by_vjp = type("ByVjp", (Rule,), {"forward": lambda x: x * 1, "vjp": lambda grad, x: (grad * x).flip(0)})
    pulled(rule, x, k=8), func.jvp(by_vjp.apply, (x,), (x,))
    monkeypatch.setattr(transpose, "read_graph", lambda *_: pytest.fail("proved again"))
    for scale in (1, 2, 3):
        expected = (2 * scale * x).flip(0).cumsum(0).flip(0)
        assert_close(pulled(rule, scale * x, k=8), expected)
        assert_close(func.jvp(by_vjp.apply, (scale * x,), (x,))[1], scale * x * x.flip(0))


@pytest.mark.parametrize(
    "jvp",
    [
        lambda tangent, x: tangent if x.sum() > 0 else tangent.abs(),
        lambda tangent, x: tangent if x.sum().item() > 0 else tangent + tangent.detach(),
        lambda tangent, x: (tangent * tangent, tangent)[(x.sum() > 0).long()],
        lambda tangent, x: tangent if len(x[x > 0]) else tangent * (tangent > 0),
        lambda tangent, x: tangent if x[x > 0].shape[0] else tangent.relu(),
        lambda tangent, x: tangent if x[x > 0].unbind() else tangent.relu(),
        lambda tangent, x: tangent + x.clamp(max=0),
        lambda tangent, x: torch.where(x > 0, tangent, 1),
    ],
)
def test_a_proof_does_not_serve_other_values_that_could_break_it(jvp):
    rule = by_jvp(jvp)
    for _ in range(4):
        assert pulled(rule, torch.ones(2)).tolist() == [1, 1]
    with pytest.raises(RuleError, match="must be linear"):
        pulled(rule, -torch.ones(2))


@pytest.mark.parametrize(
    ("jvp", "x", "k"),
    [
        (lambda tangent, k: tangent if k == 1 else tangent.abs(), torch.ones(2), 2),
        (lambda tangent, k: tangent if isinstance(k, int) else tangent.abs(), torch.ones(2), 1.0),
        (lambda tangent, x: tangent if x.shape[0] == 2 else tangent.abs(), torch.ones(3), 1),
        (
            lambda tangent, x: tangent if x.dtype == torch.float32 else tangent.abs(),
            torch.ones(2).double(),
            1,
        ),
        (lambda tangent, x: tangent if x.is_contiguous() else tangent.abs(), torch.ones(4)[::2], 1),
    ],
)
def test_a_proof_does_not_serve_another_form_of_call(jvp, x, k):
    rule = by_jvp(jvp)
    for _ in range(4):
        assert pulled(rule, torch.ones(2), k=1).tolist() == [1, 1]
    with pytest.raises(RuleError, match="must be linear"):
        rule.apply(x.requires_grad_(), k=k).sum().backward()


def test_a_proof_does_not_outlive_a_helper_or_serve_other_inputs():
    helpers = {"act": lambda t: 2 * t}
    rule = by_jvp(lambda tangent: helpers["act"](tangent[0]) + tangent[1] * tangent[0], lambda x, y: x + y)
    x, y = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    for _ in range(4):
        assert torch.autograd.grad(rule.apply(x, y.detach()).sum(), x)[0].tolist() == [2, 2]
    with pytest.raises(RuleError, match="must be linear"):
        rule.apply(x, y).sum().backward()
    helpers["act"] = lambda t: t.abs()
    with pytest.raises(RuleError, match="must be linear"):
        rule.apply(x, y.detach()).sum().backward()


def test_a_proved_transposition_in_every_kind_of_backward_pass():
    rule = by_jvp(lambda tangent, x, y: tangent[0] * y + 3 * tangent[1] * x, lambda x, y: x * y)
    x, y = A[0].clone().requires_grad_(), A[1, 0].clone().requires_grad_()

    def gradients(**options):
        return torch.autograd.grad(rule.apply(x, y).sum(), (x, y), **options)

    expected = y.expand(4), 3 * x.sum()
    with assert_fires(rule, mode="vjp", times=4):
        for _ in range(4):
            assert_close(gradients(), expected)
    assert_close(torch.autograd.grad(gradients(create_graph=True)[0].sum(), y)[0].item(), 4.0)
    rows = torch.autograd.grad(rule.apply(x, y), x, torch.eye(4).double(), is_grads_batched=True)[0]
    assert_close(rows, y * torch.eye(4).double())
    out = rule.apply(x, y).sum()
    with torch.inference_mode():
        assert_close(torch.autograd.grad(out, (x, y), retain_graph=True), expected)
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda t: t):
        found = torch.autograd.grad(out, (x, y))
    assert_close(found, expected)
    assert not packed and x.grad is None and y.grad is None


@pytest.mark.parametrize(
    "masked",
    [
        lambda seed, x: torch.where(x > 0, seed / x, 0),
        lambda seed, x: (seed * x.rsqrt()).masked_fill(x <= 0, 0),
    ],
)
def test_a_masked_term_that_would_transpose_to_nan_is_refused(masked):
    by_vjp = type("ByVjp", (Rule,), {"forward": lambda x: x * 1, "vjp": masked})
    rule, good, bad = by_jvp(masked), torch.tensor([1.0, 4.0]), torch.tensor([0.0, 4.0])
    for run in (
        lambda x: pulled(rule, x),
        lambda x: func.vmap(func.grad(rule.apply))(x),
        lambda x: func.jacfwd(by_vjp.apply)(x).diagonal(),
        lambda x: torch.autograd.functional.jacobian(rule.apply, x, vectorize=True).diagonal(),
    ):
        assert_close(run(good), masked(torch.ones(2), good))
        with pytest.raises(RuleError, match="transposes to NaN"):
            run(bad)
    x = good.clone().requires_grad_()
    assert torch.autograd.grad(rule.apply(x), x, torch.tensor([torch.nan, 1.0]))[0][0].isnan()


@pytest.mark.parametrize(
    "derivative",
    [
        {"vjp": lambda grad, x: grad * x.cos()},
        {"jvp": lambda tangent, x: tangent * x.cos()},
        {"partials": lambda x: x.cos()},
        {"vjp": lambda grad, x: torchrules.vjp(torch.sin, x)[1](grad)[0]},
        {"vjp": lambda grad, x: torch.func.vjp(torch.sin, x)[1](grad)[0]},
    ],
)
def test_a_backward_pass_in_inference_mode(derivative):
    rule, x = helpers.rule_with(**derivative), A[0].clone().requires_grad_()
    out, ones = rule.apply(x), torch.ones_like(x)
    with assert_fires(rule, mode="vjp", times=2), torch.inference_mode():
        found = [torch.autograd.grad(out, x, each, retain_graph=True)[0] for each in (ones, ones.clone())]
        found.append(torchrules.grad(lambda x: x.sin().sum())(x))
    assert_close(found, [x.detach().cos()] * 3)


def quietly(write):
    def linear(seed, x):
        seed = seed * 1
        with torch.no_grad():
            write(seed, x.cos())
        return seed

    return linear


def behind_its_back(seed, x):
    total = torch.zeros_like(x)
    alias = total.detach()
    total += seed
    alias *= x.cos()
    return total


@pytest.mark.parametrize("direction", ["vjp", "jvp"])
@pytest.mark.parametrize(
    "linear",
    [
        quietly(torch.Tensor.mul_),
        quietly(lambda seed, slope: seed.__setitem__(slice(None), seed * slope)),
        quietly(lambda seed, slope: seed[None].mul_(slope)),
        quietly(lambda seed, slope: torch.mul(seed, slope, out=seed)),
        behind_its_back,
    ],
)
def test_a_write_that_autograd_does_not_record_is_not_transposed(linear, direction):
    rule = helpers.rule_with(**{direction: linear})
    own, derived = (helpers.backward, helpers.forward_mode)[:: 1 if direction == "vjp" else -1]
    assert_close(own(rule.apply), helpers.X.cos())
    for _ in range(2):
        with pytest.raises(RuleError, match="must be linear"):
            derived(rule.apply)


def test_a_batch_of_conjugated_cotangents_is_transposed():
    rule = rule_with(lambda x: x * 1, jvp=lambda tangent, x: torch.zeros_like(x) + 2 * tangent)
    batch = torch.stack([X, X]) * (1 + 1j)
    found = torch.vmap(torch.func.grad(lambda x: (rule.apply(x).conj() * 1j).real.sum()))(batch)
    assert_close(found, torch.full_like(batch, 2j))


def rotated(x):
    pairs = torch.view_as_complex(x.reshape(2, -1, 2))
    return torch.view_as_real(pairs * complex(0.6, 0.8)).reshape(x.shape)


ROWS, CLASSES = torch.arange(8.0, dtype=X.dtype).view(2, 4).cos(), torch.tensor([1, 3])


@pytest.mark.parametrize(
    "linear",
    [
        rotated,
        lambda x: F.nll_loss(x, CLASSES, ROWS[0].abs()),
        lambda x: F.nll_loss(x[..., None, None], CLASSES[:, None, None]),
        lambda x: torch.xlogy(x, ROWS.exp()),
        lambda x: torch.special.xlog1py(x, ROWS.exp()),
    ],
)
def test_a_linear_op_is_transposed_on_every_call(linear):
    rule = rule_with(lambda x: linear(x), jvp=lambda tangent: linear(tangent))
    for _ in range(3):
        assert_close(
            helpers.backward(lambda x: rule.apply(x).sin(), ROWS),
            helpers.backward(lambda x: linear(x).sin(), ROWS),
        )


def test_a_closed_jvp_may_view_its_tangent_as_complex():
    rule = rule_with(jvp=lambda tangent: torch.view_as_real(torch.view_as_complex(tangent) * 1j))
    for _ in range(3):
        assert helpers.backward(rule.apply, ROWS.view(4, 2)).tolist() == [[1, -1]] * 4


def test_an_op_that_has_no_derivative_is_not_called_nonlinear():
    rule = rule_with(vjp=lambda grad, x: torch.ops.aten.hardsigmoid_backward(grad, x))
    with pytest.raises(RuleError, match="torch has no derivative for an op"):
        func.jvp(rule.apply, (X,), (X,))


def guarded_root(seed, x):
    slope = seed / (2 * x.sqrt())
    return slope.masked_fill(slope.isinf(), 0)


@pytest.mark.parametrize(
    ("derivative", "run"),
    [
        ({"vjp": lambda grad, x: guarded_root(grad, x)}, helpers.forward_mode),
        ({"jvp": lambda tangent, x: guarded_root(tangent, x)}, helpers.backward),
    ],
    ids=["vjp", "jvp"],
)
def test_a_guard_against_infinities_is_not_lost_in_the_transpose(derivative, run):
    rule = helpers.rule_with(lambda x: x.sqrt(), **derivative)
    for _ in range(2):
        assert run(rule.apply, torch.tensor([1.0, 4.0])).tolist() == [0.5, 0.25]
    with pytest.raises(RuleError, match="masks a term that is not finite"):
        run(rule.apply, torch.tensor([0.0, 4.0]))


def test_a_jvp_that_applies_its_own_rule_is_explained():
    rule = helpers.rule_with(lambda x: x.cumsum(0), jvp=lambda tangent: rule.apply(tangent))
    with pytest.raises(RuleError, match=r"(?s)applies its own rule.*Write `vjp`"):
        helpers.backward(rule.apply)


@pytest.mark.parametrize(
    "vjp",
    [lambda grad, x: (grad * x.cos()).nan_to_num(), lambda grad, x: grad * x.cos() + x],
    ids=["by its ops", "by its values"],
)
def test_a_refusal_stays_in_a_graph_that_uses_only_the_derivative_of_its_result(vjp):
    rule = helpers.rule_with(vjp=vjp)
    slope = torch.func.grad(lambda x: torch.func.jvp(rule.apply, (x,), (torch.ones_like(x),))[1].sum())
    with pytest.raises(RuleError, match="must be linear"):
        helpers.compiled(slope)(helpers.X)


def test_a_check_by_values_compiles_into_a_backward_pass_under_vmap():
    rule = rule_with(jvp=lambda tangent, x: tangent * x.cos() + 0 * x)
    assert_close(helpers.backward(helpers.compiled(func.vmap(rule.apply))), X.cos())


def with_running_peak(kind):
    """A rule whose `vjp` notes the largest cotangent that it has seen, and where it notes that."""
    state = types.SimpleNamespace(peak=torch.zeros((), dtype=X.dtype))
    inner = rule_with(lambda x: x + 0, vjp=lambda grad: grad)  # Only values show that a rule is linear.

    def vjp(grad, x):
        state.peak = torch.maximum(state.peak, grad.abs().max())
        return inner.apply(grad) * x.cos()

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return vjp(grad, *ctx.saved_tensors)

    makers = {
        "watched": lambda: rule_with(vjp=vjp),
        "opaque": lambda: rule_with(vjp=torchrules.opaque(vjp)),
        "converted": lambda: torchrules.from_function(Function),
    }
    return makers[kind](), state


@pytest.mark.parametrize("kind", ["watched", "opaque", "converted"])
def test_made_up_cotangents_do_not_stay_in_a_derivatives_state(kind):
    rule, state = with_running_peak(kind)
    assert_close(helpers.forward_mode(rule.apply), X.cos())
    assert state.peak == 0
