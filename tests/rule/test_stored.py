"""Tensors that `forward` stores. One that would have a history without the rule is never silently a constant."""

import copy
import gc
import types
import weakref

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchrules
from tests.rule.helpers import X, backward, by_autograd, compiled, forward_mode, recomputed, rule_with
from torchrules import Rule, RuleError

LOST = "stored a tensor outside its results, and a gradient has reached it"
TRACKER = []


Recomputed = rule_with(lambda f, x: f(x), vjp=recomputed)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(X.flip(0))
        self.register_buffer("mean", torch.zeros((), dtype=X.dtype))
        self.losses = []

    def forward(self, x):
        scores = (self.weight * x).softmax(0)
        self.store(scores)
        return scores * x


class InAnAttribute(Router):
    def store(self, scores):
        self.aux = scores.square().sum()

    def loss(self):
        return self.aux


class AsAView(Router):
    def store(self, scores):
        self.aux = scores.square()[0]

    def loss(self):
        return self.aux


class InANest(Router):
    def store(self, scores):
        self.stats = {"losses": (scores.square().sum(), 1)}

    def loss(self):
        return self.stats["losses"][0]


class InItsList(Router):
    def store(self, scores):
        self.losses.append(scores.square().sum())

    def loss(self):
        return self.losses.pop()


class InAGlobal(Router):
    def store(self, scores):
        TRACKER.append(scores.square().sum())

    def loss(self):
        return TRACKER[-1]


class AsLogits(Router):
    def store(self, scores):
        with torch.no_grad():
            self.load = scores.mean()
        self.scores = scores

    def loss(self):
        return self.scores.square().sum()


class InABuffer(Router):
    def store(self, scores):
        self.mean = scores.square().sum()

    def loss(self):
        return self.mean


ROUTERS = [InAnAttribute, AsAView, InANest, InItsList, InAGlobal, AsLogits, InABuffer]
CALLS = {
    "eager": Recomputed.apply,
    "checkpoint": lambda f, x: checkpoint(Recomputed.apply, f, x, use_reentrant=False),
    "compile": lambda f, x: compiled(Recomputed.apply, fullgraph=False)(f, x),
    "closure": lambda f, x: Recomputed.apply(lambda x: f(x), x),
}
PASSES = {
    "backward": lambda loss, weight: loss.backward(),
    "autograd.grad": torch.autograd.grad,
}


@pytest.fixture(autouse=True)
def empty_tracker():
    yield
    TRACKER.clear()


@pytest.mark.parametrize("backward", PASSES.values(), ids=PASSES)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("cls", ROUTERS)
def test_an_auxiliary_loss_is_refused(cls, call, backward):
    router = cls()
    out = call(router, X)
    with pytest.raises(RuleError, match=LOST):
        backward(out.sum() + 0.01 * router.loss(), router.weight)


@pytest.mark.parametrize("use", [lambda aux: 0 * aux, torch.detach, lambda aux: 0])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("cls", ROUTERS)
def test_one_that_gets_no_gradient_changes_nothing(cls, call, use):
    router, twin = cls(), cls()
    for _ in range(3):
        (call(router, X).sum() + use(router.loss())).backward()
        twin(X).sum().backward()
    assert_close(router.weight.grad, twin.weight.grad)


def test_a_cached_parametrization_that_is_used_after_the_call_is_refused():
    class Scaled(Rule):
        def forward(layer, x):
            return layer(x)

        def vjp(grad, layer, x):
            return {"parametrizations.weight.original": 0, "bias": grad}, 0

    layer = nn.Linear(3, 3, dtype=X.dtype)
    parametrize.register_parametrization(layer, "weight", nn.Tanh())
    with parametrize.cached():
        loss = Scaled.apply(layer, X).sum() + layer.weight.sum()
    with pytest.raises(RuleError, match=LOST):
        loss.backward()


def under_no_grad(self, scores):
    with torch.no_grad():
        self.load = scores.max()


