"""A method sees its arguments as an `autograd.Function` would, and no write to them is lost."""

import ctypes
import functools
import io
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import torchrules
from tests.rule.helpers import FIRST_ORDER, MODES, REVERSE, UNPROVABLE, X, backward, compiled, rule_with
from torchrules import RuleError, keep, opaque
from torchrules._rule import keys

MARKS = pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["traceable", "opaque"])


class Scaled(nn.Parameter):
    scale = 3.0


def with_attribute(weight, value=3.0):
    weight.scale = value
    return weight


WEIGHTS = {
    "parameter": lambda: with_attribute(nn.Parameter(torch.ones((), dtype=X.dtype))),
    "frozen": lambda: with_attribute(torch.ones((), dtype=X.dtype)),
    "tensor attribute": lambda: with_attribute(
        nn.Parameter(torch.ones((), dtype=X.dtype)), torch.tensor(3.0)
    ),
    "subclass": lambda: Scaled(torch.ones((), dtype=X.dtype)),
}


@MARKS
@pytest.mark.parametrize(
    "read", [lambda w: w.scale, lambda w: getattr(w, "scale", 1.0)], ids=["dot", "getattr"]
)
@pytest.mark.parametrize("kind", WEIGHTS)
def test_attributes_and_subclasses_are_seen(kind, read, mark):
    weight = WEIGHTS[kind]()
    rule = rule_with(mark(lambda x, w: x * read(w)), partials=mark(lambda w: (2 * read(w), 0)))
    f = lambda x: rule.apply(x, weight)  # noqa: E731
    for mode, run in {**FIRST_ORDER, **REVERSE}.items():
        assert_close(run(f), torch.full_like(X, 6), msg=mode)
    assert_close((f(X), compiled(f)(X)), (3 * X, 3 * X))


def test_a_compiled_rule_follows_an_attribute_that_comes_and_changes():
    weight = nn.Parameter(torch.ones(()))
    rule = rule_with(lambda x, w: x * getattr(w, "scale", 1), partials=lambda: (1, 0))
    f = compiled(lambda x: rule.apply(x, weight))
    assert_close(f(X), X)
    for weight.scale in (2, 3):
        assert_close(f(X), weight.scale * X)


def test_an_attribute_that_is_set_on_an_activation():
    rule = rule_with(lambda x: x * getattr(x, "scale", 1), partials=lambda x: getattr(x, "scale", 1))
    for mode, run in REVERSE.items():
        assert_close(run(lambda x: rule.apply(with_attribute(x * 1))), torch.full_like(X, 3), msg=mode)


@pytest.mark.parametrize("tracer", ["export", "strict export", "make_fx"])
def test_a_recorded_graph_keeps_the_attributes_of_parameters_alone(tracer):
    class Gain(torchrules.Rule):
        @staticmethod
        def forward(x):
            return x * getattr(x, "gain", 1)

        @staticmethod
        def vjp(grad, x):
            return grad * getattr(x, "gain", 1)

    class Model(nn.Module):
        def __init__(self, tags):
            super().__init__()
            self.tags, self.weight = tags, nn.Parameter(torch.ones(2))
            self.weight.gain = 3

        def forward(self, x):
            x = x * 1
            if self.tags:
                x.gain = 5
            return Gain.apply(x) + Gain.apply(self.weight)

    def record(model):
        if tracer == "make_fx":
            return make_fx(model.requires_grad_(False))(torch.ones(2))
        return torch.export.export(model, (torch.ones(2),), strict=tracer == "strict export").module()

    with pytest.raises(RuleError, match=r"Gain may read .* of a tensor, which an exported"):
        record(Model(tags=True))
    assert_close(record(Model(tags=False))(torch.ones(2)), torch.full((2,), 4.0))


def test_a_parameter_is_itself_and_its_attributes_can_be_written():
    weight, seen = nn.Parameter(torch.ones(3, dtype=X.dtype)), []
    weight.main_grad = torch.zeros_like(X)

    def vjp(grad, x, w):
        seen.append(w is weight)
        w.main_grad.add_(grad * x)
        w.steps = getattr(w, "steps", 0) + 1
        return grad * w, 0

    rule = rule_with(lambda x, w: x * w, vjp=vjp)
    backward(lambda x: rule.apply(x, weight))
    backward(compiled(lambda x: rule.apply(x, weight), fullgraph=False))
    assert_close(weight.main_grad, 2 * X)
    assert (seen, weight.steps) == ([True, True], 2)


