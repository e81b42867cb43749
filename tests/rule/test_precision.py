"""Under autocast, a derivative runs in the precision that its `forward` really used."""

import pytest
import torch
from torch.testing import assert_close

import torchrules
from tests.rule.helpers import by_autograd, compiled, recomputed, rule_with
from torchrules import RuleError, opaque


def product(x, w):
    return x @ w.T


def island(x, w):
    with torch.autocast("cpu", enabled=False):
        return x.float() @ w.T


FLOAT32 = {
    "block": island,
    "decorator": torch.autocast("cpu", enabled=False)(lambda x, w: x.float() @ w.T),
    "custom_fwd": torch.amp.custom_fwd(product, device_type="cpu", cast_inputs=torch.float32),
    "beside half precision": lambda x, w: island(x, w) + 0 * product(x, w),
    "nested rule": lambda x, w: rule_with(island, vjp=lambda grad: (0, 0)).apply(x, w),
    "opaque": opaque(lambda x, w: island(x, w)),
}


def gradient(f, x, w, mode):
    f = compiled(f, fullgraph=False) if mode == "compiled" else f
    with torch.autocast("cpu", dtype=torch.float16):
        if mode == "func.grad":
            return torch.func.grad(lambda w: (1e-9 * f(x, w)).sum())(w)
        out = f(x, w := w.clone().requires_grad_())
    return torch.autograd.grad((1e-9 * out).sum(), w)[0]


@pytest.mark.parametrize("mode", ["eager", "func.grad", "compiled"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("how", FLOAT32)
def test_a_float32_island_has_a_float32_derivative(how, dtype, mode):
    """In float16 these gradients would be zero."""
    rule = rule_with(FLOAT32[how], vjp=lambda grad, x, w: (grad @ w, grad.T @ x))
    x, w = torch.ones(1, 2, dtype=dtype), torch.ones(3, 2)
    assert_close(gradient(rule.apply, x, w, mode), torch.full_like(w, 1e-9), rtol=1e-4, atol=0)
    assert not vars(x)


def test_a_forward_that_autocast_leaves_alone_has_a_float32_derivative():
    rule = rule_with(lambda x, w: (x[:, None] * w).sum(-1), vjp=lambda grad, x, w: (grad @ w, grad.T @ x))
    found = gradient(rule.apply, torch.ones(1, 2), torch.ones(3, 2), "eager")
    assert_close(found, torch.full((3, 2), 1e-9), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("forward", "is_on"),
    [
        (product, True),
        (lambda x, w: product(x, w).float(), True),
        (torch.amp.custom_fwd(product, device_type="cpu"), True),
        (torch.autocast("cpu", dtype=torch.bfloat16)(product), False),
    ],
)
def test_a_forward_in_half_precision_has_its_derivative_in_that(forward, is_on):
    dtypes = []

    @torch.amp.custom_bwd(device_type="cpu")
    def vjp(grad, x, w):
        dtypes.append((grad @ w).dtype)
        return grad @ w, grad.T @ x

    x = torch.ones(1, 2, requires_grad=True)
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=is_on):
        out = rule_with(forward, vjp=vjp).apply(x, torch.ones(3, 2))
    out.sum().backward()
    assert (dtypes, x.grad.tolist()) == ([torch.bfloat16], [[3, 3]])


@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["traceable", "opaque"])
@pytest.mark.parametrize("written", ["vjp", "jvp"])
def test_a_transposed_derivative_keeps_to_the_island(written, mark):
    torch.manual_seed(0)
    x, w = torch.randn(2, 5), torch.randn(5, 5)

    def forward(x):
        with torch.autocast("cpu", enabled=False):
            return x @ w

    derivative = {"vjp": lambda grad: grad @ w.T, "jvp": lambda tangent: tangent @ w}[written]
    rule = rule_with(forward, **{written: mark(derivative)})
    with torch.autocast("cpu"):
        found = torch.func.jvp(rule.apply, (x,), (x,))[1], torch.func.vjp(rule.apply, x)[1](x)[0]
    assert_close(found, (x @ w, x @ w.T))


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda x, s: torch.vmap(f, (0, None))(x, s)])
def test_partials_are_summed_in_the_precision_of_their_input(wrap):
    rule = rule_with(lambda x, s: (x.float() * s).half(), partials=lambda x, s: (s, x))
    scale = torch.ones(1, requires_grad=True)
    wrap(rule.apply)(torch.full((1, 1000), 100.0).half(), scale).float().sum().backward()
    assert scale.grad == 100_000