def under_set_grad_enabled(self, scores):
    with torch.set_grad_enabled(False):
        with torch.no_grad():
            pass
        self.load = scores.max()


@pytest.mark.parametrize(
    "store",
    [
        under_no_grad,
        under_set_grad_enabled,
        torch.no_grad()(lambda self, scores: vars(self).update(load=scores.max())),
        lambda self, scores: vars(self).update(load=scores.max().detach()),
    ],
)
def test_a_statistic_that_the_module_makes_a_constant_is_one(store):
    router, twin = (type("Counting", (Router,), {"store": store})() for _ in range(2))
    (Recomputed.apply(router, X).sum() * router.load).backward()
    (twin(X).sum() * twin.load).backward()
    assert not router.load.requires_grad
    assert_close(router.weight.grad, twin.weight.grad)


def test_the_rules_own_no_grad_hides_no_loss():
    rule = rule_with(torch.no_grad()(lambda f, x: f(x)), vjp=recomputed)
    router = InAnAttribute()
    with pytest.raises(RuleError, match=LOST):
        (rule.apply(router, X).sum() + router.aux).backward()


def test_a_detached_buffer_and_what_the_rule_itself_stores_are_constants():
    class Averaging(Router):
        def store(self, scores):
            self.mean = scores.max().detach()

    def forward(f, x):
        f.start = f(x)
        f.losses.append(f.start.sum())
        return f.start * 1

    router = Averaging()
    rule_with(forward, vjp=recomputed).apply(router, X).sum().backward()
    assert not any(each.requires_grad for each in (router.mean, router.start, *router.losses))
    assert_close(copy.deepcopy(router).start, router.start)


def storing(what, opaque=False):
    """A rule for `sin` that stores its input or its output in an option."""

    def forward(x, *, state):
        out = x.sin()
        state.last = {"input": x, "output": out}[what]
        return out

    return rule_with(torchrules.opaque(forward) if opaque else forward, partials=lambda x: x.cos())


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("what", ["input", "output"])
@pytest.mark.parametrize("backward", PASSES.values(), ids=PASSES)
def test_a_stored_input_or_output_is_refused_a_gradient(what, opaque, backward):
    state, x = types.SimpleNamespace(), X.clone().requires_grad_()
    out = storing(what, opaque).apply(x * 2, state=state)
    with pytest.raises(RuleError, match=LOST):
        backward(out.sum() + state.last.sum(), x)


def collecting(what):
    """A module whose hook keeps its input or output where no search looks, as another package's code may."""
    collector = types.ModuleType("numpy.collector")
    source = "kept = []\ndef hook(module, args, out): kept.append(args[0] if what == 'input' else out)"
    exec(source, vars(collector))
    layer, collector.what = nn.Linear(3, 3, dtype=X.dtype), what
    layer.register_forward_hook(collector.hook)
    return layer, collector.kept


@pytest.mark.parametrize(
    "call, backward", [*((each, "backward") for each in CALLS), ("eager", "autograd.grad")]
)
@pytest.mark.parametrize("what", ["input", "output"])
def test_so_is_one_that_code_which_is_not_read_has_stored(what, call, backward):
    (layer, kept), x = collecting(what), X.clone().requires_grad_()
    with pytest.raises(RuleError, match=LOST):
        PASSES[backward](CALLS[call](layer, 2 * x).sum() + kept[-1].sum(), x)


@pytest.mark.parametrize(
    "mode", [func.grad, func.jacrev, lambda f: lambda x: func.vmap(func.grad(f))(x[None])]
)
@pytest.mark.parametrize("what", ["input", "output"])
def test_that_one_is_refused_under_a_transform(what, mode):
    layer, kept = collecting(what)
    with pytest.raises(RuleError, match=LOST):
        mode(lambda x: Recomputed.apply(layer, 2 * x).sum() + kept[-1].sum())(X)


