"""Modules as they are really written, as inputs of a rule that runs them again."""

import copy
import functools
import gc
import inspect
import types

import pytest
import torch
from torch import func, nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchrules
from tests.rule.helpers import by_autograd, compiled, recomputed, rule_with
from torchrules import RuleError, grad, jvp, keep, opaque

DERIVATIVES = pytest.mark.parametrize("vjp", [by_autograd, recomputed])


def call(f, x):
    return f(x)


def trains_as_plain_torch(apply, module, passes=1):
    """Train the module through `apply`, and a copy by itself. Returns the copy."""
    twin = copy.deepcopy(module)
    for each, run in ((module, apply), (twin, call)):
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW(each.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            loss = run(each, torch.randn(5, 3, dtype=torch.float64)).sin().sum()
            for _ in range(passes):
                loss.backward(retain_graph=passes > 1)
            optimizer.step()
    assert_close(module.state_dict(), twin.state_dict())
    return twin


@DERIVATIVES
@pytest.mark.parametrize("passes", [1, 2])
def test_a_batch_norm_is_updated_once(vjp, passes):
    module = nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3)).double()
    trains_as_plain_torch(rule_with(call, vjp=vjp, mutates=("f",)).apply, module, passes)


def test_a_derivative_that_only_writes_to_a_buffer_is_refused():
    def vjp(grad, f, x):
        f.running_mean.add_(1)
        return 0, grad

    rule = rule_with(call, vjp=vjp, mutates=("f",))
    with pytest.raises(RuleError, match=r"changed the buffer `f\.running_mean`"):
        rule.apply(nn.BatchNorm1d(3), torch.randn(5, 3)).sum().backward()


class Neuron(nn.Linear):
    """Leaves its last potential in a buffer, and starts each call from zeros like that."""

    def __init__(self):
        super().__init__(3, 3, dtype=torch.float64)
        self.register_buffer("potential", torch.zeros(5, 3, dtype=torch.float64), persistent=False)

    def forward(self, x):
        self.potential = torch.zeros_like(self.potential) + super().forward(x).tanh()
        return self.potential * 2


@DERIVATIVES
def test_a_buffer_with_an_earlier_steps_graph_is_passed_over(vjp):
    def with_buffer(grad, f, x):
        weights, dx = vjp(grad, f, x)
        return {**weights, "potential": 0} if isinstance(weights, dict) else weights, dx

    trains_as_plain_torch(rule_with(call, vjp=with_buffer).apply, Neuron())


class Idle(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(3, 3, dtype=torch.float64) for _ in range(2))

    def forward(self, x):
        return self.experts[0](x)


@DERIVATIVES
@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["traceable", "opaque"])
def test_a_parameter_that_took_no_part_has_no_gradient(mark, vjp):
    module = Idle()
    trains_as_plain_torch(rule_with(mark(lambda f, x: f(x)), vjp=vjp).apply, module)
    assert module.experts[1].weight.grad is None


def test_whoever_asks_for_its_gradient_gets_zeros():
    module, x = Idle(), torch.ones(3, dtype=torch.float64)
    out = rule_with(call, vjp=recomputed).apply(module, x)
    assert torch.autograd.grad(out.sum(), module.experts[1].bias)[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "fill",
    [lambda t: t.add_(2), lambda t: t[:].fill_(2), lambda t: t.numpy().fill(2), lambda t: t.data.add_(2)],
)
def test_a_derivative_may_still_give_it_one(fill):
    def vjp(grad, f, x):
        gradients, dx = recomputed(grad, f, x)
        fill(gradients.experts[1].bias)
        return gradients, dx

    module = Idle()
    rule_with(call, vjp=vjp).apply(module, torch.ones(3, dtype=torch.float64)).sum().backward()
    assert module.experts[1].bias.grad.tolist() == [2, 2, 2]


