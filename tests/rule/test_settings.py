"""A compiled rule follows whatever it reads from outside, however that is stored or spelt."""

import collections
import enum
import functools
import importlib
import os
import sys
import types

import numpy as np
import pytest
import torch
from torch import func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from tests.rule.helpers import UNPROVABLE, X, backward, compiled, rule_with
from torchrules import Rule, RuleError, keep, opaque
from torchrules._rule.reading import packages
from torchrules._rule.reading.reach import through_packages


class Slots:
    __slots__ = ("gain",)


class Computed:
    hidden = 2

    @property
    def gain(self):
        return self.hidden

    def __call__(self):
        return self.hidden

    def __getitem__(self, key):
        return self.hidden

    def __getattr__(self, name):
        if name != "served":
            raise AttributeError(name)
        return self.hidden


#: How the setting is made, read and changed from 2 to 5.
SETTINGS = {
    "global": ("C = 2", "C", "C = 5"),
    "dict": ("C = {'a': {'b': 2}}", "C['a']['b']", "C['a']['b'] = 5"),
    "dict.get": ("C = {}", "C.get('a', 2)", "C['a'] = 5"),
    "long list": ("C = [2.0] * 3000", "C[len(C) - 1]", "C[-1] = 5.0"),
    "deque": ("C = collections.deque([2])", "C[-1]", "C.append(5)"),
    "set": ("C = set()", "(5 if 'on' in C else 2)", "C.add('on')"),
    "array": ("C = np.array([2.0])", "float(C.sum())", "C *= 2.5"),
    "slots": ("C = Slots(); C.gain = 2", "C.gain", "C.gain = 5"),
    "class": ("class C: gain = 2", "C.gain", "C.gain = 5"),
    "shadowed": ("class K: gain = 2\nC = K()", "C.gain", "C.gain = 5"),
    "property": ("C = Computed()", "C.gain", "C.hidden = 5"),
    "call": ("C = Computed()", "C()", "C.hidden = 5"),
    "getitem": ("C = Computed()", "C[0]", "C.hidden = 5"),
    "__getattr__": ("C = Computed()", "C.served", "C.hidden = 5"),
    "getattr": ("C = types.SimpleNamespace()", "getattr(C, 'ga' + 'in', 2)", "C.gain = 5"),
    "alias": ("C = types.SimpleNamespace(gain=2)", "(lambda c: c.gain)(C)", "C.gain = 5"),
    "module": ("C = types.ModuleType('settings'); C.gain = 2", "C.gain", "C.gain = 5"),
    "default": ("def C(gain=2): return gain", "C()", "C.__defaults__ = (5,)"),
    "function attribute": ("def C(): return C.gain\nC.gain = 2", "C()", "C.gain = 5"),
    "partial": ("C = functools.partial(lambda gain: gain, gain=2)", "C()", "C.keywords['gain'] = 5"),
    "environment": ("C = os.environ; C['RULE_GAIN'] = '2'", "int(C['RULE_GAIN'])", "C['RULE_GAIN'] = '5'"),
    "tensor": ("C = torch.tensor(2.0)", "C", "C.data.fill_(5)"),
    "tensor by NumPy": ("C = torch.tensor(2.0)", "C", "C.numpy()[...] = 5"),
    "nested rule": (
        "G = 2\nclass C(Rule):\n def forward(x): return x * G\n def partials(): return G",
        "C.apply(torch.ones(()))",
        "G = 5",
    ),
}


@pytest.fixture
def script(monkeypatch):
    module = types.ModuleType("script_with_settings")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setenv("RULE_GAIN", "")
    libraries = {"collections": collections, "functools": functools, "os": os, "types": types, "np": np}
    vars(module).update(libraries, torch=torch, Rule=Rule, Slots=Slots, Computed=Computed)
    return vars(module)


@pytest.mark.parametrize("case", SETTINGS)
def test_a_changed_setting_is_followed_without_a_graph_break(case, script):
    make, read, change = SETTINGS[case]
    exec(make, script)
    exec(
        f"class R(Rule):\n def forward(x): return x * {read}\n def vjp(grad): return 3 * grad * {read}",
        script,
    )
    f = compiled(script["R"].apply)
    for gain in (2, 5):
        assert_close((f(X), backward(f)), (gain * X, torch.full_like(X, 3 * gain)))
        exec(change if gain == 2 else "", script)