@MARKS
def test_forward_sees_which_inputs_are_differentiated(mark):
    rule = rule_with(
        mark(lambda x, k: keep(x * k, slope=x * 0 + 2 * x.requires_grad + 4 * k.requires_grad)),
        output_like=lambda x, k: keep(torch.empty_like(x), slope=torch.empty_like(x)),
        partials=lambda slope: (slope, 0),
    )
    for mode, run in {**FIRST_ORDER, **REVERSE}.items():
        assert_close(run(lambda x: rule.apply(x * 1, torch.ones(()))), torch.full_like(X, 2), msg=mode)


class Observer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("top", torch.zeros((), dtype=X.dtype))
        self.calls = 0


def observe(state, x):
    state.top, state.calls = torch.maximum(state.top, x.abs().max()), state.calls + 1


def observe_items(state, x):
    state["top"], state["calls"] = torch.maximum(state["top"], x.abs().max()), state["calls"] + 1


def in_a_closure():
    top, calls = torch.zeros((), dtype=X.dtype), 0

    def state(x=None):
        nonlocal top, calls
        if x is not None:
            top, calls = torch.maximum(top, x.abs().max()), calls + 1
        return top, calls

    return state


ZERO = torch.zeros((), dtype=X.dtype)
#: How state is made, written to and read.
STATES = {
    "module": (Observer, observe, lambda s: (s.top, s.calls)),
    "object": (lambda: types.SimpleNamespace(top=ZERO, calls=0), observe, lambda s: (s.top, s.calls)),
    "dict": (lambda: {"top": ZERO, "calls": 0}, observe_items, lambda s: (s["top"], s["calls"])),
    "nested": (
        lambda: ([Observer()], 1),
        lambda s, x: observe(s[0][0], x),
        lambda s: (s[0][0].top, s[0][0].calls),
    ),
    "list": (lambda: [ZERO], lambda s, x: s.append(x.abs().max()), lambda s: (s[-1], len(s) - 1)),
    "closure": (in_a_closure, lambda s, x: s(x), lambda s: s()),
}


@MARKS
@pytest.mark.parametrize("mode", ["backward", "func.grad", "compile"])
@pytest.mark.parametrize("kind", STATES)
def test_what_forward_assigns_takes_effect_once(kind, mode, mark):
    make, write, read = STATES[kind]
    state = make()
    rule = rule_with(mark(lambda x, *, state: (write(state, x), x * 1)[1]), partials=lambda: 1)
    for calls in (1, 2):
        REVERSE[mode](lambda x: rule.apply(x, state=state))
        assert read(state) == (X.abs().max(), calls)


@pytest.mark.parametrize("mode", ["backward", "func.grad"])
@pytest.mark.parametrize("kind", STATES)
def test_what_a_derivative_assigns_takes_effect_once(kind, mode):
    make, write, read = STATES[kind]
    state = make()
    rule = rule_with(lambda x, *, state: x * 1, vjp=lambda grad, state: (write(state, 4 * grad), grad)[1])
    for calls in (1, 2):
        REVERSE[mode](lambda x: rule.apply(x, state=state))
        assert read(state) == (4, calls)


@pytest.mark.parametrize("kind", STATES)
def test_a_write_that_compiled_code_cannot_make_is_refused(kind):
    make, write, _ = STATES[kind]
    state = make()
    in_forward = rule_with(lambda x, *, state: (write(state, x), x * 1)[1], partials=lambda: 1)
    in_vjp = rule_with(lambda x, *, state: x * 1, vjp=lambda grad, state: (write(state, grad), grad)[1])
    for rule in (in_forward, in_vjp):
        with pytest.raises(RuleError, match=r"assigns to `state.*would be lost"):
            backward(compiled(lambda x, rule=rule: rule.apply(x, state=state)))


def test_two_derivatives_share_a_log_and_a_count():
    log, counts = [], {"vjp": 0}

    def vjp(grad, state):
        state.append(1) if isinstance(state, list) else state.update(vjp=state["vjp"] + 1)
        return grad

    rule = rule_with(lambda x, *, state: x * 1, vjp=vjp)
    backward(lambda x: rule.apply(rule.apply(x, state=log), state=log))
    assert log == [1, 1]
    backward(lambda x: rule.apply(rule.apply(x, state=counts), state=counts))
    assert counts == {"vjp": 2}


