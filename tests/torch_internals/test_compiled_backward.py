import torch

from tests.plugin.rules import Classic
from torchrules._torch.autograd_graph import runs_compiled_graph


def test_only_a_compiled_graphs_node_is_recognised():
    out = torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(2, requires_grad=True))
    assert runs_compiled_graph(out.grad_fn._forward_cls)
    assert not runs_compiled_graph(Classic)