@pytest.mark.parametrize("read", ["C['gain']", "C.get('gain')", "UNPROVABLE(C)['gain']"])
def test_unrelated_changes_do_not_recompile(read, script):
    script.update(C={"gain": 2, "step": 0}, step=0, UNPROVABLE=UNPROVABLE)
    exec(f"class R(Rule):\n def forward(x): return torch.sin(x)\n def partials(): return {read}", script)
    backward(script["R"].apply)
    f = compiled(script["R"].apply, counter := CompileCounterWithBackend("aot_eager"))
    for step in range(4):
        script["step"] = script["C"]["step"] = step
        assert backward(f)[0] == 2
    assert counter.frame_count == 1


def test_a_setting_that_changes_every_step_stops_recompiling():
    settings = types.SimpleNamespace(gain=0.0)
    rule = rule_with(partials=lambda: settings.gain)
    f = compiled(rule.apply, counter := CompileCounterWithBackend("aot_eager"))
    for settings.gain in range(1, 20):
        assert backward(f)[0] == settings.gain
    assert counter.frame_count == 5


def test_plain_settings_leave_the_rule_fused():
    settings, targets = {"gain": types.SimpleNamespace(value=2.0)}, []

    def record(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    rule = rule_with(partials=lambda x: settings["gain"].value * x.cos())
    assert_close(backward(compiled(rule.apply, aot_autograd(fw_compiler=record))), 2 * X.cos())
    assert "aten.cos.default" in targets and not [target for target in targets if "torchrules" in target]


GAIN = 2


@pytest.mark.parametrize("where", ["attribute", "item", "global", "tensor"])
def test_a_setting_that_the_compiled_function_itself_changes(where):
    space, table, tensor = Computed(), {"gain": 2}, torch.tensor(2.0)
    read = {"attribute": lambda: space.gain, "item": lambda: table["gain"], "global": lambda: GAIN}
    read = read.get(where, lambda: tensor)
    rule = rule_with(lambda x: x * read(), partials=lambda: read())

    def f(x):
        global GAIN
        space.hidden = table["gain"] = GAIN = 5
        tensor.fill_(5)
        return rule.apply(x)

    globals()["GAIN"] = 2
    with pytest.raises(RuleError, match="has changed"):
        compiled(f)(X)
    assert_close(compiled(f, fullgraph=False)(X), 5 * X)


def test_a_setting_that_decides_the_shape():
    settings = Computed()
    rule = rule_with(lambda x: x[: settings.gain] * 1, vjp=lambda grad, x: x * 0 + len(grad))
    f = compiled(rule.apply)
    assert backward(f)[0] == 2
    settings.hidden = 3
    assert backward(f)[0] == 3


def test_a_kept_setting_is_the_one_that_forward_read():
    settings = Computed()
    f = compiled(rule_with(lambda x: keep(x * 1, k=settings.gain), partials=lambda k: k).apply)
    x = X.clone().requires_grad_()
    first = f(x)
    settings.hidden = 5
    assert torch.autograd.grad((first + 10 * f(x)).sum(), x)[0][0] == 52


def test_tracing_leaves_nothing_in_a_cache_or_a_counter():
    calls = []

    @functools.cache
    def table(size):
        return torch.arange(size, dtype=X.dtype)

    def forward(x):
        calls.append("forward")
        return x * table(len(x))

    rule = rule_with(forward, vjp=lambda grad: calls.append("vjp") or grad * table(len(grad)))
    for fullgraph in (True, False):
        calls.clear()
        f = compiled(rule.apply, fullgraph=fullgraph)
        assert [backward(f).tolist() for _ in range(2)] == [[0, 1, 2]] * 2
        assert calls == ["forward", "vjp"] * 2


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_rule_that_runs_as_python_can_be_transformed_when_compiled(backend):
    rule = rule_with(lambda x: UNPROVABLE(x.sin()), partials=lambda x: UNPROVABLE(2 * x.cos()))
    total = lambda x: rule.apply(x).sum()  # noqa: E731
    everything = compiled(
        lambda x: (
            func.vmap(func.grad(rule.apply))(x),
            func.hessian(total)(x).diagonal(),
            func.grad(total)(x),
        ),
        backend,
    )
    assert_close(everything(X), (2 * X.cos(), -2 * X.sin(), 2 * X.cos()))
    assert_close(backward(lambda x: everything(x)[2]), -2 * X.sin())


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_python_residuals_reach_a_compiled_derivative(backend):
    rule = rule_with(
        opaque(lambda x: keep(x.sin(), c=np.cos(x.numpy()))),
        output_like=lambda x: keep(torch.empty_like(x), c=None),
        vjp=opaque(lambda grad, c: grad * torch.as_tensor(c)),
    )
    assert_close(backward(compiled(rule.apply, backend)), X.cos())
    assert_close(compiled(func.vmap(func.grad(rule.apply)), backend)(X), X.cos())


def test_a_closure_keeps_its_attributes_when_compiled():
    weight = torch.tensor(3.0)
    scaled = lambda x: x * weight  # noqa: E731
    rule = rule_with(lambda x, f: f(x) * getattr(f, "gain", 1), vjp=lambda grad: (grad, 0))
    f = compiled(lambda x: rule.apply(x, scaled), fullgraph=False)
    assert_close(f(X), 3 * X)
    scaled.gain = 2
    assert_close(f(X), 6 * X)


class Gain(float):
    pass


def member_with_property():
    table = {"gain": 2.0}
    kind = enum.Enum("Kind", "A")
    kind.gain = property(lambda self: table["gain"])
    return kind.A, lambda gain: table.update(gain=gain)


def holding(value, owner=None):
    owner = value if owner is None else owner
    owner.gain = 2.0
    return value, lambda gain: setattr(owner, "gain", gain)


@pytest.mark.parametrize("as_option", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: holding(enum.Enum("Kind", "A").A),
        lambda: holding(enum.IntEnum("Kind", "A").A),
        lambda: holding(Gain(1)),
        lambda: holding(type("Name", (str,), {})("a")),
        lambda: holding(number := type("Count", (int,), {"__slots__": ()})(1), type(number)),
        member_with_property,
    ],
)
def test_an_attribute_of_a_value_that_looks_constant_is_followed(make, as_option):
    value, change = make()
    if as_option:
        rule = rule_with(lambda x, *, k: x * k.gain, partials=lambda k: k.gain)
    else:
        rule = rule_with(lambda x, *, k: x * value.gain, partials=lambda: value.gain)
    option = value if as_option else None
    f = compiled(lambda x: rule.apply(x, k=option), fullgraph=False)
    for gain in (2.0, 3.0, 5.0):
        change(gain)
        assert_close((f(X), backward(f)), (X * gain, torch.full_like(X, gain)))


