"""Each spelling of an op reaches the rule with the same arguments, eagerly and compiled."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.conftest import IS_OLDEST_TORCH
from tests.rule.helpers import X, backward, compiled, rule_with
from torchrules import RuleError, override

BOTH = pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
SEVENS = torch.full_like(X, 7)


@BOTH
@pytest.mark.parametrize("f", [lambda x: abs(x), lambda x: next(map(abs, [x]))])
def test_pythons_abs(f, wrap):
    with override(torch.abs, rule_with(lambda x: x.abs(), partials=lambda: 7)):
        assert_close(backward(wrap(f)), SEVENS)
        assert wrap(lambda x: abs(-x.shape[0]) * x)(X).equal(3 * X)


@BOTH
def test_pythons_prod(wrap):
    with override(torch.mul, rule_with(lambda a, b: a * b, partials=lambda: (7, 0))):
        assert_close(
            torch.autograd.grad(wrap(lambda x: math.prod([x]))(x := X.clone().requires_grad_()).sum(), x)[0],
            SEVENS,
        )


@BOTH
@pytest.mark.parametrize("f", [lambda x: x.norm(), lambda x: torch.norm(x), lambda x: x.norm(2, 0)])
def test_a_composite_in_python_outside_nn(f, wrap):
    def forward(x, *, ord=2, dim=None, keepdim=False):
        return torch.linalg.vector_norm(x, ord, dim, keepdim)

    with override(torch.linalg.vector_norm, rule_with(forward, vjp=lambda grad, x: 7 * grad.expand_as(x))):
        assert_close(wrap(f)(x := X.clone().requires_grad_()), X.norm())
        assert_close(torch.autograd.grad(wrap(f)(x), x)[0], SEVENS)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: torch.einsum("i,i->i", x, x),
        lambda x: torch.cat(x.split(2)),
        lambda x: torch.broadcast_tensors(x, x[:1])[1],
        lambda x: torch.cdist(x[:, None], x[:, None] + 1),
    ],
)
def test_other_composites_still_compile_whole(f):
    with override(torch.round, rule_with(lambda x: x.round(), partials=lambda: 1)):
        assert_close(backward(compiled(f)), backward(f))


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: compiled(f, fullgraph=False)])  # Torch warns there.
@pytest.mark.filterwarnings("ignore:Implicit dimension")
def test_an_argument_that_the_python_wrapper_works_out(wrap):
    x = torch.arange(8.0).view(2, 2, 2)
    rule = rule_with(lambda x, *, dim=-1: 2 * x.softmax(dim), derivative="autograd")
    with override(torch.softmax, rule):
        found = wrap(lambda x: F.softmax(x))(x)
    assert_close(found, 2 * x.softmax(0))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_reduction_has_the_form_that_the_named_op_takes(reduction):
    seen, target = [], torch.tensor([0])

    def forward(x, target, *, reduction="mean", weight=None, ignore_index=-100):
        seen.append(reduction)
        return x.sum()

    for op in (F.nll_loss, torch.ops.aten.nll_loss):
        with override(op, rule_with(forward, derivative="autograd")):
            F.nll_loss(X[None], target, reduction=reduction)
            F.cross_entropy(X[None], target, reduction=reduction)
    assert seen == [reduction] * 2 + [["none", "mean", "sum"].index(reduction)] * 2


def test_an_integer_is_a_dimension_and_no_flag():
    rule = rule_with(lambda x, *, dim=None, unbiased=True: x.var(dim, unbiased), derivative="autograd")
    x = torch.stack([X, X * X])
    with override(torch.var, rule):
        found = x.var(0), x.var(False)
    assert_close(found, (x.var(0), x.var(False)))


def shifted(op):
    """A rule that passes on whatever it gets, and shows that it ran."""

    def forward(*args, **options):
        out = op(*args, **options)
        return (out[0] + 1, *out[1:]) if isinstance(out, tuple) else out + 1

    return rule_with(forward, derivative="autograd")


def first(out):
    return out[0] if isinstance(out, tuple) else out


IMAGE, ROWS = torch.arange(16.0).view(1, 1, 4, 4).sin(), torch.tensor([[0, 2]])
CALLS = {
    "hardsigmoid": (F.hardsigmoid, nn.Hardsigmoid()),
    "hardswish": (F.hardswish, nn.Hardswish()),
    "F.sigmoid": (torch.sigmoid, F.sigmoid),
    "F.relu_": (torch.relu, lambda x: F.relu_(x.clone())),
    "pad": (F.pad, nn.ZeroPad2d(1)),
    "threshold": (F.threshold, nn.Threshold(0, 0)),
    "threshold_": (F.threshold, lambda x: F.threshold_(x.clone(), 0, 0)),
    "max_pool2d": (F.max_pool2d, nn.MaxPool2d(2)),
    "with indices": (F.max_pool2d, nn.MaxPool2d(2, return_indices=True)),
    "norm": (torch.norm, torch.norm),
    "x.norm": (torch.norm, lambda x: x.norm(dim=2)),
    "indexing": (torch.Tensor.__getitem__, lambda x: x[0, :, 1:]),
    "an argument after a gap": (torch.fft.hfft, lambda x: torch.fft.hfft(x, dim=2)),
    "embedding_bag": (F.embedding_bag, lambda x: F.embedding_bag(ROWS, x.view(4, 4))),
    "an inlined loss": (
        F.triplet_margin_with_distance_loss,
        lambda x: F.triplet_margin_with_distance_loss(x, 2 * x, x.cos()),
    ),
}


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
@pytest.mark.parametrize(("op", "f"), CALLS.values(), ids=CALLS)
def test_the_rule_runs_once_with_the_callers_arguments(op, f, backend):
    x = IMAGE.clone()
    with override(op, shifted(op)):
        found = (compiled(f, backend) if backend else f)(x)
    assert_close((first(found), x), (first(f(IMAGE)) + 1, IMAGE))


@pytest.mark.parametrize("op", [torch.Tensor.__radd__, torch.Tensor.__rsub__, F.upsample_nearest])
def test_an_op_that_torch_hands_over_as_another_is_refused(op):
    with pytest.raises(RuleError, match="cannot replace"):
        override(op, shifted(op))


def test_filling_a_tensor_is_no_spelling_of_drawing_from_one():
    torch.manual_seed(0)
    expected = F.dropout(IMAGE)
    torch.manual_seed(0)
    with override(torch.bernoulli, shifted(torch.bernoulli)):
        assert_close(F.dropout(IMAGE), expected)
        assert torch.bernoulli(torch.ones(2)).tolist() == [2, 2]


def test_an_absent_argument_is_what_the_named_op_takes():
    seen, weight = [], IMAGE.view(4, 4)

    def forward(rows, weight, *, padding_idx=None):
        seen.append(padding_idx)
        return weight[rows]

    with override(F.embedding, rule_with(forward, derivative="autograd")):
        F.embedding(ROWS, weight)
        torch.embedding(weight, ROWS)
        torch.embedding(weight, ROWS, -1)
        F.embedding(ROWS, weight, -1)
    assert seen == [None, None, None, -1]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("by", ["attribute", "set", "module"])
def test_when_knows_a_parameter_in_an_export(by, strict):
    if IS_OLDEST_TORCH and strict and by == "set":
        pytest.skip("its compiler raises for a tensor in a set")

    class Rounding(nn.Linear):
        def forward(self, x):
            return x * self.weight.round() + self.bias.round()

    model = Rounding(1, 1)
    model.weight.is_chosen, chosen = True, {model.weight}
    when = {
        "attribute": lambda t: hasattr(t, "is_chosen"),
        "set": lambda t: t in chosen,
        "module": lambda t: t is model.weight,
    }[by]
    with override(torch.round, rule_with(lambda x: x.round(), partials=lambda: 7), when=when):
        program = torch.export.export(model, (torch.ones(1),), strict=strict).module()
    gradients = torch.autograd.grad(program(torch.ones(1)), (program.weight, program.bias), torch.ones(1, 1))
    assert [each.item() for each in gradients] == [7, 0]


@BOTH
@pytest.mark.parametrize("op", [torch.batch_norm, F.batch_norm])
def test_a_norms_arguments_come_in_the_named_ops_order(op, wrap):
    mean, variance, weight, bias = (torch.tensor([each]) for each in (3.0, 4.0, 2.0, 1.0))
    calls = [
        lambda x: F.batch_norm(x, mean, variance, weight, bias),
        lambda x: torch.batch_norm(x, weight, bias, mean, variance, False, 0.1, 1e-5, False),
    ]
    second = weight if op is torch.batch_norm else mean

    def forward(x, a, b, c, d, training, momentum, eps, cudnn_enabled=False):
        return x * 0 + a + 10 * c

    with override(
        op, rule_with(forward, derivative="autograd"), when=lambda x, a, *rest, **named: a is second
    ):
        found = [wrap(each)(IMAGE).unique().item() for each in calls]
    assert found == [32 if op is torch.batch_norm else 23] * 2


@BOTH
def test_a_tuple_gets_the_ops_field_names(wrap):
    with override(torch.topk, rule_with(lambda x, k: (2 * x[:k], torch.arange(k)), derivative="autograd")):
        assert_close(wrap(lambda x: x.topk(2).values)(X), 2 * X[:2])


def test_a_function_need_not_take_an_argument_that_has_its_default():
    class Passing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, dim: x.softmax(dim))
        backward = staticmethod(lambda ctx, grad: (7 * grad, None))

    with override(F.softmax, Passing):
        assert_close(backward(nn.Softmax(0)), SEVENS)
        with pytest.raises(RuleError, match="does not take its argument `dtype`"):
            F.softmax(X, 0, dtype=torch.float32)


def test_a_device_is_not_taken_for_a_dtype():
    with override(torch.Tensor.to, rule_with(lambda x, *, dtype: x.type(dtype), partials=lambda: 7)):
        assert_close(backward(lambda x: x.to(torch.float32)), SEVENS)
        with pytest.raises(RuleError, match="does not take its argument `device`"):
            X.to(X.device)