@pytest.mark.parametrize("what", ["input", "output"])
def test_that_one_may_be_logged_but_not_waited_for(what):
    layer, kept = collecting(what)
    assert_close(backward(lambda x: Recomputed.apply(layer, 2 * x)), backward(lambda x: layer(2 * x)))
    assert_close(kept[0], kept[-1])
    out = Recomputed.apply(layer, 2 * X.clone().requires_grad_())
    kept[-1].retain_grad()
    with pytest.raises(RuleError, match="would get nothing"):
        out.sum().backward()


def test_a_call_that_stores_nothing_leaves_nothing_to_guard():
    gc.disable()
    try:
        out = Recomputed.apply(nn.Linear(3, 3, dtype=X.dtype), 2 * X.clone().requires_grad_())
    finally:
        gc.enable()
    assert not out.grad_fn.primitive.outcome.effects.guarded


@pytest.mark.parametrize("fullgraph", [None, True])
@pytest.mark.parametrize("what", ["input", "output"])
def test_so_is_one_in_a_global(what, fullgraph):
    def forward(x):
        out = x.sin()
        TRACKER.append(x if what == "input" else out)
        return out

    rule = rule_with(forward, partials=lambda x: x.cos())
    apply = compiled(rule.apply) if fullgraph else rule.apply
    out = apply(X.clone().requires_grad_() * 2)
    with pytest.raises(RuleError, match=LOST):
        (out.sum() + TRACKER[-1].sum()).backward()


def test_a_stored_leaf_is_the_callers():
    state, x = types.SimpleNamespace(), X.clone().requires_grad_()
    (storing("input").apply(x, state=state).sum() + state.last.sum()).backward()
    assert_close(x.grad, X.cos() + 1)


@pytest.mark.parametrize("how", ["global", "option", "input", "bare option"])
def test_a_stored_output_is_a_constant_to_the_next_call(how):
    state = types.SimpleNamespace(last=torch.zeros_like(X))

    def step(x, state, start):
        state.last = x.sin() + start
        return state.last

    forward, apply = {
        "global": (lambda x: step(x, state, state.last), lambda x: rule.apply(x)),
        "option": (lambda x, *, s: step(x, s, s.last), lambda x: rule.apply(x, s=state)),
        "input": (lambda x, s: step(x, s, s.last), lambda x: rule.apply(x, state)),
        "bare option": (lambda x, *, start: step(x, state, start), lambda x: rule.apply(x, start=state.last)),
    }[how]
    rule = rule_with(forward, partials=lambda x: (x.cos(), None) if how == "input" else x.cos())
    for count in range(1, 4):
        x = X.clone().requires_grad_()
        out = apply(x)
        assert_close((out, *torch.autograd.grad(out.sum(), x)), (count * X.sin(), X.cos()))


def test_a_derivative_may_differentiate_the_graph_that_forward_stored():
    def forward(x):
        with torch.enable_grad():
            TRACKER.append((x, x.sin()))
        return x.sin()

    rule = rule_with(forward, vjp=lambda grad: torch.autograd.grad(TRACKER[-1][1], TRACKER[-1][0], grad)[0])
    x = X.clone().requires_grad_()
    rule.apply(x * 2).sum().backward()
    assert_close(x.grad, 2 * (2 * X).cos())


def test_a_stored_tensor_makes_no_cycle():
    rule, state = storing("output"), types.SimpleNamespace()
    gc.disable()
    try:
        rule.apply(rule.apply(X.clone().requires_grad_(), state=state), state=state)
        last = weakref.ref(state.last)
        del state
        assert last() is None
    finally:
        gc.enable()


def test_the_features_of_a_frozen_module_are_refused_too():
    network, features = nn.Sequential(nn.Linear(3, 3, dtype=X.dtype), nn.Tanh()).requires_grad_(False), []
    network[0].register_forward_hook(lambda module, args, out: features.append(out))
    out = Recomputed.apply(network, X.clone().requires_grad_())
    with pytest.raises(RuleError, match=LOST):
        (out.sum() + features[0].sum()).backward()


