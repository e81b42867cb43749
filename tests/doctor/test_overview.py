"""The drawing of the graph, and the gradient sizes beside it."""

import torch
from torch import nn

from tests.doctor.running import examine


def overview_of(layers, cut_before):
    model = nn.Sequential(*layers)
    layers.clear()  # Or the report would name them after this list.

    def train():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(3):
            x = torch.randn(3, 4)
            for number, layer in enumerate(model):
                x = torch.from_numpy(x.detach().numpy()) if number == cut_before else x
                x = layer(x, x, x)[0] if isinstance(layer, nn.MultiheadAttention) else layer(x)
            optimizer.zero_grad()
            x.sin().sum().backward()
            optimizer.step()

    report, _ = examine(train)
    labels = {node.id: node.label for node in report.graph.nodes}
    edges = {(labels[edge.source], labels[edge.target], edge.cut is not None) for edge in report.graph.edges}
    return report, edges


def test_it_draws_the_cut_and_what_that_strands():
    report, edges = overview_of([nn.Linear(4, 4), nn.Linear(4, 1)], 1)
    assert edges == {("model.0", "model.1", True), ("model.1", "loss", False)}
    assert [node.label for node in report.graph.nodes if node.stranded] == ["model.0"]
    sizes = {each.layer: each.sizes for each in report.gradients}
    assert sizes["model.0"] == [None] * 3
    assert all(size > 0 for size in sizes["model.1"])


def test_attention_is_one_layer_in_the_flow():
    _, edges = overview_of([nn.Linear(4, 4), nn.MultiheadAttention(4, 1), nn.Linear(4, 1)], 1)
    assert edges == {("model.0", "model.1", True), ("model.1", "model.2", False), ("model.2", "loss", False)}


def test_the_cut_stays_in_sight_among_very_many_layers():
    _, edges = overview_of([nn.LayerNorm(4) for _ in range(160)], 155)
    assert edges == {
        ("model.0 and 153 more", "model.154", False),
        ("model.154", "model.155", True),
        ("model.155", "model.156 and 3 more", False),
        ("model.156 and 3 more", "loss", False),
    }


def test_the_block_with_the_cut_stays_open_when_the_others_are_folded():
    class Detach(nn.Module):
        def forward(self, x):
            return x.detach()

    blocks = [nn.Sequential(*(nn.LayerNorm(4) for _ in range(4))) for _ in range(40)]
    blocks[30].insert(2, Detach())
    _, edges = overview_of(blocks, None)
    assert {("model.30.1", "model.30.3", True), ("model.3", "model.4", False)} <= edges
