"""Structures as a rule's inputs and outputs. The rules double the true derivative, so a dropped one shows."""

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn.utils import prune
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


class CallForwards(Rule):
    surrogate = True

    def forward(f, x):
        return f(x)

    def jvp(tangent, f, x):
        return 2 * torchrules.jvp(lambda f, x: f(x), (f, x), tangent)[1]


@pytest.mark.parametrize("mode", EAGER)
def test_a_jvp_gets_a_closures_tangent_from_torchrules_jvp(mode):
    def ruled(w, b, x):
        return CallForwards.apply(lambda x: (w * x + b).sin(), x)

    tensors = [torch.randn(3) for _ in range(3)]
    assert_close(EAGER[mode](ruled, *tensors), EAGER[mode](lambda w, b, x: 2 * (w * x + b).sin(), *tensors))


class Caching(nn.Linear):
    def forward(self, x):
        self.latest = super().forward(x).tanh()
        return self.latest


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Caching(3, 3),
        lambda: nn.utils.weight_norm(nn.Linear(3, 3)),
        lambda: prune.l1_unstructured(nn.Linear(3, 3), "weight", 0.3),
        lambda: Recurrent(3, 3),
    ],
    ids=["cached activation", "weight_norm", "prune", "LSTM"],
)
def test_a_module_that_has_been_used_before(make):
    module, x = make(), torch.randn(4, 2, 3)
    for _ in range(2):
        expected = torch.autograd.grad(2 * module(x).sum(), list(module.parameters()))
        assert_close(torch.autograd.grad(Call.apply(module, x).sum(), list(module.parameters())), expected)


class Shifted(nn.Module):
    def forward(self, x):
        return x + self.shift


def test_a_computed_attribute_that_forward_reads_gets_its_gradient():
    module, source = Shifted(), torch.ones(3, requires_grad=True)
    module.shift = 5 * source
    Call.apply(module, torch.ones(3)).sum().backward()
    assert source.grad.tolist() == [10, 10, 10]


def test_a_gradient_for_a_computed_attribute_that_forward_never_read_is_not_dropped():
    class Ignores(Call):
        def forward(f, x):
            return x + 1

    module = Shifted()
    module.shift = 5 * torch.ones(3, requires_grad=True)
    with pytest.raises(RuleError, match=r"Ignores.vjp gives a gradient to `f.shift`"):
        Ignores.apply(module, torch.ones(3)).sum().backward()


@pytest.mark.parametrize(
    ("module", "fix"), [(nn.BatchNorm1d(3), "eval mode"), (nn.LazyLinear(3), "Call the module once")]
)
def test_a_module_that_would_change_itself(module, fix):
    with pytest.raises(RuleError, match=fix):
        Call.apply(module, torch.randn(4, 3))


def test_a_derivative_that_would_draw_another_dropout_mask():
    module, x = nn.Sequential(nn.Linear(3, 3), nn.Dropout()), torch.randn(4, 3)
    with pytest.raises(RuleError, match=r"Call.vjp draws new random numbers.*has dropout on"):
        Call.apply(module, x).sum().backward()
    with pytest.raises(RuleError, match=r"has dropout on"):
        func.grad(lambda x: Call.apply(module, x).sum())(x)
    Call.apply(module.eval(), x).sum().backward()
    assert module[0].bias.grad.tolist() == [8, 8, 8]


def test_a_derivative_that_repeats_the_dropout_mask():
    class Repeats(Rule):
        random = True

        def forward(f, x):
            state = torch.get_rng_state()
            return torchrules.keep(f(x), state=state)

        def vjp(grad, f, x, state):
            with torch.random.fork_rng():
                torch.set_rng_state(state)
                return torchrules.vjp(lambda f, x: f(x), f, x)[1](grad)

    x = torch.ones(50, requires_grad=True)
    out = Repeats.apply(nn.Dropout(), x)
    assert_close(torch.autograd.grad(out.sum(), x)[0], out.detach())


def called(module, x):
    return module(x)


def test_a_hook_that_is_added_after_compiling_is_run():
    torch.compiler.reset()
    module, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(2)
    run = torch.compile(lambda x: Doubled.apply(module, x, use=called), backend="aot_eager", fullgraph=True)
    assert_close(run(x), module(x).sin())
    module[0].register_forward_hook(lambda module, args, out: 3 * out)
    assert_close(run(x), module(x).sin())


def test_a_module_that_uses_a_layer_twice_is_exported():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(layer := nn.Linear(2, 2), nn.Tanh(), layer)

        def forward(self, x):
            return Doubled.apply(self.body, x, use=called).sum()

    model, x = Model(), torch.ones(2)
    exported = torch.export.export(model, (x,)).module()
    expected = torch.autograd.grad(2 * model.body(x).sin().sum(), list(model.parameters()))
    assert_close(torch.autograd.grad(exported(x), list(model.parameters())), expected)


def test_a_distribution_whose_transform_knows_its_inverse():
    kinds, shift, x = torch.distributions, torch.tensor(0.5, requires_grad=True), torch.ones(2)
    shifted = kinds.TransformedDistribution(kinds.Normal(0.0, 1.0), [kinds.AffineTransform(shift, 2.0)])
    expected = torch.autograd.grad(2 * shifted.log_prob(x).sin().sum(), shift)
    out = Doubled.apply(shifted, x, use=lambda each, x: each.log_prob(x))
    assert_close(torch.autograd.grad(out.sum(), shift), expected)