@pytest.mark.parametrize("wait", [torch.Tensor.retain_grad, lambda tensor: tensor.register_hook(print)])
def test_waiting_for_a_stored_tensors_gradient_is_refused(wait):
    router = AsLogits()
    out = Recomputed.apply(router, X)
    wait(router.scores)
    with pytest.raises(RuleError, match="would get nothing"):
        out.sum().backward()


def with_weight(cls, use=lambda aux: 0.01 * aux):
    """A router's loss as a function of its weight, which passes through the rule twice."""

    def loss(weight, x=X, apply=Recomputed.apply):
        TRACKER.clear()
        router = cls()
        del router.weight
        router.weight = weight
        return apply(router, apply(router, x)).sum() + use(router.loss())

    return loss


class FirstInAGlobal(InAGlobal):
    def loss(self):
        return TRACKER[
            0
        ]  # In forward mode the last is the derivative's, which runs the module again at once.


UNDER_TRANSFORMS = [FirstInAGlobal if cls is InAGlobal else cls for cls in ROUTERS]
BATCH = torch.stack([X, 2 * X])
REVERSE = {
    "grad": lambda f: func.grad(f)(X),
    "jacrev": lambda f: func.jacrev(f)(X),
    "torchrules.grad": lambda f: torchrules.grad(f)(X),
    "vmap(grad)": lambda f: func.vmap(func.grad(f), (None, 0))(X, BATCH),
    "grad(vmap)": lambda f: func.grad(lambda w: func.vmap(f, (None, 0))(w, BATCH).sum())(X),
    "backward(vmap)": lambda f: backward(lambda w: func.vmap(f, (None, 0))(w, BATCH)),
    "vmap(grad(vmap))": lambda f: func.vmap(func.grad(lambda w: func.vmap(f, (None, 0))(w, BATCH).sum()))(
        BATCH
    ),
    "hessian": lambda f: func.hessian(f)(X),
    "grad(grad)": lambda f: func.grad(lambda w: func.grad(f)(w).square().sum())(X),
}
FORWARD = {
    "jvp": lambda f: func.jvp(f, (X,), (X,))[1],
    "jacfwd": lambda f: func.jacfwd(f)(X),
    "forward_ad": forward_mode,
}


@pytest.mark.parametrize("mode", REVERSE.values(), ids=REVERSE)
@pytest.mark.parametrize("cls", UNDER_TRANSFORMS)
def test_an_auxiliary_loss_is_refused_under_a_transform(cls, mode):
    with pytest.raises(RuleError, match=LOST):
        mode(with_weight(cls))


@pytest.mark.parametrize("mode", FORWARD.values(), ids=FORWARD)
@pytest.mark.parametrize("cls", UNDER_TRANSFORMS)
def test_in_forward_mode_its_tangent_is_no_number(cls, mode):
    assert mode(with_weight(cls)).isnan().all()


@pytest.mark.parametrize("mode", (REVERSE | FORWARD).values(), ids=REVERSE | FORWARD)
@pytest.mark.parametrize("cls", UNDER_TRANSFORMS)
def test_one_that_is_detached_under_a_transform_has_its_value(cls, mode):
    def scaled(apply):
        def loss(weight, x=X):
            seen = []
            return with_weight(cls, lambda aux: seen.append(aux) or 0)(weight, x, apply) * seen[0].detach()

        return loss

    assert_close(mode(scaled(Recomputed.apply)), mode(scaled(lambda f, x: f(x))))


@pytest.mark.parametrize("what", ["input", "output"])
@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("attributes", [{}, {"unit": "m"}])
def test_a_stored_input_or_output_is_refused_under_a_transform(what, opaque, attributes):
    state, x = types.SimpleNamespace(), X.clone()
    vars(x).update(attributes)
    with pytest.raises(RuleError, match=LOST):
        func.grad(lambda x: (storing(what, opaque).apply(x, state=state) + state.last).sum())(x)
    assert not x.requires_grad and x.numpy().tolist() == X.tolist()