def test_compiled_code_gives_it_zeros():
    module, x = Idle(), torch.ones(3, dtype=torch.float64)
    compiled(rule_with(call, vjp=by_autograd).apply)(module, x).sum().backward()
    assert [each.bias.grad.tolist() for each in module.experts] == [[1, 1, 1], [0, 0, 0]]


def test_one_that_it_read_may_not():
    rule = rule_with(call, vjp=lambda grad, f, x: ({"experts.0.bias": grad}, 0))
    with pytest.raises(RuleError, match=r"None for `f\.experts\.0\.weight`"):
        rule.apply(Idle(), torch.ones(3, dtype=torch.float64)).sum().backward()


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(3, 3, dtype=torch.float64)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Logging(Counting):
    def __init__(self):
        super().__init__()
        self.log = []

    def forward(self, x):
        self.log.append(len(x))
        return nn.Linear.forward(self, x)


def solver():
    return rule_with(opaque(lambda f, x: f(x)), vjp=recomputed, output_like=lambda f, x: torch.empty_like(x))


@pytest.mark.parametrize("cls", [Counting, Logging])
def test_an_opaque_forward_that_writes_to_its_module_breaks_the_graph(cls):
    module = cls()
    twin = trains_as_plain_torch(compiled(solver().apply, fullgraph=False), module)
    assert module.calls == twin.calls
    assert getattr(module, "log", [5])[0] == 5


def test_where_the_graph_must_be_whole_the_error_names_the_attribute():
    with pytest.raises(RuleError, match=r"assigns to `f\.calls`"):
        compiled(solver().apply)(Counting(), torch.ones(3, dtype=torch.float64))


def pruned():
    return prune.l1_unstructured(nn.Linear(3, 3, dtype=torch.float64), "weight", 0.3)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("make", [pruned, lambda: nn.utils.weight_norm(nn.Linear(3, 3, dtype=torch.float64))])
def test_a_penalty_passes_through_a_weight_that_a_hook_computes(make):
    def penalised(run):
        torch.manual_seed(0)
        module, x = make(), torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
        (slope,) = torch.autograd.grad(run(module, x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *module.parameters()])

    assert_close(penalised(rule_with(call, vjp=recomputed).apply), penalised(call))


@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["traceable", "opaque"])
def test_a_packed_sequence_is_refused_with_the_way_that_works(mark):
    class Packing(nn.GRU):
        def forward(self, x):
            return super().forward(nn.utils.rnn.pack_sequence([x, x[:2]]))[1]

    module = Packing(3, 3, dtype=torch.float64)
    rule = rule_with(call, vjp=mark(lambda grad, f, x: recomputed(grad, f, x)))
    with pytest.raises(RuleError, match=r"torch\.autograd\.grad under enable_grad"):
        trains_as_plain_torch(rule.apply, module)
    trains_as_plain_torch(rule_with(call, vjp=by_autograd).apply, module)


def replaying(vjp):
    def forward(f, x):
        state = torch.get_rng_state()
        return keep(f(x), state=state)

    def again(grad, f, x, state):
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(state)
            return vjp(grad, f, x)

    return rule_with(forward, vjp=again, random=True)


class Transposing(nn.Linear):
    def __init__(self, noise):
        super().__init__(3, 3, dtype=torch.float64)
        self.noise = noise

    def forward(self, x):
        return self.noise(super().forward(x).T)


DROPOUTS = {
    "dropout": lambda: Transposing(nn.Dropout()),
    "in place": lambda: Transposing(nn.Dropout(inplace=True)),
    "switched off": lambda: Transposing(nn.Dropout().eval()),
    "torch.dropout": lambda: Transposing(lambda x: torch.dropout(x, 0.5, True)),
    "channels": lambda: Transposing(nn.Dropout1d()),
    "rand_like": lambda: Transposing(lambda x: x * torch.rand_like(x)),
    "encoder": lambda: nn.Sequential(
        nn.Unflatten(1, (3, 1)),
        nn.Linear(1, 4),
        nn.TransformerEncoderLayer(4, 2, 4, 0.3, batch_first=True),
    ).double(),
}


