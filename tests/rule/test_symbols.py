"""Numbers that a tracer makes symbolic keep their values in a rule's arguments and output."""

import collections
import dataclasses
import enum
import io
import numbers
import types

import numpy as np
import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.testing import assert_close

import torchrules
from tests.rule.helpers import X, backward, compiled, exported, rule_with
from tests.rule.test_export import Model
from torchrules import Rule, RuleError, keep, opaque

Count = collections.namedtuple("Count", "n")
#: How a size is packed, and how it is found again.
PACKINGS = {
    "int": (lambda n: n, lambda n: n),
    "tuple": (lambda n: (1, n), lambda each: each[1]),
    "size": (lambda n: torch.Size([n, 2]), lambda size: size[0] if type(size) is torch.Size else None),
    "list": (lambda n: [n], lambda each: each[0]),
    "dict": (lambda n: {"shape": torch.Size([n])}, lambda each: each["shape"][0]),
    "record": (Count, lambda each: each.n),
    "slice": (lambda n: slice(0, n), lambda each: each.stop),
}
OUTPUTS = {
    **PACKINGS,
    "float": (lambda n: n / 2, lambda half: 2 * half),
    "bool": (lambda n: n > 3, lambda is_long: 5 if is_long else 2),
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("packing", OUTPUTS)
def test_a_size_in_a_compiled_output(packing, backend):
    pack, unpack = OUTPUTS[packing]
    rule = rule_with(lambda x: (x.square().sum(), pack(x.shape[0])), vjp=lambda grad, x: grad[0] * 2 * x)

    def mean(x):
        total, count = rule.apply(x)
        return total / unpack(count)

    counter = CompileCounterWithBackend(backend)
    run = compiled(mean, counter)
    for size in (2, 4, 5, 6):
        assert_close(backward(run, torch.ones(size)), backward(mean, torch.ones(size)))
    assert counter.frame_count == 2 or packing == "slice"


def test_an_option_that_is_returned():
    rule = rule_with(lambda x, *, scale: (x * scale, scale), vjp=lambda grad, scale: grad[0] * scale)
    run = compiled(lambda x, scale: torch.div(*rule.apply(x, scale=scale)))
    for scale in (2.0, 3.0, 4.0):
        assert_close(backward(lambda x, scale=scale: run(x, scale), torch.ones(2)), torch.ones(2))


def test_a_size_that_is_returned_under_a_compiled_transform():
    rule = rule_with(lambda x: (2 * x, x.shape[0]), vjp=lambda grad: 2 * grad[0])
    run = compiled(func.vmap(lambda x: torch.div(*rule.apply(x))), dynamic=True)
    assert_close(run(torch.ones(2, 4)), torch.full((2, 4), 0.5))


@dataclasses.dataclass
class Settings:
    packing: str
    packed: object


class Mean(Rule):
    @staticmethod
    def forward(x, *, settings):
        return x.sum() / PACKINGS[settings.packing][1](settings.packed)

    @staticmethod
    def vjp(grad, x, settings):
        return grad.expand_as(x) / PACKINGS[settings.packing][1](settings.packed)


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_size_in_an_exported_structure(packing):
    model = Model(lambda x: Mean.apply(x, settings=Settings(packing, PACKINGS[packing][0](x.shape[0]))))
    program = torch.export.export(model, (torch.ones(3),), dynamic_shapes=(({0: Dim.AUTO},),))
    torch.export.save(program, file := io.BytesIO())
    for each in (program, torch.export.load(file)):
        assert_close(backward(each.module(), torch.ones(5)), torch.full((5,), 0.2))
    assert program.run_decompositions(torchrules.decompositions()).module()(torch.ones(5)) == 1


def test_a_number_that_output_like_only_guessed():
    rule = rule_with(
        opaque(lambda x: (2 * x, int(x.sum()))),
        output_like=lambda x: (torch.empty_like(x), 2),
        vjp=lambda grad: 2 * grad[0],
    )
    run = torch.export.export(Model(lambda x: torch.mul(*rule.apply(x))), (torch.ones(2),)).module()
    assert run(torch.ones(2)).tolist() == [4, 4]
    with pytest.raises(RuleError, match="returned the number 6"):
        run(torch.full((2,), 3.0))


def test_a_setting_that_an_exported_model_changes_around_the_call():
    settings = {"gain": 1.0}
    rule = rule_with(lambda x: keep(x * settings["gain"], gain=settings["gain"]), partials=lambda gain: gain)

    def scoped(x):
        settings["gain"] = 3.0
        out = rule.apply(x)
        settings["gain"] = 1.0
        return out

    with pytest.raises(RuleError, match="reads `gain`, which this model changes"):
        torch.export.export(Model(scoped), (torch.ones(2),))


def test_an_opaque_result_that_overflows_the_predicted_dtype():
    rule = rule_with(opaque(lambda x: torch.as_tensor(np.exp(x.double().numpy()))), partials=lambda out: out)
    run = compiled(lambda x: rule.apply(x).log())
    assert_close(run(torch.ones(2)), torch.ones(2))
    with pytest.raises(RuleError, match=r"overflows the torch\.float32"):
        run(torch.full((2,), 100.0))


NUMBERS = {
    "padding": lambda n: -n % 4,
    "inverse": lambda n: 1 / n,
    "root": lambda n: n**-0.5,
    "in a dict": lambda n: {"n": n // 2},
}


@pytest.mark.parametrize("tracer", ["compile", "export"])
@pytest.mark.parametrize("mark", [lambda f: f, opaque], ids=["plain", "opaque"])
@pytest.mark.parametrize("number", NUMBERS)
def test_a_number_that_is_worked_out_from_a_size(number, mark, tracer):
    work_out = NUMBERS[number]
    rule = rule_with(
        mark(lambda x: (2 * x, work_out(x.shape[0]))),
        output_like=lambda x: (torch.empty_like(x), work_out(x.shape[0])),
        vjp=lambda grad: 2 * grad[0],
    )

    def f(x):
        out, factor = rule.apply(x)
        return out * (factor["n"] if type(factor) is dict else factor)

    dynamic = (({0: Dim.AUTO},),)
    if tracer == "compile":
        run = compiled(f, dynamic=True)
    else:
        run = torch.export.export(Model(f), (torch.ones(5),), dynamic_shapes=dynamic).module()
    for size in (5, 7):
        assert_close(backward(run, torch.ones(size)), backward(f, torch.ones(size)))


def test_an_exported_size_that_is_worked_out_from_one_that_depends_on_values():
    def forward(x):
        kept = x[x > 0]
        return torch.cat((kept[:1], 2 * kept[1:], kept))

    rule = rule_with(forward, vjp=lambda grad, x: torch.func.vjp(forward, x)[1](grad)[0])
    program = exported(rule.apply).module()
    for x in (X, X.abs()):
        assert_close(program(x), forward(x))
        assert_close(backward(program, x), backward(forward, x))


def by_pattern(n):
    match n:
        case int():
            return 2 * n
    return 0


def by_assertion(n):
    assert isinstance(n, (int, float))
    return 2 * n


class Bits(enum.IntEnum):
    FOUR = 4


#: Each would tell a symbolic number from a plain one.
TELLING = {
    "isinstance": lambda n: 2 * n if isinstance(n, int) else 0,
    "isinstance of float": lambda n: n / 2 if isinstance(n / 2, float) else 0,
    "assertion": by_assertion,
    "abstract class": lambda n: 2 * n if isinstance(n, numbers.Integral) else 0,
    "type": lambda n: 2 * n if type(n) is int else 0,
    "pattern": by_pattern,
    "text": lambda n: 7 if f"int{n}" == "int4" else n,
    "formatted text": lambda n: 7 if f"{n:02d}" == "04" else n,
    "text of a tuple": lambda n: 7 if f"{(n, 1)}" == "(4, 1)" else n,
    "enum": lambda n: 7 if n == Bits.FOUR else n,
    "enum first": lambda n: 7 if n in (Bits.FOUR,) else n,
    "flag": lambda n: 7 if (n > 3) is True else n,
    "flag as a key": lambda n: {True: 7, False: 2}[n > 4],
    "key": lambda n: {3: 1, 4: 7, 5: 2}[n],
    "divmod": lambda n: sum(divmod(n, 2)),
    "method": lambda n: n.bit_count(),
}


@pytest.mark.parametrize("source", ["option", "size", "residual"])
@pytest.mark.parametrize("way", TELLING)
def test_a_number_that_turns_dynamic_is_still_a_number(way, source):
    factor = TELLING[way]
    rule = {
        "option": rule_with(lambda x, *, n: x * factor(n), partials=lambda n: factor(n)),
        "size": rule_with(lambda x, *, n: x * factor(len(x)), partials=lambda x: factor(x.shape[0])),
        "residual": rule_with(
            lambda x, *, n: keep(x * factor(n), size=x.shape[0]), partials=lambda size: factor(size)
        ),
    }[source]
    run = compiled(lambda x, n: rule.apply(x, n=n), fullgraph=False)
    for n in (3, 4, 5):
        out = run(x := torch.ones(n, requires_grad=True), n)
        assert out.tolist() == torch.autograd.grad(out.sum(), x)[0].tolist() == [factor(n)] * n
    assert isinstance(isinstance, types.BuiltinFunctionType)


def test_asking_for_its_type_ties_no_graph_to_a_number():
    rule = rule_with(lambda x, *, n: x * by_assertion(n), partials=lambda n: by_assertion(n))
    run = compiled(lambda x, n: rule.apply(x, n=n), counter := CompileCounterWithBackend("aot_eager"))
    assert [run(torch.ones(()), n).item() for n in (3, 4, 5, 6)] == [6, 8, 10, 12]
    assert counter.frame_count == 2


@pytest.mark.parametrize("way", ["isinstance", "abstract class", "enum", "flag"])
def test_it_is_a_number_in_a_deployed_program_too(way):
    factor = TELLING[way]
    rule = rule_with(lambda x: x * factor(x.shape[0]), partials=lambda: 1)
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: rule.apply(x)})()
    program = torch.export.export(model, (x := torch.ones(4),), dynamic_shapes=({0: Dim.AUTO},))
    assert program.run_decompositions(torchrules.decompositions()).module()(x).tolist() == [factor(4)] * 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_shape_that_is_passed_is_still_a_size(dynamic):
    rule = rule_with(lambda x, *, shape: x / shape.numel(), partials=lambda shape: 1 / shape.numel())
    run = compiled(lambda x: rule.apply(x, shape=x.shape), dynamic=dynamic)
    for n in (2, 4):
        assert backward(run, torch.ones(n)).tolist() == [1 / n] * n