def test_the_derivative_sees_what_its_own_forward_assigned():
    def forward(x, *, state):
        state.update(slope=x.cos(), gain=state["gain"] + 1)
        return x.sin()

    rule = rule_with(forward, partials=lambda state: state["slope"] * state["gain"])
    state = {"gain": 0}
    found = backward(lambda x: rule.apply(x, state=state) + rule.apply(2 * x, state=state))
    assert_close(found, X.cos() + 4 * (2 * X).cos())


def test_a_tensor_that_forward_used_and_replaced_is_not_guessed_at():
    state = Observer()
    rule = rule_with(lambda x, *, state: (observe(state, x), x * 1)[1], partials=lambda state: state.top)
    with pytest.raises(RuleError, match=r"`state.top`, which forward both used and replaced"):
        backward(lambda x: rule.apply(x, state=state))


def in_place(array):
    array *= 2
    return array


SCRATCH = {
    "numpy": lambda x: torch.tensor(in_place(x.numpy())),
    "asarray": lambda x: torch.tensor(in_place(np.asarray(x))),
    "through a view": lambda x: torch.tensor(in_place(x.detach().cpu().view(-1).numpy())),
    "ufunc": lambda x: torch.tensor(np.multiply(a := x.detach().numpy(), 2, out=a)),
    "dlpack": lambda x: torch.tensor(in_place(np.from_dlpack(x.detach()))),
    "data": lambda x: x.data.mul_(2) + 0,
}


@pytest.mark.parametrize("how", SCRATCH)
def test_a_write_that_torch_cannot_count_never_reaches_the_caller(how):
    rule = rule_with(lambda x: SCRATCH[how](x), vjp=lambda grad: SCRATCH[how](grad))
    assert_close(backward(lambda x: (x * x + rule.apply(x)) * X), (2 * X + 2) * X)
    x = X.clone()
    with pytest.raises(RuleError, match="changed `x` in place"):
        rule.apply(x)
    assert_close(x, X)


def test_a_write_by_address_or_that_is_read_back_is_refused():
    def by_address(x):
        ctypes.memset(x.data_ptr(), 0, x.nbytes)
        return x + 1

    for forward in (by_address, lambda x: (in_place(x.numpy()), x + 1)[1]):
        x = X.clone().requires_grad_()
        with pytest.raises(RuleError, match="changed `x` in place"):
            rule_with(forward, partials=lambda: 1).apply(x)
        assert_close(x.detach(), X)


def test_running_statistics_are_updated_or_refused():
    def forward(x, *, mean):
        return F.batch_norm(x[:, None], mean, torch.ones_like(mean), training=True)[:, 0]

    mean = torch.zeros(1, dtype=X.dtype)
    rule_with(forward, vjp=lambda grad: grad).apply(X, mean=mean)
    assert_close(mean[0], 0.1 * X.mean())
    with pytest.raises(RuleError, match="changed `mean` in place"):
        rule_with(opaque(forward), vjp=lambda grad: grad).apply(X, mean=mean)


class Solver:
    def by_grad(self, grad, a, b):
        with torch.enable_grad():
            return torch.autograd.grad(a * b, (a, b), grad, create_graph=True)

    def by_backward(self, grad, a, b):
        with torch.enable_grad():
            (a * b).backward(grad)
        return a.grad, b.grad


@pytest.mark.parametrize("name", ["by_grad", "by_backward"])
def test_autograd_in_a_helper_that_is_looked_up_sees_independent_inputs(name):
    solver = Solver()
    rule = rule_with(lambda a, b: a * b, vjp=lambda grad, a, b: getattr(solver, name)(grad, a, b))
    for second, slope in ((lambda x: x, 2), (lambda x: 2 * x, 4)):
        x = X.clone().requires_grad_()
        x.grad = torch.ones_like(X)
        x.register_hook(lambda gradient: 10 * gradient)
        rule.apply(x, second(x)).sum().backward()
        assert_close(x.grad, 1 + 10 * slope * X)