@DERIVATIVES
@pytest.mark.parametrize("make", DROPOUTS.values(), ids=DROPOUTS)
def test_a_repeated_draw_lands_where_it_did(make, vjp):
    torch.manual_seed(0)
    trains_as_plain_torch(replaying(vjp).apply, make())


@pytest.mark.parametrize(
    ("noise", "vjp"),
    [
        (nn.AlphaDropout(), recomputed),
        (nn.Dropout(), lambda grad, f, x: (0, nn.functional.dropout(grad.contiguous()).T @ f.weight)),
    ],
)
def test_one_that_would_land_elsewhere_is_refused(noise, vjp):
    with pytest.raises(RuleError, match="on a tensor with other strides"):
        trains_as_plain_torch(replaying(vjp).apply, Transposing(noise))


class Distilling(Idle):
    def forward(self, x):
        with torch.no_grad():
            target = self.experts[1](x)
        return self.experts[0](x) - target


def test_nor_has_one_that_only_gave_a_constant():
    module = Distilling()
    trains_as_plain_torch(rule_with(call, vjp=recomputed).apply, module)
    assert module.experts[1].weight.grad is None


def test_zeros_that_the_derivative_writes_are_a_gradient():
    rule = rule_with(call, vjp=lambda grad, f: ({n: torch.zeros_like(p) for n, p in f.named_parameters()}, 0))
    rule.apply(module := Idle(), torch.ones(3, dtype=torch.float64)).sum().backward()
    assert all(each.grad is not None for each in module.parameters())


def test_a_penalty_passes_a_value_that_is_only_logged():
    class Logged(Counting):
        def forward(self, x):
            out = nn.Linear.forward(self, x).tanh()
            self.logged = out.detach().cpu()
            return out * out

    def penalised(run):
        torch.manual_seed(0)
        module, x = Logged(), torch.randn(3, dtype=torch.float64, requires_grad=True)
        (slope,) = torch.autograd.grad(run(module, x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), module.weight)

    assert_close(penalised(rule_with(call, vjp=recomputed).apply), penalised(call))


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0].amax(0)


@pytest.mark.parametrize("make", [DROPOUTS["encoder"], lambda: Recurrent(3, 8)], ids=["encoder", "GRU"])
def test_steps_inside_an_op_are_repeated_under_autocast(make):
    def gradient(run):
        torch.manual_seed(0)
        module, x = make().float(), torch.randn(50, 3, requires_grad=True)
        with torch.autocast("cpu"):
            out = run(module, x)
        return torch.autograd.grad((out * torch.randn_like(out)).sum(), x)[0]

    found, expected = gradient(replaying(recomputed).apply), gradient(call)
    assert (found - expected).norm() < 1e-3 * expected.norm()


class Scaling(nn.Linear):
    """Divides by a statistic that it makes a constant, as a quantiser or DoRA does."""

    def __init__(self, constant):
        super().__init__(3, 3)
        self.constant = constant

    def forward(self, x):
        y = super().forward(x)
        return y / self.constant(y)


def recording():
    layer = nn.Linear(3, 3)
    layer.register_forward_hook(lambda module, args, out: vars(module).update(seen=(*args, out)))
    return layer


def penalty(loss, weights, x):
    weights, x = {name: each.clone().requires_grad_() for name, each in weights.items()}, x.clone()
    (slope,) = torch.autograd.grad(loss(weights, x.requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), list(weights.values()), materialize_grads=True)


def adapted(loss, weights, x):
    steps = func.grad(loss)(weights, x)
    return loss({name: each - 0.1 * steps[name] for name, each in weights.items()}, x + 1)


