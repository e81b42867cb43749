"""What a converted Function does to its arguments takes effect as under autograd, or is refused."""

import weakref

import pytest
import torch
from torch import func, nn
from torch.autograd import Function
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.rule.helpers import backward, compiled
from torchrules import RuleError, from_function

X = torch.tensor([1.0, 2.0])


class Reentrant(Function):
    @staticmethod
    def forward(ctx, module, x, *parameters):
        ctx.module, ctx.x = module, x
        return module(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            ctx.module(x).backward(grad)
        return None, x.grad, None, None


class Fused(Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        w.grad = grad * x if w.grad is None else w.grad + grad * x
        return grad * w, None


class Observer(Function):
    @staticmethod
    def forward(ctx, x, peak):
        peak.data = (peak.data + x.max()) / 2
        ctx.peak = peak.item()
        return x / peak

    @staticmethod
    def backward(ctx, grad):
        return grad / ctx.peak, None


def test_a_backward_that_accumulates_into_a_modules_parameters():
    module = nn.Linear(2, 1)
    for step in (1, 2):
        from_function(Reentrant).apply(module, X, *module.parameters()).backward()
        assert_close(module.weight.grad, step * X[None])


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, lambda f: torch.compile(lambda x, w: f(x, w), backend="aot_eager")],
    ids=["eager", "compiled"],
)
def test_a_backward_that_assigns_a_gradient(wrap):
    w, run = nn.Parameter(torch.ones(2)), wrap(from_function(Fused).apply)
    for step in (1, 2):
        run(X, w).sum().backward()
        assert_close(w.grad, step * X)


@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
def test_an_assigned_gradient_under_a_transform(jacobian):
    assert_close(jacobian(from_function(Fused).apply, 1)(X, torch.ones(2)), X.diag())


@pytest.mark.parametrize("way", [func.grad, lambda f: lambda w: torch.autograd.grad(f(w), w)[0] + w.grad])
def test_a_gradient_that_is_partly_assigned_and_partly_returned(way):
    class Split(Function):
        @staticmethod
        def forward(ctx, w):
            ctx.w = w
            return 5 * w

        @staticmethod
        def backward(ctx, grad):
            ctx.w.grad = 2 * grad
            return 3 * grad

    assert way(lambda w: from_function(Split).apply(w).sum())(nn.Parameter(torch.ones(2))).tolist() == [5, 5]


def test_data_that_is_assigned():
    peak, x = torch.tensor(6.0), X.clone().requires_grad_()
    from_function(Observer).apply(x, peak).sum().backward()
    assert (peak, x.grad.tolist()) == (4, [0.25, 0.25])
    with pytest.raises(RuleError, match="would be lost"):
        func.grad(lambda x: from_function(Observer).apply(x, peak).sum())(X)


def test_a_parameter_that_is_given_no_gradient_is_not_decayed():
    class Ignores(Function):
        forward = staticmethod(lambda ctx, x, w: 2 * x)
        backward = staticmethod(lambda ctx, grad: (2 * grad, None))

    w = nn.Parameter(torch.ones(2))
    from_function(Ignores).apply(X.clone().requires_grad_(), w).sum().backward()
    assert w.grad is None


class Logs(Function):
    gain = 2.0

    @staticmethod
    def forward(ctx, x, log):
        ctx.log, ctx.gain = log, Logs.gain
        return ctx.gain * x

    @staticmethod
    def backward(ctx, grad):
        ctx.log.append(ctx.gain)
        return ctx.gain * grad, None


def test_a_checkpoint_leaves_the_first_context(monkeypatch):
    class ScalesGradient(Logs):
        @staticmethod
        def forward(ctx, x, log):
            ctx.log, ctx.gain = log, Logs.gain
            return x + 0

    x = X.clone().requires_grad_()
    out = checkpoint(from_function(ScalesGradient).apply, x, [], use_reentrant=False)
    monkeypatch.setattr(Logs, "gain", 5.0)
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [2, 2]


def test_a_setting_with_the_name_of_an_attribute_of_the_context(monkeypatch):
    x, apply = X.clone().requires_grad_(), from_function(Logs).apply
    out = checkpoint(lambda x: apply(x, []).square(), x, use_reentrant=False)
    monkeypatch.setattr(Logs, "gain", 5.0)
    with pytest.raises(RuleError, match="depends on `gain`, which has changed"):
        out.sum().backward()


def test_a_compiled_backward_cannot_write_to_an_argument():
    log, apply = [], from_function(Logs).apply
    out = torch.compile(lambda x: apply(x, log) * 2, backend="aot_eager")(X.clone().requires_grad_())
    with pytest.raises(RuleError, match="would be lost"):
        out.sum().backward()


def test_an_optimizer_as_an_argument():
    class Fisher(Function):
        @staticmethod
        def forward(ctx, w, optimizer):
            ctx.state = optimizer.state[w]
            return w + 0

        @staticmethod
        def backward(ctx, grad):
            ctx.state["fisher"] = ctx.state.get("fisher", 0) + grad**2
            return grad, None

    w, apply = nn.Parameter(torch.ones(())), from_function(Fisher).apply
    optimizer = torch.optim.SGD([w])
    for step in (1, 2):
        (apply(w, optimizer) + apply(w, optimizer)).backward()
        assert optimizer.state[w]["fisher"] == 2 * step