def test_backward_inside_forward_leaves_the_callers_gradients_alone():
    def forward(layer, x):
        with torch.enable_grad():
            layer(x).sum().backward()
        return x * 1

    layer = nn.Linear(3, 1, dtype=X.dtype)
    rule_with(forward, vjp=lambda grad: (0, grad)).apply(layer, X)
    assert layer.weight.grad is None


def test_a_captured_parameter_is_noticed_inside_a_nested_rule_or_torchscript():
    layer = nn.Linear(3, 3, dtype=X.dtype)
    inner = rule_with(lambda x: x * layer.bias, partials=lambda: 1)
    forwards = [lambda x: inner.apply(x), lambda x: UNPROVABLE(layer)(x)]
    if hasattr(torch.jit, "script"):
        scripted = torch.jit.script(layer)
        forwards.append(lambda x: scripted(x))
    for forward in forwards:
        with pytest.raises(RuleError, match="captured tensor"):
            backward(rule_with(forward, vjp=lambda grad: grad).apply)


def test_a_watched_method_may_call_compiled_code():
    helper = torch.compile(lambda x: x.sin() * 2, backend="aot_eager")
    rule = rule_with(lambda x: helper(x), partials=lambda x: helper(x))
    assert_close((rule.apply(X), backward(rule.apply)), (2 * X.sin(), 2 * X.sin()))


def test_absent_seeds_may_be_left_absent():
    seen = []
    rule = rule_with(
        lambda a, b: (a * b, a + b),
        materialize_grads=False,
        vjp=lambda grad: seen.append(grad[1]) or (grad[0], grad[0]),
        jvp=lambda tangent: seen.append(tangent[1]) or (tangent[0], tangent[0]),
    )
    backward(lambda x: rule.apply(x, X)[0])
    func.jvp(lambda x: rule.apply(x, X), (X,), (X,))
    assert seen == [None, None]


def test_partials_inside_a_structure_may_be_numbers():
    rule = rule_with(lambda pair: pair[0] + 2 * pair[1], partials=lambda: [1, 2.5])
    assert_close(backward(lambda x: rule.apply([x, x])), torch.full_like(X, 3.5))
    assert_close(torchrules.grad(lambda pair: rule.apply(pair).sum())([X, -X])[1], torch.full_like(X, 2.5))


def test_a_constant_input_in_inference_mode_under_a_transform():
    rule = rule_with(
        lambda x, gain: x * gain, vjp=lambda grad, gain: (grad * gain, None), nondifferentiable=("gain",)
    )

    def f(x, gain):
        with torch.inference_mode():
            return rule.apply(x, gain)

    assert_close(torch.func.vjp(f, X, X.cos())[0], X * X.cos())


def quarter(x):
    return with_attribute(x / 4, 4.0)


@MARKS
@pytest.mark.parametrize("mode", [*FIRST_ORDER, "checkpoint", "func.grad", "grad(vmap)"])
def test_an_attribute_of_an_output_reaches_the_caller(mode, mark):
    rule = rule_with(mark(lambda x: quarter(x)), partials=lambda: 0.5)
    found = MODES[mode](lambda x: (out := rule.apply(x)) * getattr(out, "scale", 1))
    assert_close(found, torch.full_like(X, 2))


def test_an_attribute_of_an_output_breaks_a_graph():
    rule = rule_with(quarter, partials=lambda: 0.5)

    def rescaled(x):
        return (out := rule.apply(x)) * getattr(out, "scale", 1)

    assert_close(REVERSE["compile"](rescaled), torch.full_like(X, 2))
    for mode in ("fullgraph", "lowered"):
        with pytest.raises(RuleError, match="sets the attribute `scale` of its output"):
            MODES[mode](rescaled)


@MARKS
@pytest.mark.parametrize("mode", [*FIRST_ORDER, "checkpoint", "func.grad", "grad(vmap)"])
def test_attributes_of_results_reach_the_derivative(mode, mark):
    rule = rule_with(
        lambda x: keep(quarter(x), slope=with_attribute(x.cos())),
        vjp=mark(lambda grad, out, slope: grad * slope * getattr(slope, "scale", 1) * out.scale),
    )
    assert_close(MODES[mode](rule.apply), 12 * X.cos())


