"""A higher derivative never passes silently through a value that has no history."""

import concurrent.futures
import copy
import cProfile
import functools
import pickle
import shutil
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import Function, Variable, forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.rule.helpers import (
    SECOND_ORDER,
    UNPROVABLE,
    X,
    backward,
    compiled,
    double_backward,
    forward_mode,
    rule_with,
)
from torchrules import Rule, RuleError, keep, opaque


class Copy(Function):
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = jvp = staticmethod(lambda ctx, seed: seed)
    generate_vmap_rule = True


def assert_refused_or_right(rule, modes=SECOND_ORDER):
    """The rule is the sine. Some mode must refuse it, and none may be wrong."""
    assert_close(backward(rule), X.cos())
    refused = 0
    for mode in modes:
        try:
            assert_close(SECOND_ORDER[mode](rule), -X.sin(), msg=mode)
        except RuleError:
            refused += 1
    assert refused


COPIES = {
    "Variable": lambda x: Variable(x),
    "Variable of a temporary": lambda x: Variable(x * 1),
    "Parameter": lambda x: torch.nn.Parameter(x),
    "aten": lambda x: torch.ops.aten.detach(x),
    "detach_copy": lambda x: torch.detach_copy(x.detach()),
    "new leaf": lambda x: x.detach().clone(),
    "through a Function": lambda x: Copy.apply(x.detach()),
    "through vmap": lambda x: func.vmap(torch.clone)(x.detach()[None])[0],
    "through a vjp": lambda x: func.vjp(lambda y: y * y / 2, x.detach())[1](torch.ones_like(x))[0],
    "into a buffer": lambda x: torch.zeros_like(x).copy_(x.detach()),
}
EAGER_COPIES = {
    "copy": lambda x: copy.copy(x),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.detach())),
    "tensor that requires grad": lambda x: torch.tensor(x, requires_grad=True),
    "storage": lambda x: x.new_empty(0).set_(x.untyped_storage(), 0, x.shape),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("how", [*COPIES, *EAGER_COPIES])
def test_a_copy_without_history_in_any_helper(how):
    copied = {**COPIES, **EAGER_COPIES}[how]
    rule = rule_with(partials=lambda x: UNPROVABLE(copied)(x).cos())
    assert_refused_or_right(rule.apply, SECOND_ORDER if how in COPIES else ["double backward"])


@pytest.mark.parametrize(
    "as_number",
    [
        lambda x: torch.add(x * 0, torch.ones_like(x), alpha=x),
        lambda x: torch.addcmul(x * 0, torch.ones_like(x), torch.ones_like(x), value=x),
        lambda x: -F.leaky_relu(x * 0 - 1, x),
        lambda x: F.pad(x[None], (0, 1), value=x)[1],
        lambda x: torch.full((), x, dtype=x.dtype),
        lambda x: (x * 0 + 9).clamp(-9, x),
    ],
)
def test_a_tensor_where_an_op_takes_a_number(as_number):
    rule, x, one = rule_with(partials=lambda x: as_number(x).cos()), X[0], torch.ones_like(X[0])
    slope = lambda x: func.jvp(rule.apply, (x,), (one,))[1]  # noqa: E731
    assert_close(slope(x), x.cos())
    with pytest.raises(RuleError, match="cannot be differentiated"):
        func.jvp(slope, (x,), (one,))


def side_doors():
    table, space, stack, buffer, array = {}, types.SimpleNamespace(), [], torch.zeros_like(X), np.zeros(3)
    return {
        "dict": (lambda x: table.update(c=x.cos()), lambda x: table["c"]),
        "nested": (lambda x: setattr(space, "c", [{"c": x.cos()}]), lambda x: space.c[0]["c"]),
        "stack": (lambda x: stack.append(x.cos()), lambda x: stack[-1]),
        "the input": (lambda x: table.update(x=x), lambda x: table["x"].cos()),
        "buffer": (lambda x: buffer.copy_(x.cos()), lambda x: buffer),
        "view of a buffer": (lambda x: buffer[:].data.copy_(x.cos()), lambda x: buffer),
        "numbers": (lambda x: table.update(c=x.cos().tolist()), lambda x: x.new_tensor(table["c"])),
        "array": (lambda x: np.cos(x.numpy(), out=array), lambda x: x.new_tensor(array)),
        "attribute of the input": (lambda x: setattr(x, "c", x.cos()), lambda x: x.c),
    }