RULES = {
    "vjp": rule_with(call, vjp=recomputed),
    "jvp": rule_with(call, jvp=lambda tangent, f, x: jvp(call, (f, x), tangent)[1]),
}
MODULES = {
    "linear": lambda: nn.Linear(3, 3),
    "recording": recording,
    "pruned": pruned,
    "detach": lambda: Scaling(lambda y: y.detach().norm()),
}
NESTED = {
    "per example": lambda f, w, x: func.vmap(func.grad(f), (None, 0))(w, x),
    "grad(vmap)": lambda f, w, x: func.grad(lambda w: func.vmap(f, (None, 0))(w, x).sum())(w),
    "penalty": penalty,
    "func penalty": lambda f, w, x: func.grad(lambda w: func.grad(f, 1)(w, x).square().sum())(w),
    "meta-learning": lambda f, w, x: func.grad(adapted, 1)(f, w, x),
    "hessian": lambda f, w, x: func.hessian(f, 1)(w, x),
    "grad(hessian)": lambda f, w, x: func.grad(lambda w: func.hessian(f, 1)(w, x).sum())(w),
}


class Twice(nn.Module):
    def __init__(self, inner, run):
        super().__init__()
        self.first, self.inner, self.run = nn.Linear(3, 3), inner, run

    def forward(self, x):
        return self.run(self.inner, self.run(self.inner, self.first(x)).tanh()).sin().sum()


def as_plain_torch(make, rule, mode):
    """Run the mode twice and then a plain step, so that each meets what the last one left on the module."""

    def results(run):
        torch.manual_seed(0)
        model, x = Twice(make(), run).double(), torch.randn(2, 3, dtype=torch.float64)
        weights = {name: each.detach() for name, each in model.named_parameters()}
        found = [mode(lambda w, x: func.functional_call(model, w, x), weights, x) for _ in range(2)]
        model(x).backward()
        return found, [each.grad for each in model.parameters()]

    assert_close(results(rule.apply), results(call))


@pytest.mark.parametrize("mode", NESTED.values(), ids=NESTED)
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_nested_transforms_agree_with_plain_torch(make, rule, mode):
    as_plain_torch(make, rule, mode)


@pytest.mark.parametrize("constant", [torch.no_grad()(torch.norm), lambda y: y.norm().item()])
@pytest.mark.parametrize("mode", ["penalty", "func penalty", "meta-learning"])
def test_what_a_module_makes_a_constant_is_one_at_second_order(constant, mode):
    as_plain_torch(lambda: Scaling(constant), RULES["vjp"], NESTED[mode])


def test_what_the_derivative_itself_detaches_is_still_refused():
    def vjp(grad, f, x):
        return recomputed(grad, f, x)[0], func.vjp(lambda x: x * f(x).detach(), x)[1](grad)[0]

    with pytest.raises(RuleError, match="detach"):
        as_plain_torch(MODULES["linear"], rule_with(call, vjp=vjp), penalty)


def test_an_idle_parameter_gets_no_gradient_from_a_transposed_jvp():
    module = nn.Linear(3, 3).double()
    module.spare = nn.Parameter(torch.ones(2, dtype=torch.float64))
    trains_as_plain_torch(RULES["jvp"].apply, module)
    assert module.spare.grad is None


def gradient(model, x):
    return [each.detach() for each in grad(call)(model, x).parameters()]


EARLIER = {
    "step": lambda model, x: model(x).backward(),
    "validation": lambda model, x: torch.inference_mode()(model)(x),
    "torchrules.grad": gradient,
    "jvp": lambda model, x: func.jvp(model, (x,), (x,)),
    "vmap": lambda model, x: func.vmap(model)(x),
    "step under vmap": lambda model, x: func.vmap(model)(x).sum().backward(),
    "hessian": lambda model, x: func.hessian(model)(x),
}
LATER = {
    "torchrules.grad": gradient,
    "per example": lambda model, x: func.vmap(lambda x: gradient(model, x))(x),
    "vmap": lambda model, x: torch.autograd.grad(func.vmap(model)(x).sum(), model.first.weight),
    "checkpoint": lambda model, x: torch.autograd.grad(
        checkpoint(model, x, use_reentrant=False), model.first.weight
    ),
}