class Experts(torch.nn.Module):
    """Routes in float32 from half-precision features, so a rerun in another precision picks other experts."""

    def __init__(self):
        super().__init__()
        self.features, self.gate, self.experts = (torch.nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        features = self.features(x)
        with torch.autocast("cpu", enabled=False):
            scores = self.gate(features.float()).softmax(1)
        picked = scores * torch.nn.functional.one_hot(scores.argmax(1), 16)
        return self.experts(features).float() * picked


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("vjp", [by_autograd, recomputed])
def test_a_module_with_an_island_is_differentiated_as_it_ran(vjp, dtype, mode):
    torch.manual_seed(0)
    module, x = Experts(), torch.randn(1000, 16, dtype=dtype, requires_grad=True)
    rule = rule_with(lambda f, x: f(x), vjp=vjp)
    apply = compiled(rule.apply) if mode == "compiled" else rule.apply
    with torch.autocast("cpu"):
        outs = apply(module, x), module(x)
    found, expected = (torch.autograd.grad(out.sum(), (x, *module.parameters())) for out in outs)
    assert_close(found, expected, rtol=0, atol=0)


def test_so_is_a_helper_with_an_island():
    def mixed(x, w):
        return island(product(x, w), w)

    torch.manual_seed(0)
    x, w = torch.randn(5, 4, requires_grad=True), torch.randn(4, 4)
    rule = rule_with(mixed, vjp=lambda grad, x, w: torch.func.vjp(mixed, x, w)[1](grad))
    with torch.autocast("cpu"):
        outs = rule.apply(x, w), mixed(x, w)
    assert_close(*(torch.autograd.grad(out.sum(), x) for out in outs), rtol=0, atol=0)


def test_an_island_that_forward_itself_makes_is_differentiated_in_float32():
    def forward(x, w):
        with torch.autocast("cpu", enabled=False):
            out = product(x, w)
        return out + 0 * product(x, w)

    rule = rule_with(forward, vjp=lambda grad, x, w: torchrules.vjp(product, x, w)[1](grad))
    found = gradient(rule.apply, torch.ones(1, 2), torch.ones(3, 2), "eager")
    assert_close(found, torch.full((3, 2), 1e-9), rtol=1e-4, atol=0)


def test_a_convolution_is_differentiated_under_autocast():
    conv, x = torch.nn.Conv1d(2, 2, 1), torch.randn(3, 2, 4, requires_grad=True)
    with torch.autocast("cpu"):
        outs = rule_with(lambda f, x: f(x), vjp=by_autograd).apply(conv, x), conv(x)
    assert_close(*(torch.autograd.grad(out.sum(), (x, conv.weight)) for out in outs))


class Attention(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 24)
        self.offsets = torch.nn.Parameter(torch.randn(5, 5))

    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(
            *super().forward(x).chunk(3, -1), self.offsets
        )


LAYERS = {
    "attention": Attention,
    "encoder": lambda: torch.nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True),
    "norms": lambda: torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.RMSNorm(8)),
    "convolution": lambda: torch.nn.Sequential(torch.nn.Conv1d(5, 5, 3), torch.nn.GroupNorm(1, 5)),
}


@pytest.mark.parametrize("vjp", [by_autograd, recomputed])
@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_torchs_layers_are_differentiated_as_they_ran(make, vjp):
    torch.manual_seed(0)
    module, x = make(), torch.randn(2, 5, 8, requires_grad=True)
    with torch.autocast("cpu"):
        outs = rule_with(lambda f, x: f(x), vjp=vjp).apply(module, x), module(x)
    found, expected = (torch.autograd.grad(out.sin().sum(), (x, *module.parameters())) for out in outs)
    assert_close(found, expected, rtol=0.02, atol=0.02)


def test_an_op_that_autocast_does_not_cast_for_is_explained():
    def vjp(grad, x, w):
        return torch.nn.grad.conv1d_input(x.shape, w, grad), torch.nn.grad.conv1d_weight(x, w.shape, grad)

    rule = rule_with(lambda x, w: torch.conv1d(x, w), vjp=vjp)
    with torch.autocast("cpu"):
        out = rule.apply(torch.ones(1, 1, 2, requires_grad=True), torch.ones(1, 1, 1))
    with pytest.raises(RuleError, match=r"Mine.vjp mixes precisions(.|\n)*x.to\(grad.dtype\)"):
        out.sum().backward()


def test_so_is_bfloat16_in_numpy():
    rule = rule_with(torchrules.opaque(lambda x: torch.as_tensor(x.numpy() * 2)), partials=lambda: 2)
    with pytest.raises(RuleError, match="gives NumPy a bfloat16 tensor"):
        rule.apply(torch.ones(1, dtype=torch.bfloat16))
