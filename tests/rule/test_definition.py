"""Writing a rule: its mistakes, its arguments, and its subclasses."""

import inspect
import pydoc

import numpy as np
import pytest
import torch
from torch import func
from torch.testing import assert_close

from tests.rule.helpers import compiled, rule_with
from tests.rule.zoo import ScaledSin, gradients
from torchrules import Rule, RuleError, keep, opaque

X = torch.tensor([0.3, -0.8, 1.7])


def sin(x):
    return x.sin()


def slope(f, *inputs):
    """The gradients of the sum, which must be the same on the general and the specialised path."""
    runs = [gradients(lambda *x: f(*x).real.sum(), inputs)[1] for _ in range(3)]
    assert_close(runs[0], runs[2])
    return runs[0] if len(inputs) > 1 else runs[0][0]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({}, "has no derivative"),
        ({"vpj": lambda grad: grad}, "Did you mean `vjp`"),
        ({"partial": lambda x: x}, "Did you mean `partials`"),
        ({"vjp": lambda grad: grad, "foward": sin}, "`foward`"),
        ({"vjp": lambda grad: grad, "surogate": True}, "Did you mean `surrogate`"),
        ({"backward": lambda ctx, grad: grad}, r"`backward`(.|\n)*Write `vjp"),
        ({"vjp": lambda ctx, grad: grad}, "parameter `ctx`"),
        ({"vjp": lambda grad: grad, "forward": lambda ctx, x: x}, "parameter `ctx`"),
        ({"vjp": lambda grad: grad, "forward": lambda out: out}, "reserved"),
        ({"vjp": lambda x, grad: grad}, "`grad` as its first"),
        ({"vjp": lambda grad, xx: grad}, "`xx`(.|\n)*Did you mean `x`.*`x`, `out`, `needs`"),
        ({"vjp": lambda grad, *args: grad}, "names nothing"),
        ({"vjp": lambda grad: grad, "partials": lambda: 1}, "beside `partials`"),
        ({"vjp": lambda grad: grad, "derivative": "autograd"}, "Remove one"),
        ({"derivative": "auto"}, "only value"),
        ({"derivative": "autograd", "forward": opaque(lambda x: x)}, "is opaque"),
        ({"vjp": lambda grad: grad, "nondifferentiable": ("y",)}, "names of inputs: `x`"),
        ({"vjp": lambda grad: grad, "random": True, "recompute": True}, "other random numbers"),
        ({"vjp": lambda grad: grad, "vmap": lambda info, in_dims, x: x}, r"def vmap\(in_dims, x\)"),
        ({"vjp": lambda grad: grad, "output_like": lambda: 0}, r"def output_like\(x\)"),
    ],
)
def test_mistakes_are_raised_when_the_class_is_defined(members, message):
    if "foward" not in members:
        members = {"forward": sin, **members}
    with pytest.raises(RuleError, match=f"Mine(.|\n)*{message}"):
        type("Mine", (Rule,), members)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: keep(x, slop=x), "Did you mean `slop`"),
        (lambda x: keep(x, slope=x, x=x), "name of an argument"),
    ],
)
def test_mistaken_residuals_are_raised_by_the_first_apply(forward, message):
    rule = type("Mine", (Rule,), {"forward": forward, "partials": lambda slope: slope})
    with torch.no_grad(), pytest.raises(RuleError, match=message):
        rule.apply(X)


def test_abstract_bases_helpers_and_instances():
    class Straight(Rule):
        def vjp(grad):
            return Straight.hvp(grad)

        def hvp(grad):
            return 3 * grad

    class Round(Straight):
        def forward(x):
            return x.round()

    assert_close(slope(Round.apply, X), torch.full((3,), 3.0))
    with pytest.raises(RuleError, match="Straight has no `forward`"):
        Straight.apply(X)
    with pytest.raises(RuleError, match=r"Round\.apply"):
        Round()


def test_a_marker_without_its_keyword_says_so():
    rule = type("Mine", (Rule,), {"forward": sin, "partials": lambda: 1})
    with pytest.raises(RuleError, match=r"fires\(rule=Mine\)"):
        pytest.mark.fires(rule)(lambda: None)