@pytest.mark.parametrize("mode", ["fullgraph", "compile(vmap(grad))", "lowered"])
def test_an_attribute_of_a_residual_reaches_the_derivative_in_a_graph(mode):
    rule = rule_with(
        lambda x: keep(x.sin(), slope=with_attribute(x.cos())),
        vjp=lambda grad, slope: grad * slope * slope.scale,
    )
    assert_close(MODES[mode](rule.apply), 3 * X.cos())


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_residual_keeps_its_attribute_beside_an_input_that_has_one(fullgraph):
    rule = rule_with(
        lambda x: keep(x.sin(), slope=with_attribute(x.cos())),
        vjp=lambda grad, slope: grad * slope * getattr(slope, "scale", 1),
    )
    weight = nn.Parameter(X.clone())
    weight.note = "unrelated"
    torch.compile(lambda x: rule.apply(x).sum(), fullgraph=fullgraph, backend="aot_eager")(weight).backward()
    assert_close(weight.grad, 3 * X.cos())


def test_a_compiled_rule_draws_from_the_generator_that_it_is_given():
    def forward(x, *, generator):
        noise = torch.rand(x.shape, generator=generator, dtype=x.dtype)
        return keep(x * noise, noise=noise)

    rule = rule_with(forward, vjp=lambda grad, noise: grad * noise)
    f = torch.compile(lambda x, own: rule.apply(x, generator=own), fullgraph=True, backend="aot_eager")
    given, twins = ([torch.Generator().manual_seed(seed) for seed in (0, 1)] for _ in range(2))
    for at in (0, 0, 1, 0):
        x = X.clone().requires_grad_()
        f(x, given[at]).sum().backward()
        assert_close(x.grad, torch.rand(X.shape, generator=twins[at], dtype=X.dtype))


class Defaults:
    gain = 1.0


class Table(dict):
    pass


class Slotted:
    __slots__ = ("gain",)


@pytest.mark.parametrize("make", [Defaults, Slotted, lambda: Table(bits=8), types.SimpleNamespace, nn.Module])
@pytest.mark.parametrize("is_option", [False, True])
def test_a_compiled_rule_sees_the_first_attribute_that_an_object_is_given(make, is_option):
    forward = (lambda x, *, config: x * 1) if is_option else (lambda x, config: x * 1)

    def vjp(grad, config):
        return {"x": grad * getattr(config, "gain", 1.0)}

    rule, config = rule_with(forward, vjp=vjp), make()
    run = compiled(lambda x: rule.apply(x, config=config))
    assert_close(backward(run), torch.ones_like(X))
    config.gain = 3.0
    assert_close(backward(run), torch.full_like(X, 3))


class ByGain(torchrules.Rule):
    def forward(x, weight):
        return x * weight * weight.gain

    def partials(x, weight):
        return weight * getattr(weight, "gain", 1), x * getattr(weight, "gain", 1)


class Gained(nn.Module):
    def __init__(self, gain, is_buffer):
        super().__init__()
        self.weight = (nn.Buffer if is_buffer else nn.Parameter)(torch.ones_like(X))
        self.weight.gain = gain

    def forward(self, x):
        return ByGain.apply(x, self.weight)


def saved_and_loaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("is_buffer", [False, True])
def test_a_saved_program_keeps_the_numbers_on_its_tensors(is_buffer):
    loaded = saved_and_loaded(torch.export.export(Gained(3.0, is_buffer), (X,)))
    assert_close(backward(loaded.module()), torch.full_like(X, 3))
    assert_close(loaded.run_decompositions(torchrules.decompositions()).module()(X), 3 * X)


def test_any_other_attribute_must_be_set_again_after_loading():
    program = torch.export.export(Gained(gain := torch.full_like(X, 3), False), (X,))
    assert_close(program.module()(X), gain * X)
    loaded = saved_and_loaded(program).module()
    with pytest.raises(
        RuleError, match="attribute `gain` of a tensor, which is lost when a program is saved"
    ):
        loaded(X)
    loaded.weight.gain = gain
    assert_close(loaded(X), gain * X)


