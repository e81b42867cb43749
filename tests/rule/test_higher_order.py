"""A derivative that differentiates code is right, or refused, where torch's own higher derivatives are wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import torchrules
from tests.rule.helpers import SECOND_ORDER, X, recomputed, rule_with
from torchrules import RuleError


def pushed(tangent, f, x):
    return torchrules.jvp(lambda f, x: f(x), (f, x), tangent)[1]


BY_JVP = rule_with(lambda f, x: f(x), jvp=pushed)
BY_VJP = rule_with(lambda f, x: f(x), vjp=recomputed)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.linspace(0.5, 2, 3))

    def forward(self, x):
        return self.function(x, self.weight)


NORMS = {
    "LayerNorm": lambda: nn.LayerNorm((3, 3)),
    "BatchNorm": lambda: nn.BatchNorm1d(3, track_running_stats=False),
    "BatchNorm in eval": lambda: nn.BatchNorm1d(3).eval(),
    "InstanceNorm": lambda: nn.InstanceNorm1d(3, affine=True),
    "by keyword": lambda: Calling(lambda x, w: F.layer_norm(x.mT, [3], eps=0.1, bias=w).view(2, 3, 3)),
    "torch.layer_norm": lambda: Calling(lambda x, w: torch.layer_norm(x, (3,), w)),
    "torch.batch_norm": lambda: Calling(
        lambda x, w: torch.batch_norm(x, w, None, None, None, True, 0.1, 0.01, False)
    ),
}
LINALG = {
    "solve": lambda x, w: torch.linalg.solve(x, w),
    "det": lambda x, w: x.det(),
    "linalg.det": lambda x, w: torch.linalg.det(x),
    "logdet": lambda x, w: torch.logdet(x @ x.mT),
    "slogdet": lambda x, w: torch.linalg.slogdet(x)[1],
    "solve_ex": lambda x, w: torch.linalg.solve_ex(x, w).result,
    "tensorsolve": lambda x, w: torch.linalg.tensorsolve(x[:1].mT, w, dims=(0, 1)),
    "solve from the right": lambda x, w: torch.linalg.solve(x, x.cos(), left=False),
    "solve a batch of vectors": lambda x, w: torch.linalg.solve(A=x, B=x[..., 0].sin()),
    "lu_solve": lambda x, w: torch.linalg.lu_solve(*torch.linalg.lu_factor(x), x.cos(), adjoint=True),
}
NOT_MENDED = {
    "householder_product": lambda x, w: torch.linalg.householder_product(x[0], w),
}


def along(f, modes, directions):
    """The derivative of a scalar function along each direction in turn, in forward or reverse mode."""
    if not modes:
        return f
    inner, v = along(f, modes[:-1], directions), directions[len(modes) - 1]
    if modes[-1] == "f":
        return lambda x: func.jvp(inner, (x,), (v,))[1]
    return lambda x: (func.grad(inner)(x) * v).sum()


def compare_with_differences(rule, module, modes):
    x, *directions = torch.randn(4, 2, 3, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def loss(run):
        return lambda x: (run(x) + 0.3).sin().sum()

    # Torch's own reverse mode is right up to the second order.
    below, v = along(loss(module), "r" * (len(modes) - 1), directions), directions[len(modes) - 1]
    expected = (below(x + 1e-6 * v) - below(x - 1e-6 * v)) / 2e-6
    found = along(loss(lambda x: rule.apply(module, x)), modes, directions)(x)
    assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "rule, modes", [(BY_JVP, "rr"), (BY_JVP, "fr"), (BY_JVP, "ff"), (BY_VJP, "fr"), (BY_VJP, "rrr")]
)
@pytest.mark.parametrize("name", NORMS)
def test_a_normalisation_is_right_at_every_order(name, rule, modes):
    compare_with_differences(rule, NORMS[name]().double(), modes)


@pytest.mark.parametrize("rule", [BY_JVP, BY_VJP])
def test_a_gradient_penalty_reaches_the_weights_around_a_normalisation(rule):
    net = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Tanh()).double()
    x = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)

    def of_penalty(out):
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *net.parameters()])

    assert_close(of_penalty(rule.apply(net, x)), of_penalty(net(x)))


def test_a_normalisation_keeps_its_dtype_under_autocast():
    net, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1)), torch.randn(4, 8)
    with torch.autocast("cpu"):
        found = func.grad(lambda x: BY_VJP.apply(net, x).float().sum())(x)
        assert_close(found, func.grad(lambda x: net(x).float().sum())(x), rtol=0.05, atol=0.02)


def test_an_override_meets_a_normalisation_and_not_its_steps():
    norm, x = nn.LayerNorm(3), torch.randn(2, 3)
    plain = rule_with(lambda x, shape, weight, bias: x * 1, vjp=lambda grad: (grad * 7, 0, 0, 0))

    def slope():
        return func.grad(lambda x: BY_VJP.apply(norm, x)[:, 0].sum())(x)

    expected = func.grad(lambda x: norm(x)[:, 0].sum())(x)
    with torchrules.override(torch.rsqrt, rule_with(lambda x: x.rsqrt(), partials=lambda: 0)):
        assert_close(slope(), expected)
    with torchrules.override(F.layer_norm, plain):
        assert slope().tolist() == [[7, 0, 0]] * 2


@pytest.mark.parametrize("modes", ["r", "f", "rr", "rf", "fr", "ff"])
@pytest.mark.parametrize("rule", [BY_JVP, BY_VJP], ids=["jvp", "vjp"])
@pytest.mark.parametrize("name", LINALG)
def test_solvers_and_determinants_are_right_in_either_direction(name, rule, modes):
    compare_with_differences(rule, Calling(LINALG[name]).double(), modes)


@pytest.mark.parametrize("name", LINALG)
def test_and_on_complex_matrices(name):
    x, tangent = torch.randn(2, 2, 3, 3, dtype=torch.complex128)
    function = lambda x: LINALG[name](x, x[0, 0])  # noqa: E731
    rule = rule_with(function, jvp=lambda tangent, x: func.jvp(function, (x,), (tangent,))[1])
    expected = (function(x + 1e-6 * tangent) - function(x - 1e-6 * tangent)) / 2e-6
    assert_close(func.jvp(rule.apply, (x,), (tangent,))[1], expected, rtol=1e-5, atol=1e-5)


def test_the_tangent_of_a_singular_determinant_is_refused():
    module, x = Calling(LINALG["det"]), torch.tensor([[1.0, 2.0], [2.0, 4.0]])
    with pytest.raises(RuleError, match="singular matrix"):
        func.jacfwd(lambda x: BY_JVP.apply(module, x))(x)


def factored(a, b):
    lu, pivots = torch.linalg.lu_factor(a)
    return torchrules.keep(torch.linalg.lu_solve(lu, pivots, b), lu=lu, pivots=pivots)


def by_factors(grad, out, lu, pivots):
    db = torch.linalg.lu_solve(lu, pivots, grad, adjoint=True)
    return -db @ out.mT, db


def by_solving(grad, a, out):
    db = torch.linalg.solve(a.mT, grad)
    return -db @ out.mT, db


SOLVERS = {
    "factors": rule_with(factored, vjp=by_factors, recompute=True),
    "solve": rule_with(lambda a, b: torch.linalg.solve(a, b), vjp=by_solving),
    "jvp": rule_with(
        lambda a, b: torch.linalg.solve(a, b),
        jvp=lambda tangent, a, out: torch.linalg.solve(a, tangent[1] - tangent[0] @ out),
    ),
}


def dual_gradient(f):
    def run(a):
        with forward_ad.dual_level():
            out = f(forward_ad.make_dual(a := a.clone().requires_grad_(), a.detach().cos()))
            return forward_ad.unpack_dual(torch.autograd.grad(out.sum(), a)[0]).tangent

    return run


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: func.vmap(func.jacfwd(f)),
        lambda f: func.vmap(func.jacrev(f)),
        lambda f: func.vmap(func.hessian(f)),
        lambda f: func.vmap(func.jacrev(func.jacrev(f))),
        dual_gradient,
    ],
    ids=["jacfwd", "jacrev", "hessian", "jacrev twice", "dual"],
)
@pytest.mark.parametrize("name", SOLVERS)
def test_a_batch_of_linear_systems(name, transform):
    a, b = well_posed(torch.randn(2, 3, 3).double()).flip(-1), torch.randn(3, 1).double()
    found = transform(lambda a: SOLVERS[name].apply(a, b.expand(*a.shape[:-1], 1)).sin())(a)
    assert_close(found, transform(lambda a: (a.inverse() @ b).sin())(a))


@pytest.mark.parametrize("name", NOT_MENDED)
def test_a_tangent_that_torch_cannot_differentiate_is_refused_only_then(name):
    module = Calling(NOT_MENDED[name]).double()
    for rule, modes in ((BY_JVP, "r"), (BY_JVP, "f"), (BY_VJP, "rr"), (BY_VJP, "rf"), (BY_VJP, "fr")):
        compare_with_differences(rule, module, modes)
    for modes in ("rr", "fr", "ff"):
        with pytest.raises(RuleError, match="whose derivative torch gets wrong"):
            compare_with_differences(BY_JVP, module, modes)


@pytest.mark.parametrize("modes", ["rr", "fr", "ff"])
def test_the_tangent_of_solving_with_a_constant_matrix_is_differentiated(modes):
    matrix = torch.eye(3, dtype=torch.float64) + 0.2
    module = Calling(lambda x, w: torch.linalg.solve(matrix, x.sin() * w)).double()
    compare_with_differences(BY_JVP, module, modes)


def of_a_penalty(out, *variables):
    (slope,) = torch.autograd.grad(out.sum(), variables[0], create_graph=True)
    return torch.autograd.grad(slope.square().sum(), variables)


@pytest.mark.parametrize("rule", [BY_JVP, BY_VJP])
@pytest.mark.parametrize("stop", [torch.Tensor.detach, lambda x: x.data])
def test_what_a_module_detaches_is_a_constant_at_every_order(rule, stop):
    module = Calling(lambda x, w: (x * w + stop((x * w).round() - x * w)).tanh())
    x = torch.tensor([0.3, -0.9, 0.6], requires_grad=True)
    assert_close(*(of_a_penalty(out, x, module.weight) for out in (rule.apply(module, x), module(x))))


def test_a_hook_in_a_module_acts_on_the_second_derivative_too():
    def halved(x, weight):
        hidden = x * weight
        if hidden.requires_grad:
            hidden.register_hook(lambda grad: grad / 2)
        return hidden.sin()

    module, x = Calling(halved), torch.randn(3, requires_grad=True)
    assert_close(*(of_a_penalty(out, x, module.weight) for out in (BY_VJP.apply(module, x), module(x))))


def test_a_sparse_gradient_passes_through_a_second_derivative():
    module = Calling(lambda x, w: (x * F.embedding(torch.tensor([0, 2]), w, sparse=True)).sin())
    module.weight, x = nn.Parameter(torch.randn(4, 3)), torch.randn(2, 3, requires_grad=True)
    found, expected = (of_a_penalty(out, x, module.weight) for out in (BY_VJP.apply(module, x), module(x)))
    assert_close([each.to_dense() for each in found], [each.to_dense() for each in expected])


@pytest.mark.parametrize("dim", [0, 1, None])
def test_weight_norm_has_a_right_second_derivative(dim):
    layer, x = (
        nn.utils.parametrizations.weight_norm(nn.Linear(3, 2), dim=dim).double(),
        torch.randn(4, 3).double(),
    )
    g, v = layer.parametrizations.weight.parameters()
    norm = v.norm() if dim is None else v.norm(dim=1 - dim, keepdim=True)
    outs = BY_VJP.apply(layer, x), x @ (g * v / norm).T + layer.bias
    assert_close(*(of_a_penalty(out.sin(), v, g) for out in outs))


def reversed_by_a_hook(x, weight):
    hidden = x * weight
    if hidden.requires_grad:
        hidden.register_hook(torch.neg)
    return hidden


def by_product(x, weight):
    return weight.scatter_reduce(0, torch.tensor([0, 0, 1]), x[0], reduce="prod")


@pytest.mark.parametrize(
    ("function", "message"), [(reversed_by_a_hook, "a hook"), (by_product, "`scatter_reduce`")]
)
def test_a_tangent_that_is_unlike_backward_is_not_transposed(function, message):
    module, x = Calling(function), (torch.rand(3, 3) + torch.eye(3)).requires_grad_()
    assert_close(*(torch.autograd.grad(out.sum(), x) for out in (BY_VJP.apply(module, x), module(x))))
    with pytest.raises(RuleError, match=message):
        BY_JVP.apply(module, x).sum().backward()


def test_a_wrong_tangent_is_refused_in_plain_forward_mode():
    with pytest.raises(RuleError, match="`scatter_reduce` by product"):
        func.jacfwd(lambda x: BY_JVP.apply(Calling(by_product), x))(torch.rand(3, 3))


def well_posed(x):
    return x / 4 + 2 * torch.eye(3)


WRONG_TANGENTS = {
    "cholesky_inverse": lambda x, w: torch.cholesky_inverse(well_posed(x).tril()),
    "as many as rows": lambda x, w: well_posed(torch.cat([x, x[:1].cos()])).tril().cholesky_inverse(),
    "upper": lambda x, w: well_posed(x).triu().cholesky_inverse(upper=True),
    "triangular_solve": lambda x, w: torch.triangular_solve(x.cos(), well_posed(x)).solution,
    "transposed": lambda x, w: w[:, None].triangular_solve(A=well_posed(x), upper=False, transpose=True)[0],
    "unitriangular": lambda x, w: torch.triangular_solve(x, x[0], unitriangular=True)[0],
    "its copy": lambda x, w: torch.triangular_solve(x, well_posed(x[0])).cloned_coefficient,
    "cumprod": lambda x, w: x.flatten(1).cumprod(-1).view(-1),
    "of a scalar": lambda x, w: torch.cumprod(x[0, 0, 0], dim=0),
}


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
@pytest.mark.parametrize(
    "rule, modes", [(BY_JVP, "f"), (BY_JVP, "r"), (BY_JVP, "ff"), (BY_JVP, "rf"), (BY_VJP, "fr")]
)
@pytest.mark.parametrize("name", WRONG_TANGENTS)
def test_an_op_whose_tangent_torch_gets_wrong_is_right(name, rule, modes):
    compare_with_differences(rule, Calling(WRONG_TANGENTS[name]).double(), modes)


def test_the_second_derivative_of_cumprod_is_right_at_zero():
    module, x = Calling(lambda x, w: x.cumprod(0)[-1]), torch.tensor([2.0, 0.0, 3.0])
    hessian = func.jacfwd(func.jacfwd(lambda x: BY_JVP.apply(module, x)))(x)
    assert hessian.tolist() == [[0, 3, 0], [3, 0, 2], [0, 2, 0]]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_hessian_of_a_log_determinant_by_its_cholesky_factor(compiled):
    logdet = rule_with(
        lambda a: 2 * torch.linalg.cholesky(a).diagonal().log().sum(),
        vjp=lambda grad, a: grad * torch.cholesky_inverse(torch.linalg.cholesky(a)),
    )
    x = torch.randn(3, 2, dtype=torch.float64)

    def of(logdet):
        return lambda x: logdet(x @ x.T + torch.eye(3))

    hessian = func.hessian(of(logdet.apply))
    hessian = torch.compile(hessian, backend="aot_eager", fullgraph=True) if compiled else hessian
    assert_close(hessian(x), func.jacrev(func.jacrev(of(torch.logdet)))(x))


def test_a_transposed_jvp_takes_the_path_for_training():
    def quantized(x, weight):
        hidden = x * weight
        return hidden + (hidden.round() - hidden).detach() if hidden.requires_grad else hidden.round()

    module, x = Calling(quantized), torch.randn(3)
    assert_close(torch.autograd.grad(BY_JVP.apply(module, x).sum(), module.weight)[0], x)


def test_a_compiled_batch_of_hessians_through_a_solve():
    logdet = rule_with(
        lambda a: torch.linalg.slogdet(a)[1],
        jvp=lambda tangent, a: torch.linalg.solve(a, tangent).diagonal().sum(),
    )
    a = well_posed(torch.randn(2, 3, 3).double())
    found = torch.compile(func.vmap(func.hessian(logdet.apply)), backend="aot_eager")(a)
    assert_close(found, torch.stack([func.jacrev(func.jacrev(torch.logdet))(each) for each in a]))


@pytest.mark.parametrize("mode", SECOND_ORDER)
@pytest.mark.parametrize(
    "power",
    [lambda x, z: x**z, torch.pow, lambda x, z: x.pow(torch.tensor(z, dtype=torch.complex128))],
    ids=["operator", "function", "tensor"],
)
def test_a_complex_power_of_a_real_tensor(power, mode):
    z = 1.5 + 2j
    rule = rule_with(
        lambda x: power(x * x + 1, z).imag, partials=lambda x: (2 * x * z * power(x * x + 1, z - 1)).imag
    )
    base = (X * X + 1).to(torch.complex128)
    expected = 2 * z * base ** (z - 1) + 4 * X * X * z * (z - 1) * base ** (z - 2)
    assert_close(SECOND_ORDER[mode](rule.apply), expected.imag)
