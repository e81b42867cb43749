"""Structures as a rule's inputs and outputs. The rules double the true derivative, so a dropped one shows."""

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchrules
from tests.structures.zoo import ZOO, Mutable, Pair, by_attribute
from torchrules import Rule, RuleError
from torchrules._structures.tree import flatten, rebuild


class Doubled(Rule):
    surrogate = True

    def forward(structure, x, *, use):
        return use(structure, x).sin()

    def vjp(grad, structure, x, use):
        return torchrules.vjp(lambda structure, x: use(structure, x).sin(), structure, x)[1](2 * grad)


def backward(f, *tensors):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    return torch.autograd.grad(f(*leaves).sum(), leaves, materialize_grads=True)


def dual(f, *tensors):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(*[forward_ad.make_dual(t, t) for t in tensors])).tangent


def summed(f):
    return lambda *tensors: f(*tensors).sum()


def compiled(f):
    torch.compiler.reset()
    return torch.compile(f, fullgraph=True, backend="aot_eager")


def exported(f, *tensors):
    class Applied(nn.Module):
        def forward(self, w, b, x):
            return f(w, b, x)

    return backward(torch.export.export(Applied(), tensors).module(), *tensors)


EAGER = {
    "backward": backward,
    "double backward": lambda f, *t: backward(
        lambda *u: torch.autograd.grad(f(*u).sum(), u[0], create_graph=True)[0], *t
    ),
    "forward_ad": dual,
    "jacfwd": lambda f, *t: func.jacfwd(f, (0, 1, 2))(*t),
    "vmap(grad)": lambda f, *t: func.vmap(func.grad(summed(f), (0, 1, 2)))(
        *[torch.stack([u, -u]) for u in t]
    ),
    "hessian": lambda f, *t: func.hessian(summed(f))(*t),
    "checkpoint": lambda f, *t: backward(lambda *u: checkpoint(f, *u, use_reentrant=False), *t),
}
TRACED = {
    "compile": lambda f, *t: backward(compiled(f), *t),
    "compile(grad)": lambda f, *t: compiled(func.grad(summed(f), (0, 1, 2)))(*t),
    "export": exported,
}


def assert_doubled(kind, mode, reference_mode, tied=False):
    make, use = ZOO[kind]
    if "module" in kind:  # nn.Parameter would cut the graph.
        template = make(torch.ones(3), torch.ones(3))
        leaves, layout = flatten(template, "s")
        make = lambda w, b: rebuild(layout, [w, b, leaves[2]])  # noqa: E731

    def ruled(w, b, x):
        return Doubled.apply(make(w, w if tied else b), x, use=use) + 0 * b

    def reference(w, b, x):
        return 2 * (w * x + (w if tied else b)).sin() + 0 * b

    tensors = [torch.randn(3) for _ in range(3)]
    assert_close(mode(ruled, *tensors), reference_mode(reference, *tensors))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ZOO)
def test_every_kind_in_every_eager_mode(kind, tied):
    for mode in EAGER.values():
        assert_doubled(kind, mode, mode, tied)


@pytest.mark.parametrize("mode", TRACED)
@pytest.mark.parametrize(
    ("kind", "tied"),
    [("dict", False), ("dataclass", True), ("getattr", False), ("closure", False), ("partial", True)],
)
def test_traced_modes(kind, tied, mode):
    assert_doubled(kind, TRACED[mode], backward, tied)


class Call(Rule):
    surrogate = True

    def forward(f, x):
        return f(x)

    def vjp(grad, f, x):
        return torchrules.vjp(lambda f, x: f(x), f, x)[1](2 * grad)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3).eval(), nn.Tanh(), nn.Linear(3, 3))
        self.body[3].weight = self.body[0].weight
        self.body[3].bias.requires_grad_(False)

    def forward(self, x):
        return Call.apply(self.body, x)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda model, x: model,
        lambda model, x: compiled(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    ],
    ids=["eager", "compile", "export", "strict export"],
)
def test_a_module_with_ties_buffers_and_frozen_parameters_is_trained(prepare):
    model, x = Model(), torch.randn(4, 3)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = torch.autograd.grad(2 * model.body(x).sum(), trained)
    prepare(model, x)(x).sum().backward()
    assert_close([parameter.grad for parameter in trained], list(expected))
    assert model.body[3].bias.grad is None


def test_hand_written_shares_of_a_tied_tensor_add_up():
    class Add(Rule):
        def forward(pair):
            return pair.w + pair.b

        def vjp(grad):
            return Pair(grad, grad)

    assert backward(lambda w: Add.apply(Pair(w, w)), torch.ones(())) == (2,)


def test_copies_of_a_tied_total_are_refused():
    class Negated(Rule):
        def forward(pair):
            return -pair.w * pair.b

        def vjp(grad, pair):
            (total,) = torchrules.vjp(lambda pair: pair.w * pair.b, pair)[1](grad)
            return Pair(-total.w, -total.b)

    with pytest.raises(RuleError, match="whole gradient or a share"):
        backward(lambda w: Negated.apply(Pair(w, w)), torch.ones(()))


def test_changes_after_forward_do_not_reach_the_derivative():
    w, b, x = (torch.randn(3, requires_grad=True) for _ in range(3))
    gain, structure = 2.0, Mutable(w, b)
    out = Doubled.apply(structure, x, use=by_attribute) + Call.apply(lambda x: gain * x, x)
    gain, structure.w = 100.0, torch.zeros(3)
    assert_close(torch.autograd.grad(out.sum(), x)[0], 2 * w * (w * x + b).cos() + 4)


def test_on_each_device(device):
    layer, x = nn.Linear(3, 3, device=device), torch.randn(3, device=device)
    gradient = torchrules.grad(lambda layer: Call.apply(layer, x).sum())(layer)
    assert_close(gradient.weight, 2 * x.expand(3, 3))