def test_a_compiled_method_finds_the_offset_of_each_view():
    rule = rule_with(lambda x: 2 * x.as_strided(x.shape, x.stride(), x.storage_offset()), partials=lambda: 2)
    run, base = compiled(rule.apply), torch.arange(9.0)
    assert [run(base[at : at + 2]).tolist() for at in (0, 1, 3)] == [[0, 2], [2, 4], [6, 8]]


def require(condition, message):
    if not condition:
        raise ValueError(message)


def checked_size(x):
    require(x.dim() == 1, f"expected a vector, not {tuple(x.shape)}")
    return x * (x.shape[0] % 4 == 0)


def test_neither_a_message_nor_a_comparison_ties_a_graph_to_a_size():
    rule = rule_with(checked_size, vjp=lambda grad: checked_size(grad))
    run = compiled(rule.apply, counter := CompileCounterWithBackend("aot_eager"), dynamic=True)
    model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: rule.apply(x)})()
    program = torch.export.export(model, (torch.ones(5),), dynamic_shapes=({0: Dim("size", min=2)},)).module()
    for n in (3, 4, 5, 8):
        for each in (run, program):
            assert backward(each, torch.ones(n)).tolist() == [n % 4 == 0] * n
    assert counter.frame_count == 1


def test_text_is_right_in_a_rule_that_only_a_derivative_applies():
    inner = rule_with(lambda x: x * TELLING["text"](x.shape[0]), partials=lambda: 1)
    run = compiled(rule_with(lambda x: x * 1, vjp=lambda grad: inner.apply(grad)).apply, dynamic=True)
    assert [backward(run, torch.ones(n))[0].item() for n in (3, 4)] == [3, 7]