@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["traceable", "opaque"])
@pytest.mark.parametrize("where", side_doors())
def test_a_side_door(where, mark):
    store, load = side_doors()[where]
    rule = rule_with(mark(lambda x: (store(x), x.sin())[1]), partials=lambda x: load(x))
    assert_refused_or_right(
        lambda x: rule.apply(x * 1), [mode for mode in SECOND_ORDER if "vmap" not in mode]
    )


@pytest.mark.parametrize("where", side_doors())
def test_a_side_door_that_a_checkpoint_fills_again(where):
    store, load = side_doors()[where]
    rule = rule_with(lambda x: (store(x), x.sin())[1], partials=lambda x: load(x))
    checkpointed = functools.partial(checkpoint, lambda x: rule.apply(x * 1).exp().log(), use_reentrant=False)
    assert_refused_or_right(checkpointed, ["double backward"])


def test_what_is_no_side_door_does_not_stop_a_higher_derivative():
    cache, log, settings = {}, [], {"gain": 1.0}

    def forward(x):
        log.append((x.sum(), x.sum().item()))
        return x.sin() * cache.setdefault("ones", torch.ones(3))

    def partials(x):
        return x.cos() * cache["ones"] * settings.get("gain") * torch.from_numpy(np.ones(3))

    rule = rule_with(forward, partials=partials)
    for settings["gain"] in (1.0, 2.0, 3.0):
        assert_close(double_backward(rule.apply), -settings["gain"] * X.sin())


@pytest.mark.parametrize("pack", [lambda x: [x, x], lambda x: {0: x, 1: x}])
def test_a_tied_tensor_keeps_the_guard(pack):
    rule = rule_with(
        lambda pair: keep(pair[0].sin() / 2 + pair[1].sin() / 2, c=pair[0].cos() / 2),
        vjp=lambda grad, pair, c: type(pair)(
            [grad * c] * 2 if type(pair) is list else enumerate([grad * c] * 2)
        ),
    )
    assert_refused_or_right(lambda x: rule.apply(pack(x)))


def test_a_recomputed_residual_that_forward_detaches():
    rule = rule_with(lambda x: keep(x.sin(), c=x.detach().cos()), partials=lambda c: c, recompute=True)
    assert_refused_or_right(rule.apply)


def test_a_recomputed_forward_that_works_in_place():
    def forward(x):
        slope = x.exp()
        return keep(x.sin(), c=slope.log_().cos_())

    rule = rule_with(forward, partials=lambda c: c, recompute=True)
    assert_close(forward_mode(rule.apply), X.cos())
    assert_refused_or_right(rule.apply)


@pytest.mark.parametrize("wrap", [lambda f: f, UNPROVABLE], ids=["closed", "watched"])
def test_a_weight_that_is_unfrozen_after_forward_stays_a_constant(wrap):
    rule = rule_with(lambda x, w: wrap(x * w), partials=lambda x, w: (w, x))
    x, weight = X.clone().requires_grad_(), torch.nn.Parameter(X.clone(), requires_grad=False)
    out = rule.apply(x, weight).sin().sum()
    weight.requires_grad_()
    torch.autograd.grad(out, x, create_graph=True)[0].sum().backward()
    assert weight.grad is None
    assert_close(x.grad, -(X * X).sin() * X * X)


