import torch

from torchrules._torch.effects import define_effect, define_factor
from torchrules._torch.whole_functions import is_allowed_in_graph


def test_an_effect_runs_each_time_though_nothing_uses_it():
    runs = []
    effect = define_effect("effect_under_test", "int mark", runs.append)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def twice(x):
        effect(torch.empty(0), 7)
        effect(torch.empty(0), 7)
        return x + 1

    for _ in range(2):
        twice(torch.ones(1, requires_grad=True))
    assert runs == [7] * 4


def test_a_factor_runs_once_for_a_whole_batch():
    runs = []
    factor = define_factor("factor_under_test", "int mark", runs.append)
    same = torch.compile(torch.vmap(lambda x: x * factor(x, 7)), backend="aot_eager", fullgraph=True)
    x = torch.randn(3, dtype=torch.half)
    assert same(x).dtype == x.dtype and torch.equal(same(x), x)
    assert runs == [7] * 2


def test_allow_in_graph_is_recognised():
    class Marked(torch.autograd.Function):
        pass

    assert not is_allowed_in_graph(Marked)
    torch.compiler.allow_in_graph(Marked)
    assert is_allowed_in_graph(Marked)