@pytest.mark.parametrize("later", LATER.values(), ids=LATER)
@pytest.mark.parametrize("earlier", EARLIER.values(), ids=EARLIER)
@pytest.mark.parametrize("make", [recording, pruned])
def test_what_another_mode_left_on_a_module_does_no_harm(make, earlier, later):
    def result(run, earlier):
        torch.manual_seed(0)
        model, x = Twice(make(), run).double(), torch.randn(2, 3, dtype=torch.float64)
        earlier(model, x)
        return later(model, x)

    assert_close(result(RULES["vjp"].apply, earlier), result(call, lambda model, x: None))


TOTALS = {}


class Metered(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.stats, self.meter, self.sizes = {"rows": 0}, types.SimpleNamespace(calls=0), []

    def forward(self, x):
        self.stats["rows"] += len(x)
        self.stats["mean"] = x.mean().item()
        self.meter.calls += 1
        self.sizes.append(len(x))
        TOTALS["sum"], TOTALS["last"] = TOTALS["sum"] + x.detach().sum(), x.detach()
        return super().forward(x)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_what_a_module_counts_is_counted_once(rule):
    def results(run):
        torch.manual_seed(0)
        TOTALS["sum"], layer = torch.zeros(()), Metered()
        for _ in range(2):
            run(layer, run(layer, torch.randn(2, 3))).sum().backward()
        return layer.stats, vars(layer.meter), layer.sizes, dict(TOTALS), layer.weight.grad

    assert_close(results(rule.apply), results(call))


def test_what_the_derivative_itself_counts_is_kept():
    def vjp(grad, f, x):
        f.meter.calls += 10
        return recomputed(grad, f, x)

    TOTALS["sum"], layer = torch.zeros(()), Metered()
    rule_with(call, vjp=vjp).apply(layer, torch.ones(2, 3)).sum().backward()
    assert layer.meter.calls == 11


class Hooking(nn.Linear):
    """Gathers its output's gradients, as K-FAC and Grad-CAM do."""

    def __init__(self, gather):
        super().__init__(3, 3)
        self.gather, self.total = gather, 0
        self.register_buffer("factor", torch.zeros(()))

    def forward(self, x):
        y = super().forward(x)
        if y.requires_grad:
            y.register_hook(lambda grad: self.gather(self, grad.square().sum()))
        return y.tanh()


@pytest.mark.parametrize("name", ["total", "factor"])
def test_what_a_tensors_hook_assigns_reaches_the_module(name):
    module = Hooking(lambda module, size: setattr(module, name, getattr(module, name) + size)).double()
    twin = trains_as_plain_torch(RULES["vjp"].apply, module)
    assert getattr(twin, name) > 0
    assert_close(getattr(module, name), getattr(twin, name))


def test_a_tensors_hook_may_not_change_a_buffer_in_place():
    module = Hooking(lambda module, size: [None, module.factor.add_(size)][0])
    with pytest.raises(RuleError, match="only a copy of that buffer"):
        RULES["vjp"].apply(module, torch.ones(3)).sum().backward()


def test_a_logged_number_gives_no_idle_parameter_a_gradient():
    TOTALS["sum"], layer = torch.zeros(()), Metered()
    layer.spare = nn.Parameter(torch.ones(2))
    RULES["vjp"].apply(layer, torch.ones(2, 3)).sum().backward()
    assert layer.spare.grad is None


def test_retaining_a_gradient_inside_is_explained():
    layer = nn.Linear(3, 3)
    layer.register_forward_hook(lambda module, args, out: out.retain_grad() if out.requires_grad else None)
    with pytest.raises(RuleError, match="retain_grad"):
        RULES["vjp"].apply(layer, torch.ones(3)).sum().backward()


def test_an_idle_weight_that_is_computed_from_a_parameter_gives_it_no_gradient():
    model = Twice(nn.Linear(3, 3), RULES["vjp"].apply)
    model.inner.spare = nn.Parameter(torch.ones(2))
    func.functional_call(
        model, {name: 2 * each for name, each in model.named_parameters()}, torch.ones(3)
    ).backward()
    assert [name for name, each in model.named_parameters() if each.grad is None] == ["inner.spare"]


class Normed(nn.Module):
    """Its rule takes a method, and so the batch norm too, which that method never reads."""

    def __init__(self, run):
        super().__init__()
        self.norm, self.cell, self.run = nn.BatchNorm1d(3, affine=False), nn.Linear(3, 3), run

    def step(self, x):
        return self.cell(x).tanh()

    def forward(self, x):
        return self.norm(self.run(self.step, self.norm(x)))


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_state_that_forward_never_read_may_change(rule):
    def result(run):
        torch.manual_seed(0)
        model = Normed(run).double()
        model(model(torch.randn(4, 3, dtype=torch.float64))).sin().sum().backward()
        return model.cell.weight.grad, model.state_dict()

    assert_close(result(rule.apply), result(call))


@pytest.mark.parametrize("mark", [lambda f: f, opaque])
def test_a_derivative_may_not_read_such_state_once_it_has_changed(mark):
    rule = rule_with(lambda f, x: x * 1, vjp=mark(lambda grad, f: (0, grad * f.running_var)))
    norm, x = nn.BatchNorm1d(3), torch.ones(3, requires_grad=True)
    out = rule.apply(norm, x).sum()
    assert torch.autograd.grad(out, x, retain_graph=True)[0].tolist() == [1, 1, 1]
    norm.running_var.mul_(2)
    with pytest.raises(RuleError, match=r"`f.running_var`, which has been changed in place"):
        out.backward()


def test_a_cached_method_is_not_computed_again_for_a_copy():
    class Featured(nn.Linear):
        @functools.cache  # noqa: B019
        def features(self):
            return torch.randn(3)

        def forward(self, x):
            return super().forward(x) * self.features()

    (layer := Featured(3, 3)).features()
    with pytest.raises(RuleError, match="up by its identity"):
        RULES["vjp"].apply(layer, torch.ones(3)).sum().backward()


@DERIVATIVES
@pytest.mark.parametrize("mutates", [(), ("f",)])
def test_a_fused_observer_is_refused_only_while_it_updates(vjp, mutates):
    from torch.ao.quantization import FusedMovingAvgObsFakeQuantize, disable_observer

    rule = rule_with(call, vjp=vjp, mutates=mutates)
    net = nn.Sequential(nn.Linear(4, 4), FusedMovingAvgObsFakeQuantize(), nn.Tanh())
    net(torch.randn(8, 4))
    x = (3 * torch.randn(8, 4)).requires_grad_()
    with pytest.raises(RuleError, match=r"`f\.1\."):
        rule.apply(net, x).sum().backward()
    net.apply(disable_observer)
    assert_close(*(torch.autograd.grad(out.sum(), x) for out in (rule.apply(net, x), net(x))))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_own_autograd_finds_the_parameters_of_a_module_that_is_mutated(is_compiled):
    rule, net = (
        rule_with(call, vjp=by_autograd, mutates=("f",)),
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)),
    )
    twin, x = copy.deepcopy(net), torch.randn(5, 4, requires_grad=True)
    out = (compiled(rule.apply) if is_compiled else rule.apply)(net, x)
    found = torch.autograd.grad(out.sin().sum(), [x, *net.parameters()])
    assert_close(found, torch.autograd.grad(twin(x).sin().sum(), [x, *twin.parameters()]))
    assert_close(net.state_dict(), twin.state_dict())