def test_a_pass_that_asks_for_earlier_parameters_is_refused():
    generator, features = nn.Linear(3, 3, dtype=X.dtype), []
    network = nn.Sequential(nn.Linear(3, 3, dtype=X.dtype), nn.Tanh()).requires_grad_(False)
    network[0].register_forward_hook(lambda module, args, out: features.append(out))
    image = generator(X).tanh()
    Recomputed.apply(network, Recomputed.apply(network, image).sin())
    for feature in features:
        with pytest.raises(RuleError, match=LOST):
            torch.autograd.grad(image.sum() + feature.sum(), generator.weight, retain_graph=True)


def test_a_derivative_may_not_lose_what_a_rule_inside_it_stored():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = InAnAttribute()

        def forward(self, x):
            return Recomputed.apply(self.router, x) + self.router.aux

    for rule in (Recomputed, rule_with(lambda f, x: f(x), vjp=by_autograd)):
        with pytest.raises(RuleError):
            rule.apply(Outer(), X).sum().backward()


@pytest.mark.parametrize("mode", REVERSE.values(), ids=REVERSE)
def test_a_stored_constant_belongs_to_its_example_and_troubles_no_later_call(mode):
    def forward(x, *, state):
        state.size = x.detach().norm()
        return x.sin()

    def scaled(apply):
        return lambda weight, x=X: apply(weight * x, state=state).sum() * state.size

    state, rule = types.SimpleNamespace(), rule_with(forward, partials=lambda x: x.cos())
    for each in (mode, mode, backward):
        assert_close(each(scaled(rule.apply)), each(scaled(forward)))


def test_what_one_step_stored_does_not_outlive_the_next_two():
    layer, inputs = nn.Linear(3, 3, dtype=X.dtype), []
    layer.register_forward_hook(lambda module, args, out: vars(module).update(seen=(*args, out)))
    for _ in range(5):
        Recomputed.apply(layer, X.clone().requires_grad_() * 2).sum().backward()
        inputs.append(weakref.ref(layer.seen[0]))
    gc.collect()
    assert [each() for each in inputs[:3]] == [None] * 3


def test_an_output_that_a_hook_stores_is_no_constant_to_the_next_call():
    encoder, decoder, features = nn.Linear(3, 3, dtype=X.dtype), nn.Linear(3, 3, dtype=X.dtype), {}
    encoder.register_forward_hook(lambda module, args, out: features.update(skip=out))
    decoder.register_forward_hook(lambda module, args, out: out + features["skip"])
    with pytest.raises(RuleError, match=LOST):
        Recomputed.apply(decoder, Recomputed.apply(encoder, X)).sum().backward()


def test_a_stored_output_of_a_leaf_with_a_tangent_is_guarded_in_both_directions():
    state = types.SimpleNamespace()
    with forward_ad.dual_level():
        x = forward_ad.make_dual(X.clone(), X).requires_grad_()
        out = storing("output").apply(x, state=state)
        assert_close(forward_ad.unpack_dual(out).tangent, X * X.cos())
        assert forward_ad.unpack_dual(state.last).tangent.isnan().all()
    with pytest.raises(RuleError, match=LOST):
        state.last.sum().backward()


class Features:
    out = None


def recorded(kind, layer):
    """Hook the layer. Returns a function that finds its latest output, by another way than through the layer."""
    space, table, log, latest = Features(), {}, [], None

    def into_a_variable(module, args, out):
        nonlocal latest
        latest = out

    hook, read = {
        "object": (lambda module, args, out: setattr(space, "out", out), lambda: space.out),
        "dict": (lambda module, args, out: table.update(out=out), lambda: table["out"]),
        "list": (lambda module, args, out: log.append(out), lambda: log[-1]),
        "variable": (into_a_variable, lambda: latest),
        "module": (lambda module, args, out: setattr(module, "out", out), lambda: layer.out),
    }[kind]
    layer.register_forward_hook(hook)
    return read