class Config(dict):
    pass


@pytest.mark.parametrize("way", ["argument", "closure", "attribute"])
def test_an_empty_dict_that_gains_an_attribute_recompiles_once(way):
    rule = rule_with(
        lambda x, *, config: x * getattr(config, "gain", 1),
        partials=lambda config: getattr(config, "gain", 1),
    )
    config, module = Config(), torch.nn.Module()
    module.config = config
    f = {
        "argument": lambda x, given: rule.apply(x, config=given),
        "closure": lambda x, _: rule.apply(x, config=config),
        "attribute": lambda x, _: rule.apply(x, config=module.config),
    }[way]
    step = compiled(f)
    for gain in (1, 3):
        for stance in ("default", "fail_on_recompile"):
            with torch.compiler.set_stance(stance):
                assert backward(lambda x: step(x, config)).tolist() == [gain] * 3
        config.gain = 3


def test_compiling_reads_the_package_of_a_module_and_not_that_packages_own(tmp_path, monkeypatch):
    """Those lead to most of what is installed, which takes minutes."""
    monkeypatch.setattr(packages, "_INSTALLED", (*packages._INSTALLED, str(tmp_path)))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "far.py").write_text("NOTES = []\ndef note(x):\n    return NOTES\n")
    (tmp_path / "near.py").write_text(
        "import sys, far\nLOG = []\ndef layer(x):\n    return LOG, far.note(x), sys.modules[x]\n"
    )
    for name in ("far", "near"):
        monkeypatch.setitem(sys.modules, name, importlib.import_module(name))
    reach = through_packages([sys.modules["near"].layer], frozenset())
    found = {id(place.holder) for place, _ in reach.contents}
    assert id(sys.modules["near"].LOG) in found
    assert id(sys.modules["far"].NOTES) not in found


def test_a_cell_that_compiled_code_makes_is_no_global_of_the_script():
    script = types.ModuleType("__main__")
    source = """if True:
        import torchrules

        GAIN = 2.0

        class Scaled(torchrules.Rule):
            def forward(x):
                return x * globals()["GAIN"]

            def partials():
                return globals()["GAIN"]

        def model(x):
            gain = 3.0
            return (lambda: gain * Scaled.apply(x))()
    """
    exec(source, vars(script))
    torch.compiler.reset()
    model = torch.compile(script.model, backend="aot_eager", fullgraph=True)
    assert_close(backward(model), torch.full_like(X, 6))