def test_autograd_holds_what_a_function_saves():
    memories = []

    class Saves(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, None, power := x.exp())
            memories.extend(weakref.ref(each.untyped_storage()) for each in (x, power))
            return power * x

        @staticmethod
        def backward(ctx, grad):
            x, _, power = ctx.saved_tensors
            return grad * power.mul_(1 + x)

    w = X.clone().requires_grad_()
    out = checkpoint(lambda w: from_function(Saves).apply(2 * w), w, use_reentrant=False)
    assert [each() for each in memories] == [None, None]
    for _ in range(2):
        (gradient,) = torch.autograd.grad(out.sum(), w, retain_graph=True)
        assert_close(gradient, 2 * (2 * X).exp() * (1 + 2 * X))


def with_momentum(pack, update):
    class Momentum(Function):
        @staticmethod
        def forward(ctx, x, state):
            ctx.kept = pack(state)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return update(ctx.kept, grad), None

    return Momentum


def add_up(state, grad):
    state["sum"] = state.get("sum", 0) + grad
    return state["sum"].clone()


@pytest.mark.parametrize(
    "pack", [lambda s: (s,), lambda s: [s], lambda s: {0: s}], ids=["tuple", "list", "dict"]
)
def test_every_backward_writes_to_an_argument_that_the_ctx_holds(pack):
    x, state = torch.ones((), requires_grad=True), {}
    out = from_function(with_momentum(pack, lambda kept, grad: add_up(kept[0], grad))).apply(x, state)
    assert [torch.autograd.grad(out, x, retain_graph=True)[0] for _ in range(3)] == [1, 2, 3]
    assert state == {"sum": 3}


class Total:
    def add(self, grad):
        return add_up(vars(self), grad)


def with_a_table():
    tensor = torch.zeros(1)
    tensor.table = {}
    return tensor


def closing_over(state):
    return lambda grad: add_up(state, grad)


@pytest.mark.parametrize(
    ("make", "update"),
    [
        (lambda: Total().add, lambda add, grad: add(grad)),
        (lambda: closing_over({}), lambda add, grad: add(grad)),
        (lambda: {"inner": {}}, lambda state, grad: add_up(state["inner"], grad)),
        (lambda: torch.zeros(1), lambda tensor, grad: add_up(vars(tensor), grad)),
        (with_a_table, lambda tensor, grad: add_up(tensor.table, grad)),
    ],
    ids=["method", "closure", "nested", "tensor", "tensor's table"],
)
def test_a_compiled_backward_may_not_write_anywhere_in_an_argument(make, update):
    torch.compiler.reset()
    rule, state = from_function(with_momentum(lambda state: state, update)), make()
    run = torch.compile(lambda x: rule.apply(x, state), backend="aot_eager")
    with pytest.raises(RuleError, match="the write would be lost"):
        run(torch.ones((), requires_grad=True)).backward()


def test_what_backward_assigns_to_the_ctx_is_there_for_the_next():
    class Once(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.extra, ctx.slope = 10, torch.ones(())
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            found, ctx.extra, ctx.slope = grad * ctx.slope + ctx.extra, 0, None
            return found

    x = torch.ones((), requires_grad=True)
    out = from_function(Once).apply(x)
    assert [torch.autograd.grad(out, x, retain_graph=True)[0] for _ in range(2)] == [11, 1]


@pytest.mark.parametrize("wrapped", ["writer", "reader"])
def test_a_gradient_keeps_its_attributes(wrapped):
    def scaled_down(_, grad):
        small = grad / 4
        small.scale = 4
        return small

    functions = {
        "writer": with_momentum(id, scaled_down),
        "reader": with_momentum(id, lambda _, grad: grad * getattr(grad, "scale", 1)),
    }
    functions[wrapped] = from_function(functions[wrapped])
    x = torch.ones((), requires_grad=True)
    functions["writer"].apply(functions["reader"].apply(x, None), None).backward()
    assert x.grad == 1


def test_forward_mode_inside_inference_mode():
    rule = from_function(with_momentum(id, lambda _, grad: 3 * grad))
    with torch.inference_mode():
        x = torch.ones(2)
        found, expected = (
            torch.func.jvp(f, (x,), (x,))[1] for f in (lambda x: rule.apply(x, None), lambda x: 3 * x)
        )
        assert found.tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["grad", "ready"])
def test_a_compiled_backward_may_not_assign_to_a_tensor_inside_an_argument(name):
    class Marking(Function):
        @staticmethod
        def forward(ctx, x, layer):
            ctx.layer = layer
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            setattr(ctx.layer.bias, name, grad.clone())
            return grad * 2, None

    layer, apply = nn.Linear(1, 2).requires_grad_(False), from_function(Marking).apply
    with pytest.raises(RuleError, match="the write would be lost"):
        backward(compiled(lambda x: apply(x, layer)), X)
    backward(lambda x: apply(x, layer), X)
    assert_close(getattr(layer.bias, name), torch.ones_like(X))