RECORDERS = pytest.mark.parametrize("kind", ["object", "dict", "list", "variable", "module"])


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_transform_does_not_read_an_old_tensor_from_the_original(wrap):
    layer, rule = nn.Linear(3, 1).double(), rule_with(partials=lambda x: x.cos())
    read = recorded("module", layer)
    layer(0 * X)
    for use in (torch.square, rule.apply):
        slope = torchrules.grad(lambda layer, use=use: layer(X).sum() + use(read()).sum())
        with pytest.raises(Exception, match="reads the old tensor from the original"):
            wrap(lambda layer, slope=slope: slope(layer).weight)(layer)


def test_nor_one_that_an_earlier_transform_left():
    layer = nn.Linear(3, 1).double()
    read = recorded("module", layer)
    func.grad(lambda x: layer(x).sum())(X)
    with pytest.raises(RuleError, match="reads the old tensor from the original"):
        torchrules.grad(lambda layer: layer(X).sum() + read().square().sum())(layer)


class Extractor:
    def __init__(self, layer):
        self.layer, self.features, self.handle = layer, [], layer.register_forward_hook(self.hook)

    def hook(self, module, args, out):
        self.features.append(out)


@pytest.mark.parametrize("kind", ["object", "dict", "list", "variable", "cleared", "rebound"])
@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: compiled(f, fullgraph=False)], ids=["eager", "compiled"]
)
def test_a_hook_records_in_the_original_on_every_step(kind, wrap):
    layer = nn.Linear(3, 1).double()
    extractor = Extractor(layer)
    read = (lambda: sum(extractor.features)) if kind in ("cleared", "rebound") else recorded(kind, layer)

    def loss(layer, x):
        if kind == "rebound":
            extractor.features = []
        extractor.features.clear()
        return layer(x).sum() + read().square().sum()

    slope = wrap(torchrules.grad(loss))
    for x in (X, 2 * X, 3 * X):
        assert_close(slope(layer, x).bias, 1 + 2 * nn.functional.linear(x, layer.weight, layer.bias))
    assert extractor.layer is layer and len(extractor.features) == 1


def test_a_tensor_that_a_hook_reads_from_its_owner_gets_its_gradient():
    layer, direction, steering = nn.Linear(3, 1).double(), torch.ones(1).double().requires_grad_(), {}
    vector = steering["vector"] = 3 * direction
    layer.register_forward_hook(lambda module, args, out: out + steering["vector"])
    rule_with(lambda f, x: f(x), vjp=recomputed).apply(layer, X).backward()
    torchrules.grad(lambda layer: layer(X).sum())(layer)
    assert direction.grad == 3 and steering["vector"] is vector


@pytest.mark.parametrize("vjp", [recomputed, by_autograd])
def test_a_derivative_does_not_fill_a_copy_of_a_list_and_read_the_original(vjp):
    layer = nn.Linear(3, 1).double()
    features = Extractor(layer).features

    class WithFeatures(nn.Sequential):
        def forward(self, x):
            TRACKER[0].clear()
            return super().forward(x) + sum(TRACKER[0]) ** 2

    TRACKER[:] = [features]
    with pytest.raises(RuleError, match="may look for it in the original"):
        rule_with(lambda f, x: f(x), vjp=vjp).apply(WithFeatures(layer), X).backward()
    TRACKER.clear()


def test_it_may_read_its_copy_a_clone_or_what_it_stores_again():
    layer = nn.Linear(3, 1).double()
    layer.register_forward_hook(lambda module, args, out: vars(module).update(given=args[0], out=out))
    old = layer(X).detach().clone()
    slope = torchrules.grad(lambda layer: (layer(X) * layer.out * old).sum())
    assert_close(slope(layer).bias, 2 * old * old)