class Streaming(nn.Module):
    """It updates running statistics by one of torch's norms, and may then read them."""

    def __init__(self, norm, reads):
        super().__init__()
        self.norm, self.reads, self.weight = norm, reads, nn.Parameter(torch.ones(3))
        self.register_buffer("mean", torch.zeros(2))
        self.register_buffer("var", torch.ones(2))

    def forward(self, x):
        out = self.norm(x * self.weight, self.mean, self.var)
        return out / self.var.sqrt()[:, None] if self.reads else out


@DERIVATIVES
@pytest.mark.parametrize(
    ("norm", "mutates"),
    [
        (functools.partial(nn.functional.batch_norm, training=True), ()),
        (functools.partial(nn.functional.batch_norm, training=True), ("f",)),
        (nn.functional.instance_norm, ("f",)),
        (lambda x, mean, var: torch.batch_norm(x, None, None, mean, var, True, 0.1, 1e-5, False), ()),
    ],
)
def test_running_statistics_are_refused_only_if_they_are_also_read(norm, mutates, vjp):
    rule, x = rule_with(call, vjp=vjp, mutates=mutates), torch.randn(4, 2, 3, requires_grad=True)
    outs = rule.apply(Streaming(norm, False), x), Streaming(norm, False)(x)
    assert_close(*(torch.autograd.grad(out.sin().sum(), x) for out in outs))
    with pytest.raises(RuleError, match=r"uses and updates `f\.var`"):
        rule.apply(Streaming(norm, True), x).sum().backward()