def test_a_global_that_forward_fills_through_a_view():
    door = {}

    def forward(x):
        door["c"] = torch.zeros(3, dtype=x.dtype)
        door["c"][:].copy_(x.cos())
        return x.sin()

    assert_refused_or_right(rule_with(forward, partials=lambda: door["c"]).apply)


def test_compiled_code_refuses_the_same():
    door = {}
    rule = rule_with(lambda x: (door.update(c=x.cos()), x.sin())[1], partials=lambda: door["c"])
    slope = compiled(func.grad(lambda x: rule.apply(x).sum()))
    assert_close(slope(X), X.cos())
    with pytest.raises(RuleError, match="left outside its results"):
        backward(slope)


def dual_of_grad(f):
    return lambda x: forward_mode(func.grad(f), x)


@pytest.mark.parametrize("forward_over_reverse", [func.hessian, dual_of_grad])
@pytest.mark.parametrize("how", ["aten", "new leaf", "into a buffer"])
def test_so_does_a_backward_pass_inside_a_compiled_dual_level(how, forward_over_reverse):
    copied = COPIES[how]
    rule = rule_with(partials=lambda x: copied(x).cos())
    with pytest.raises(RuleError, match="detached"):
        compiled(forward_over_reverse(lambda x: rule.apply(x).sum()))(X)


EXTENSION = """
#include <ATen/ops/empty_like.h>
#include <torch/csrc/utils/pybind.h>
void times_cos(at::Tensor out, at::Tensor x) {
  for (int64_t i = 0; i < x.numel(); ++i) out.data_ptr<double>()[i] *= std::cos(x.const_data_ptr<double>()[i]);
}
"""


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_a_compiled_extension_is_opaque_though_it_is_not_marked(tmp_path, monkeypatch):
    ninja = pytest.importorskip("ninja")
    from torch.utils.cpp_extension import load_inline

    monkeypatch.setenv("PATH", ninja.BIN_DIR, prepend=":")
    settings = {
        "no_implicit_headers": True,
        "with_pytorch_error_handling": False,
        "build_directory": str(tmp_path),
    }
    kernel = load_inline("times_cos", EXTENSION, functions=["times_cos"], **settings).times_cos

    def vjp(grad, x):
        kernel(out := grad.clone(memory_format=torch.contiguous_format), x)
        return out

    rule = rule_with(vjp=vjp)
    assert_refused_or_right(rule.apply)
    with cProfile.Profile(), pytest.raises(RuleError, match="`times_cos`, which is compiled code"):
        double_backward(rule.apply)
    with pytest.raises(RuleError, match="changed `grad` in place"):
        backward(rule_with(vjp=lambda grad, x: (kernel(grad, x), grad)[1]).apply)
    wrapped = rule_with(opaque(lambda x: vjp(torch.ones_like(x), x)), partials=lambda x: -x.sin())
    assert_close(double_backward(rule_with(partials=lambda x: wrapped.apply(x)).apply), -X.sin())


def test_forward_ad_inside_func_grad():
    rule = rule_with(partials=lambda x: 2 * x.cos())

    def loss(weight):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(
                weight * rule.apply(forward_ad.make_dual(X.clone(), X))
            ).tangent.sum()

    assert_close(func.grad(loss)(torch.ones_like(X)), 2 * X.cos() * X)


class Kernel:
    apply = staticmethod(torch.round)


@pytest.mark.parametrize("helper", ["Kernel", "branch"])
def test_a_written_vmap_keeps_the_derivative_whatever_it_calls(helper):
    def vmap(in_dims, x):
        return (Kernel.apply(x) if helper == "Kernel" or len(x) > 1 else rule.apply(x)), in_dims[0]

    rule = rule_with(lambda x: x.round(), partials=lambda: 1, vmap=vmap)
    assert_close(backward(func.vmap(rule.apply)), torch.ones_like(X))