def test_a_subclass_replaces_every_inherited_derivative_and_the_batching_rule():
    class Base(Rule):
        factor = 2

        def forward(x):
            return x.sin()

        @classmethod
        def jvp(cls, tangent):
            return cls.factor * tangent

        def vmap(in_dims, x):
            return Base.apply(x), in_dims[0]

    class Steeper(Base):
        factor = 3

    class Reversed(Base):
        def vjp(grad):
            return -grad

    assert_close(func.jacfwd(Steeper.apply)(X), 3 * torch.eye(3))
    assert_close(func.jacfwd(func.vmap(Steeper.apply))(X), 3 * torch.eye(3))
    assert_close(func.jacfwd(func.vmap(Reversed.apply))(X), -torch.eye(3))


def test_a_patched_method_reaches_earlier_aliases(monkeypatch):
    rule = type("Mine", (Rule,), {"forward": sin, "partials": lambda: 2})
    alias = rule.apply
    assert slope(alias, X)[0] == 2
    with monkeypatch.context() as patch:
        patch.setattr(rule, "partials", lambda: 5)
        assert slope(alias, X)[0] == 5
    assert slope(alias, X)[0] == 2


def test_a_graph_keeps_the_rule_that_made_it():
    x = X.clone().requires_grad_()
    outputs = [type("Same", (Rule,), {"forward": sin, "partials": lambda *, k=k: k}).apply(x) for k in (2, 3)]
    assert [torch.autograd.grad(out.sum(), x)[0][0] for out in outputs] == [2, 3]


def test_arguments_by_name_defaults_and_numbers():
    scale = torch.tensor(3.0)
    expected = 6 * (X + 0.5).cos()
    assert_close(slope(lambda x: ScaledSin.apply(scale=scale, x=x), X), expected)
    assert_close(slope(lambda x: ScaledSin.apply(x, 3), X), expected)
    assert_close(func.jacfwd(lambda x: ScaledSin.apply(x, 3.0, shift=0))(X).diagonal(), 6 * X.cos())
    with pytest.raises(TypeError, match=r"ScaledSin\.apply.*shft"):
        ScaledSin.apply(X, 3, shft=0)


def test_apply_has_the_signature_of_forward():
    assert inspect.signature(ScaledSin.apply) == inspect.signature(ScaledSin.forward)
    assert "apply(x, scale, *, shift=0.5)" in pydoc.render_doc(ScaledSin, renderer=pydoc.plaintext)


def test_gradients_are_projected_onto_their_inputs():
    class Times(Rule):
        def forward(x, z):
            return x * z

        def partials(x, z):
            return z, x

    x, z = torch.randn(2, 1), torch.randn(3, dtype=torch.complex128)
    assert_close(slope(Times.apply, x, z), slope(torch.mul, x, z))
    assert_close(slope(Times.apply, x.half(), z.real), slope(torch.mul, x.half(), z.real))


def test_constants_and_absent_tangents():
    seen = []

    class Mix(Rule):
        nondifferentiable = ("mask",)

        def forward(x, y, index, mask, label):
            return (x + y)[index] * mask

        def jvp(tangent, index, mask):
            seen.append(tangent)
            return (tangent[0] + tangent[1])[index] * mask

    mask = torch.full((2,), 2.0, requires_grad=True)
    index = torch.tensor([2, 0])
    assert (
        func.jvp(lambda x: Mix.apply(x, X, index, mask, "a"), (X,), (X,))[1].tolist()
        == (2 * X[index]).tolist()
    )
    assert seen[0][1].tolist() == [0, 0, 0]
    assert seen[0][2:] == (None, None, None)
    assert not Mix.apply(X, X, index, mask, "a").requires_grad