@pytest.mark.parametrize("mutates", [(), ("f",)])
@pytest.mark.parametrize("write", [lambda w: w.data.mul_(2), lambda w: setattr(w, "data", w.data * 2)])
def test_a_module_that_writes_to_its_weight_is_told_to_do_so_first(write, mutates):
    layer = nn.Linear(2, 2)
    layer.register_forward_pre_hook(lambda module, args: (write(module.weight), None)[1])
    with pytest.raises(RuleError, match="before you apply the rule"):
        rule_with(call, vjp=recomputed, mutates=mutates).apply(layer, torch.ones(2))


class Owner(nn.Linear):
    """It keeps its weight's gradient at zero, by a hook that it removes when it dies."""

    def __init__(self):
        super().__init__(3, 3, dtype=torch.float64)
        self.handle = self.weight.register_hook(torch.zeros_like)

    def __del__(self):
        self.handle.remove()


@pytest.mark.parametrize(
    "use",
    [
        lambda f, x: rule_with(call, vjp=recomputed).apply(f, x).sum().backward(),
        lambda f, x: rule_with(call, vjp=by_autograd).apply(f, x).sum().backward(),
        lambda f, x: compiled(rule_with(call, vjp=recomputed).apply, fullgraph=False)(f, x).sum().backward(),
        lambda f, x: grad(lambda f: f(x).sum())(f),
        lambda f, x: compiled(grad(lambda f: f(x).sum()), fullgraph=False)(f),
    ],
    ids=["vjp", "autograd", "compiled rule", "grad", "compiled grad"],
)
def test_no_copy_of_a_module_runs_its_finalizer(use):
    module, x = nn.Sequential(Owner()), torch.ones(3, dtype=torch.float64)
    use(module, x)
    gc.collect()
    module(x).sum().backward()
    assert not module[0].weight.grad.any()
    weight = module[0].weight
    del module
    torch.compiler.reset()
    gc.collect()
    assert torch.autograd.grad(weight.sum(), weight)[0].all()


class Strategy(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(0.5))
        vars(self)["model"] = model

    def forward(self, x):
        return self.gain * self.model.layer(x)


class WithStrategy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.strategy = nn.Linear(3, 3), Strategy(self)

    def forward(self, x):
        return self.strategy(x)


@DERIVATIVES
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_part_may_refer_back_to_its_module(vjp, wrap):
    trains_as_plain_torch(wrap(rule_with(call, vjp=vjp).apply), WithStrategy().double())


def test_such_a_module_has_its_gradient():
    model, x = WithStrategy(), torch.ones(3)
    found = grad(lambda model: model(x).sum())(model)
    assert_close(
        list(found.parameters()), list(torch.autograd.grad(model(x).sum(), list(model.parameters())))
    )
    assert found.strategy.model is found