def then_again(f, layer):
    out = f(layer, X)
    f(layer, 3 * X)
    return out


def then_validated(f, layer):
    out = f(layer, X)
    with torch.no_grad():
        layer(3 * X)
    return out


def in_a_checkpoint(f, layer):
    return checkpoint(lambda x: f(layer, x).exp(), X, use_reentrant=False)


@RECORDERS
@pytest.mark.parametrize("run", [then_again, then_validated, in_a_checkpoint])
def test_a_derivative_does_not_take_a_later_runs_features_for_a_constant(kind, run):
    layer = nn.Linear(3, 1).double()
    read = recorded(kind, layer)

    def body(layer, x):
        return layer(x) + read() ** 2

    rule = rule_with(body, vjp=lambda grad, layer, x: torchrules.vjp(body, layer, x)[1](grad))
    with pytest.raises(RuleError):
        run(rule.apply, layer).sum().backward()


def hooked_for_one_call(layer):
    def loss(model):
        with layer.register_forward_hook(lambda module, args, out: 3 * out):
            return model(X).sum()

    return loss


def recorded_by_a_module(layer):
    recorder = type("Recorder", (Extractor, nn.Module), {})
    nn.Module.__init__(recorder := recorder.__new__(recorder))
    recorder.features, recorder.handle = [], layer.register_forward_hook(recorder.hook)
    return lambda model: (recorder.features.clear(), model(X).sum() + sum(recorder.features).square().sum())[
        1
    ]


def added_up_in_a_variable(layer):
    penalty = 0

    def hook(module, args, out):
        nonlocal penalty
        penalty = penalty + out.square().sum()

    def loss(model):
        nonlocal penalty
        penalty = 0
        return model(X).sum() + penalty

    layer.register_forward_hook(hook)
    return loss


def switched_on_for_one_call(layer):
    steering = {"vector": torch.ones(1), "strength": 0.0}
    layer.register_forward_hook(lambda module, args, out: out + steering["strength"] * steering["vector"])

    def loss(model):
        steering["strength"] = 1.0
        steered = model(X).square().sum()
        steering["strength"] = 0.0
        return steered + model(X).sum()

    return loss


def removed_by_its_handle(layer):
    scale = torch.tensor(3.0)

    def hook(module, args, out):
        return out * scale

    def loss(model):
        steered = model(X)
        model.handle.remove()
        plain, model.handle = model(X), model.register_forward_hook(hook)
        return (steered * plain).sum()

    layer.handle = layer.register_forward_hook(hook)
    return loss


@pytest.mark.parametrize(
    "make_loss",
    [
        hooked_for_one_call,
        recorded_by_a_module,
        added_up_in_a_variable,
        switched_on_for_one_call,
        removed_by_its_handle,
    ],
)
@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: compiled(f, fullgraph=False)], ids=["eager", "compiled"]
)
def test_a_transform_follows_what_its_function_does_to_hooks(make_loss, wrap):
    layer = nn.Linear(3, 1).double()
    loss = make_loss(layer)
    slope = wrap(torchrules.grad(loss))
    found = [slope(layer).bias for _ in range(3)]
    assert_close(found, [torch.autograd.grad(loss(layer), layer.bias)[0]] * 3)


def test_a_hook_that_is_left_on_the_copy_is_dropped_and_on_the_original_is_refused():
    layer = nn.Linear(3, 1).double()

    def loss(model, hooked):
        (hooked or model).register_forward_hook(lambda module, args, out: 3 * out)
        return model(X).sum()

    assert [torchrules.grad(lambda model: loss(model, None))(layer).bias for _ in range(2)] == [3, 3]
    with pytest.raises(RuleError, match="leaves a hook"):
        torchrules.grad(lambda model: loss(model, layer))(layer)
    assert_close(layer(X), nn.functional.linear(X, layer.weight, layer.bias))