def test_an_opaque_forward_cannot_read_a_copys_gradient():
    rule = rule_with(opaque(lambda w: w * (2 if w.grad is None else 3)), partials=lambda: 1)
    with pytest.raises(RuleError, match=r"reads `w\.grad`, but has only a copy"):
        rule.apply(nn.Parameter(X.clone()))


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda gain, step: types.SimpleNamespace(gain=gain, step=step), lambda config: config.gain),
        (lambda gain, step: {"gains": [gain], "step": step}, lambda config: config["gains"][0]),
    ],
    ids=["object", "dict"],
)
def test_numbers_inside_an_option_recompile_once(make, read):
    rule = rule_with(lambda x, *, config: x * read(config), partials=lambda config: 2 * read(config))
    counter = CompileCounterWithBackend("aot_eager")
    run = compiled(lambda x, config: rule.apply(x, config=config), backend=counter)
    for step in range(2, 8):
        found = backward(functools.partial(lambda config, x: run(x, config), make(1 / step, step)))
        assert_close(found, torch.full_like(X, 2 / step))
    assert counter.frame_count <= 2


@pytest.mark.parametrize("where", ["forward", "derivative"])
def test_a_dynamic_size_as_a_key_runs_as_python(where):
    def forward(x, *, tables):
        return x * (tables[x.shape[0]] if where == "forward" else 1)

    rule = rule_with(forward, vjp=lambda grad, tables: grad * tables[grad.shape[0]])
    tables = {size: torch.arange(size).double() for size in (3, 4, 5)}
    run = compiled(lambda x: rule.apply(x, tables=tables), fullgraph=False)
    for size, table in tables.items():
        assert_close(backward(run, torch.ones(size).double()), table)


@MARKS
@pytest.mark.parametrize("is_general", [False, True])
def test_forward_can_tell_a_leaf_from_an_activation(mark, is_general):
    rule = rule_with(mark(lambda x, *, extra: x * (2 if x.is_leaf else 1)), partials=lambda: 1)
    x, extra = X.clone().requires_grad_(), nn.Identity() if is_general else None
    assert_close([rule.apply(each, extra=extra) for each in (x, x * 1)], [2 * X, X])


class PerChannel(torchrules.Rule):
    def forward(x, gain):
        return (x * gain).sin()

    def partials(x, gain):
        return gain, x


def test_a_dynamic_size_may_equal_that_of_a_broadcast_input():
    class Model(nn.Module):
        def forward(self, x, gain):
            return PerChannel.apply(x, gain)

    shapes = {0: torch.export.Dim("batch")}, None
    program = torch.export.export(Model(), (torch.ones(2, 3).double(), X), dynamic_shapes=shapes).module()
    assert_close(backward(lambda x: program(x, X), torch.ones(3, 3).double()), X.expand(3, 3))
    counter = CompileCounterWithBackend("aot_eager")
    run = compiled(PerChannel.apply, backend=counter)
    for size in (2, 4, 3):
        backward(lambda x: run(x, X.clone().requires_grad_()), torch.ones(size, 3).double())
    assert counter.frame_count == 2


class Noisy(torchrules.Rule):
    random = True

    def forward(x, *, generator):
        return x + torch.rand((), generator=generator)

    def partials():
        return 1


def test_two_calls_in_a_loaded_program_still_share_a_generator(monkeypatch):
    class Model(nn.Module):
        def forward(self, x):
            return [Noisy.apply(x, generator=generator) for _ in range(2)]

    generator, x = torch.Generator().manual_seed(0), torch.zeros(())
    program = torch.export.export(Model(), (x,))
    monkeypatch.setattr(keys, "_local", {})  # As in another process.
    generator.manual_seed(0)
    assert_close(saved_and_loaded(program).module()(x), Model()(x))


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_an_attribute_of_a_transforms_own_argument_is_seen(transform):
    rule = rule_with(lambda w: w * getattr(w, "scale", 1), partials=lambda w: getattr(w, "scale", 1))
    weight = torch.nn.Parameter(torch.ones(2))
    weight.scale = 3
    assert transform(rule.apply)(weight).diagonal().tolist() == [3, 3]


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return 2 * result if func is torch.mv else result


def test_a_subclass_acts_in_the_derivative_though_the_loss_is_one_too():
    rule = rule_with(lambda x, *, w: torch.mv(w, x), vjp=lambda grad, w: torch.mv(w.T, grad))
    x = torch.ones(1, requires_grad=True)
    rule.apply(x, w=torch.ones(1, 1).as_subclass(Doubling)).sum().backward()
    assert x.grad.item() == 2