def test_a_function_that_a_transform_refuses_is_named():
    class Legacy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin()

    out = rule_with(call, vjp=recomputed).apply(Legacy.apply, torch.ones(3, requires_grad=True))
    name = "Legacy" if inspect.ismethod(Legacy.apply) else "a Function"  # Newer torch has it in C++.
    with pytest.raises(RuleError, match=f"calls {name}, which has no `setup_context`"):
        out.sum().backward()


class WithHandle(nn.Module):
    """It keeps its hook's handle, and has attributes with the names of standard modules."""

    def __init__(self):
        super().__init__()
        self.layer, self.log, self.calls, self.stat = nn.Linear(3, 3), [], 0, 0.0
        self.handle = self.layer.register_forward_hook(self.note)

    def note(self, module, args, out):
        self.log.append(out.detach().mean().item())
        del self.log[:-2]

    def forward(self, x):
        self.calls += 1
        if self.calls % 2:
            self.stat = self.queue = x.std().item()
        return self.layer(x)


def test_a_handle_or_an_attributes_name_does_not_forbid_a_second_run():
    module = WithHandle().double()
    twin = trains_as_plain_torch(rule_with(call, vjp=recomputed).apply, module)
    assert (module.log, module.calls) == (pytest.approx(twin.log), 3)


def test_a_number_that_is_only_logged_allows_a_second_derivative():
    class Logging(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)

        def forward(self, x):
            self.last = (out := self.layer(x)).detach().mean().item()
            return out.tanh()

    module, x = Logging(), torch.ones(3)
    rule = rule_with(call, vjp=recomputed)
    found = torch.autograd.functional.hessian(lambda x: rule.apply(module, x).sum(), x)
    assert_close(found, torch.autograd.functional.hessian(lambda x: module(x).sum(), x))


@pytest.mark.parametrize(
    "jacobian",
    [lambda f, x: func.jacrev(f)(x), lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True)],
    ids=["jacrev", "vectorize"],
)
@pytest.mark.parametrize("repeats", [True, False])
def test_each_row_of_a_jacobian_repeats_the_one_draw(jacobian, repeats):
    def forward(f, x):
        state = torch.get_rng_state()
        return keep(f(x), state=state)

    def vjp(grad, f, x, state):
        with torch.random.fork_rng():
            if repeats:
                torch.set_rng_state(state)
            return recomputed(grad, f, x)

    module, x = nn.Sequential(nn.Linear(3, 9), nn.Dropout()), torch.ones(3)
    rule = rule_with(forward, vjp=vjp, random=True)
    torch.manual_seed(0)
    expected = jacobian(module, x)
    torch.manual_seed(0)
    if repeats:
        assert_close(jacobian(lambda x: rule.apply(module, x), x), expected)
    else:
        with pytest.raises(RuleError, match="draws new random numbers"):
            jacobian(lambda x: rule.apply(module, x), x)
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(torch.rand_like)(x)


@pytest.mark.parametrize("is_attention", [False, True])
def test_under_autocast_a_transform_rounds_a_linear_layer_as_forward_did(is_attention):
    def run(f, x):
        x = x.transpose(0, 1)
        return f(x, x, x, need_weights=False)[0] if is_attention else f(x)

    def vjp(grad, f, x):
        out, pullback = torchrules.vjp(run, f, x)
        again.append(out)
        return pullback(grad)

    torch.manual_seed(0)
    module, again = nn.MultiheadAttention(16, 2) if is_attention else nn.Linear(16, 16), []
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    with torch.autocast("cpu"):
        out = rule_with(run, vjp=vjp).apply(module, torch.randn(4, 8, 16))
    out.sum().backward()
    assert torch.equal(again[0], out)


def test_under_autocast_and_vmap_it_rounds_as_plain_vmap_does():
    module, x = nn.Sequential(nn.Linear(4, 4), nn.PReLU()), torch.linspace(-1, 1, 24).view(2, 3, 4)
    with torch.autocast("cpu"):
        found = func.vmap(lambda x: rule_with(call, vjp=recomputed).apply(module, x))(x)
        assert torch.equal(found, func.vmap(module)(x))