def test_a_written_vmap_serves_a_rule_that_cannot_be_vectorised():
    def masked(grad, x):
        return torch.zeros_like(grad).masked_scatter(x > 0, grad[x > 0])

    rule = rule_with(lambda x: masked(x, x), vjp=masked, vmap=lambda dims, x: (rule.apply(x), dims[0]))
    assert backward(func.vmap(rule.apply), X[None]).tolist() == [[1, 0, 1]]


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_keeps_the_rule_or_refuses_to_train(mode):
    rule = rule_with(lambda x: x.round(), partials=lambda: 3)
    trace = lambda f, x: make_fx(lambda x: f(x), tracing_mode=mode)(x)  # noqa: E731
    assert backward(trace(rule.apply, X))[0] == 3
    assert trace(func.grad(lambda x: rule.apply(x).sum()), X)(X)[0] == 3
    for graph in (trace(rule.apply, X.clone().requires_grad_()), trace(func.vmap(rule.apply), X)):
        assert_close(graph(X), X.round())
        with pytest.raises(RuleError, match="lost its derivative"):
            backward(graph)


def test_linearize():
    rule = rule_with(partials=lambda x: 2 * x.cos())
    assert_close(func.linearize(rule.apply, X)[1](X), 2 * X.cos() * X)


def test_the_transpose_of_an_embedding_is_not_taken_from_its_padded_backward():
    rows = torch.tensor([0, 0, 1])
    rule = rule_with(lambda t: t[rows], jvp=lambda tangent: F.embedding(rows, tangent, padding_idx=0))
    with pytest.raises(RuleError, match="must be linear"):
        backward(rule.apply, X[:2, None])


@pytest.mark.parametrize("written", ["vjp", "jvp", "partials", "opaque"])
@pytest.mark.parametrize("outer", ["autograd", "grad", "jacfwd"])
def test_a_derivative_by_the_cotangent_does_not_shake_off_the_refusal(written, outer):
    methods = {
        "vjp": {"vjp": lambda grad, slope: grad * slope},
        "jvp": {"jvp": lambda tangent, slope: tangent * slope},
        "partials": {"partials": lambda slope: slope},
        "opaque": {"partials": opaque(lambda x: x.cos())},
    }[written]
    sine = type(Rule)("Sine", (Rule,), {"forward": lambda x: keep(x.sin(), slope=x.cos()), **methods})

    def by(function, point):
        if outer != "autograd":
            return getattr(torch.func, outer)(function)(point)
        point = point if point.requires_grad else point.clone().requires_grad_()
        return torch.autograd.grad(function(point), point, create_graph=True)[0]

    def mixed(x):
        return x * by(lambda weight: by(lambda y: weight * sine.apply(y), x), torch.tensor(2.0))

    x = torch.tensor(0.5)
    torch.testing.assert_close(mixed(x), x * x.cos())
    with pytest.raises(RuleError, match="cannot be differentiated"):
        by(mixed, x)


def scripted(body):
    return torch.jit.CompilationUnit(f"def cos(x):\n    return {body}\n").cos


def written_by(write):
    def cos(x):
        target = torch.zeros_like(x)
        write(target, x.cos())
        return target

    return cos