def test_a_partial_that_is_not_wanted_may_be_none_or_nan():
    class Power(Rule):
        def forward(x, p):
            return x**p

        def partials(x, p, out):
            return p * x ** (p - 1), out * x.log()

    two = torch.tensor(2.0)
    assert_close(func.jvp(lambda x: Power.apply(x, two), (X,), (torch.ones(3),))[1], 2 * X)
    lazy = type("Lazy", (Rule,), {"forward": lambda x, y: x * y, "vjp": lambda grad, y: {"x": grad * y}})
    assert_close(slope(lambda x: lazy.apply(x, two), X), torch.full((3,), 2.0))
    with pytest.raises(RuleError, match=r'returned None for `y`(.|\n)*add "y" to Lazy.nondifferentiable'):
        slope(lazy.apply, X, two)


def test_options_that_are_packed_or_batched():
    class Shift(Rule):
        def forward(x, *, by, **more):
            return x * by + sum(more.values())

        def partials(by, **more):
            return by + len(more)

    assert_close(func.vmap(func.grad(lambda x, by: Shift.apply(x, by=by, a=1, b=2)))(X, X), X + 2)


def test_derivative_by_autograd():
    class Apply(Rule):
        derivative = "autograd"
        nondifferentiable = ("offset",)

        def forward(f, x, offset):
            return f(x) + offset

    assert_close(slope(lambda x: Apply.apply(torch.sin, x, x), X), X.cos())


def test_residuals_may_be_python_values_and_optional():
    class Mean(Rule):
        def forward(x):
            return keep(x.mean(), shape=x.shape, count=x.numel(), unused=x.cos())

        def vjp(grad, shape, count, factor=2):
            return factor * grad.expand(shape) / count

    assert_close(slope(Mean.apply, X), torch.full((3,), 2 / 3))
    assert_close(func.vmap(func.jacfwd(Mean.apply))(X[None]), torch.full((1, 3), 2 / 3))


def test_an_option_of_a_module_can_become_a_buffer():
    class Scale(Rule):
        forward = staticmethod(lambda x, *, gain=1: x * gain)
        partials = staticmethod(lambda gain: gain)

    layer = Scale.module(gain=5)
    del layer.gain
    layer.register_buffer("gain", torch.tensor(2.0))
    assert layer(torch.ones(())) == 2


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_method_that_is_assigned_to_a_plain_base_is_followed(wrap, monkeypatch):
    class Straight:
        vjp = staticmethod(lambda grad: grad)

    class Round(Straight, Rule):
        forward = staticmethod(lambda x: x.round())

    run = wrap(Round.apply)
    assert slope(run, X).tolist() == [1] * 3
    monkeypatch.setattr(Straight, "vjp", staticmethod(lambda grad: 2 * grad))
    assert slope(run, X).tolist() == [2] * 3


@pytest.mark.parametrize("kind", [np.float16, np.float32, np.float64, np.int64])
def test_a_partial_may_be_one_of_numpys_numbers(kind):
    assert slope(rule_with(lambda x: 2 * x, partials=lambda: kind(2)).apply, X).tolist() == [2] * 3


def test_a_tensor_option_of_a_module_can_become_a_number():
    module = rule_with(lambda x, *, k: k * x, partials=lambda k: k).module(k=torch.tensor(1.0))
    module.k = 2.0
    assert (slope(module, X).tolist(), list(module.buffers())) == ([2] * 3, [])


def test_two_plain_bases_may_each_bring_a_derivative():
    forwards = type("Forwards", (), {"jvp": staticmethod(lambda tangent: 2 * tangent)})
    backwards = type("Backwards", (), {"vjp": staticmethod(lambda grad: 3 * grad)})
    both = type("Both", (forwards, backwards, Rule), {"forward": sin})
    assert (func.jvp(both.apply, (X,), (X,))[1].tolist(), slope(both.apply, X).tolist()) == (
        (2 * X).tolist(),
        [3] * 3,
    )
    whole = type("Whole", (backwards, Rule), {"forward": sin})
    assert slope(type("Replaced", (forwards, whole), {}).apply, X).tolist() == [2] * 3


def test_a_plain_base_may_not_bring_an_apply():
    with pytest.raises(RuleError, match="Logged defines `apply`"):
        type("Mine", (type("Logged", (), {"apply": staticmethod(sin)}), ScaledSin), {})