HIDDEN = {
    "data.copy_": written_by(lambda target, value: target.data.copy_(value)),
    "data[...]": written_by(lambda target, value: target.data.__setitem__(..., value)),
    "detach().add_": written_by(lambda target, value: target.detach().add_(value)),
    "view of detached": written_by(lambda target, value: target.detach()[None].add_(value)),
    "scaled behind": lambda x: ((c := 2 * x.cos()).detach().mul_(0.5), c)[1],
    "script detach": scripted("x.detach().cos()"),
    "script data": scripted("x.data.cos()"),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_history_that_is_lost_out_of_sight(name):
    cos = HIDDEN[name]
    rule = rule_with(vjp=lambda grad, x: grad * cos(x))
    assert_close(backward(rule.apply), X.cos())
    with pytest.raises(RuleError, match="a higher derivative would pass through"):
        double_backward(rule.apply)


@pytest.mark.parametrize(
    "cos", [scripted("x.cos()"), written_by(lambda target, value: target[:].add_(value))]
)
def test_what_autograd_sees_of_scripts_and_writes_is_differentiated(cos):
    assert_close(double_backward(rule_with(vjp=lambda grad, x: grad * cos(x)).apply), -X.sin())


@pytest.mark.parametrize("mode", SECOND_ORDER)
@pytest.mark.parametrize("slope", [torch.cos, lambda x: torch.as_tensor(np.cos(x.detach().numpy()))])
def test_no_higher_derivative_passes_through_another_thread(slope, mode):
    def vjp(grad, x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return grad * pool.submit(slope, x).result()

    rule = rule_with(vjp=vjp)
    assert_close(backward(rule.apply), X.cos())
    with pytest.raises(RuleError):
        SECOND_ORDER[mode](rule.apply)


def test_a_derivative_may_not_transform_code_that_uses_another_thread():
    def sine(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.sin, x).result()

    rule = rule_with(vjp=lambda grad, x: torch.func.vjp(lambda x: sine(x) + 0 * x, x)[1](grad)[0])
    with pytest.raises(RuleError, match="another thread"):
        backward(rule.apply)


def until_converged(grad, x):
    total, rest = torch.zeros_like(grad), grad
    while rest.abs().max() > 1e-13:
        total, rest = total + rest / 2, rest / 2
    return total * x.cos()


SKIPPING_ZEROS = {
    "branch": lambda grad, x: grad * x.cos() if grad.any() else torch.zeros_like(grad),
    "mask": lambda grad, x: torch.where(grad != 0, grad * x.cos(), 0),
    "sign": lambda grad, x: grad.sign() * grad.abs() * x.cos(),
    "solver": until_converged,
}
FROM_ZEROS = {
    "jvp": lambda f: torch.autograd.functional.jvp(f, X, X)[1],
    "hvp": lambda f: torch.autograd.functional.hvp(lambda x: f(x).square().sum(), X, X)[1],
    "optimum": lambda f: torch.autograd.functional.hessian(lambda x: (f(x) - X.sin()).square().sum(), X),
    "func": lambda f: func.grad(lambda x: func.grad(lambda x: (f(x) - X.sin()).square().sum())(x).sum())(X),
}


@pytest.mark.parametrize("mode", ["jvp", "optimum", "func"])
@pytest.mark.parametrize("vjp", SKIPPING_ZEROS)
def test_a_derivative_that_tests_its_cotangent_is_not_differentiated_at_zero(vjp, mode):
    with pytest.raises(RuleError, match="a test of `grad`, which singles out"):
        FROM_ZEROS[mode](rule_with(vjp=SKIPPING_ZEROS[vjp]).apply)


@pytest.mark.parametrize("vjp", SKIPPING_ZEROS)
def test_it_is_differentiated_anywhere_else(vjp):
    def curvature(f):
        return torch.autograd.functional.hessian(lambda x: f(x).square().sum(), X)

    assert_close(curvature(rule_with(vjp=SKIPPING_ZEROS[vjp]).apply), curvature(torch.sin))


@pytest.mark.parametrize("mode", FROM_ZEROS)
def test_a_test_of_an_input_or_of_finiteness_is_no_obstacle_at_zero(mode):
    rule = rule_with(vjp=lambda grad, x: torch.where((x < 9) & grad.isfinite(), grad * x.cos(), 0))
    assert_close(FROM_ZEROS[mode](rule.apply), FROM_ZEROS[mode](torch.sin))


def test_an_out_argument_is_explained():
    rule = rule_with(vjp=lambda grad, x: grad * torch.cos(x, out=torch.empty_like(x)))
    with pytest.raises(RuleError, match="passes `out=`"):
        SECOND_ORDER["double backward"](rule.apply)


def by_rows(grad, x):
    rows = grad.nonzero()[:, 0]
    return torch.zeros_like(x).index_put((rows,), grad[rows] * x[rows].cos())


def curvature_with_one_exact_fit(f):
    target = torch.stack([X[0].sin(), X[1], X[2]])
    return torch.autograd.functional.hessian(lambda x: (f(x) - target).square().sum(), X)


@pytest.mark.parametrize(
    "vjp",
    [by_rows, SKIPPING_ZEROS["mask"], lambda grad, x: grad * x.cos() * (grad.abs() > 0)],
    ids=["nonzero", "mask", "magnitude"],
)
def test_nor_is_one_that_singles_out_the_zeros_among_other_values(vjp):
    with pytest.raises(RuleError, match="a test of `grad`, which singles out"):
        curvature_with_one_exact_fit(rule_with(vjp=vjp).apply)


@pytest.mark.parametrize(
    "vjp",
    [
        SKIPPING_ZEROS["branch"],
        until_converged,
        lambda grad, x: torch.where(grad.abs() < 99, grad * x.cos(), 0),
    ],
    ids=["any", "solver", "bound"],
)
def test_a_test_to_which_zero_is_like_its_neighbours_is_no_obstacle(vjp):
    assert_close(
        curvature_with_one_exact_fit(rule_with(vjp=vjp).apply), curvature_with_one_exact_fit(torch.sin)
    )


@pytest.mark.parametrize("mode", FROM_ZEROS)
def test_a_bound_that_is_far_from_zero_is_no_obstacle(mode):
    def vjp(grad, x):
        assert grad.abs().max() < 1e6
        return grad.masked_fill(grad.abs() > 1e4, 0) * x.cos()

    assert_close(FROM_ZEROS[mode](rule_with(vjp=vjp).apply), FROM_ZEROS[mode](torch.sin))


@pytest.mark.parametrize(
    "vjp",
    [
        lambda grad, x: x.cos() if torch.equal(grad, torch.ones_like(grad)) else grad * x.cos(),
        lambda grad, x: x.cos() if grad == 1 else grad * x.cos(),
    ],
    ids=["equal", "operator"],
)
def test_a_shortcut_for_a_cotangent_of_one_is_not_differentiated(vjp):
    def slope_by_weight(value):
        x, weight = X.clone().requires_grad_(), torch.tensor(value, dtype=X.dtype, requires_grad=True)
        loss = weight * rule_with(lambda x: x.sin().sum(), vjp=vjp).apply(x)
        return torch.autograd.grad(torch.autograd.grad(loss, x, create_graph=True)[0].sum(), weight)[0]

    assert_close(slope_by_weight(2.0), X.cos().sum())
    with pytest.raises(RuleError, match="a test of `grad`, which singles out"):
        slope_by_weight(1.0)


@pytest.mark.parametrize("vjp", ["mask", "sign"])
def test_a_compiled_transform_refuses_a_shortcut_where_it_is_taken(vjp):
    def curvature(f):
        def loss(x, target):
            return (f(x) - target).square().sum()

        return func.grad(lambda x, target: func.grad(loss)(x, target).sum())

    run = compiled(curvature(rule_with(vjp=SKIPPING_ZEROS[vjp]).apply))
    assert_close(run(X, X + 1), curvature(torch.sin)(X, X + 1))
    with pytest.raises(RuleError, match="a test of `grad`, which singles out"):
        run(X, X.sin() + X.new_tensor([1, 0, 0]))


def test_a_bound_is_no_obstacle_under_the_older_vmap():
    def curvature(f):
        x = X.clone().requires_grad_()
        rows = torch.autograd.functional.jacobian(lambda x: f(x).exp(), x, create_graph=True, vectorize=True)
        return torch.autograd.grad(rows.sum(), x)[0]

    rule = rule_with(vjp=lambda grad, x: UNPROVABLE(grad) * x.cos() * (grad < 99))
    assert_close(curvature(rule.apply), curvature(torch.sin))
