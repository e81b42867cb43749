"""Sample reports. Most are made up, so that the formats are tested apart from the diagnoses."""

import json
from importlib.resources import files

import torch

import torchrules
from torchrules.diagnostics._model import (
    Finding,
    GradientSizes,
    GraphEdge,
    GraphNode,
    Location,
    ModuleGraph,
    Report,
    RuleCounts,
)

JSON_SCHEMA = json.loads(files("torchrules.diagnostics._report").joinpath("schema.json").read_text())
AWKWARD = "<script>alert(1)</script>[red]&amp;\"'{{7*7}}"


def place(source, span, line=10, note="", file="train.py"):
    column = source.index(span) + 1
    return Location(file, line, note, column, line, column + len(span), source)


def finding(**changes):
    cut = place("    samples = wave.detach().cpu().numpy()", "wave.detach()", 10, "the graph is cut here")
    source = "    return torch.from_numpy(magnitude).float()"
    back = place(source, "torch.from_numpy(magnitude)", 12, "the value returns here without it")
    fields = {
        "code": "left-through-numpy",
        "symptom": "grad-none",
        "severity": "error",
        "subjects": ["model.denoiser"],
        "message": "model.denoiser gets no gradient (2 parameters)",
        "hint": "use torch.fft.rfft, or wrap the NumPy code in a Rule",
        "location": cut,
        "related": [back],
        "evidence": ["seen in 6 of 6 backward passes"],
    }
    return Finding(**{**fields, **changes})


def report(*findings, **changes):
    return Report(**{"backward_passes": 6, "findings": list(findings), **changes})


def transformer(layers=12, cut_after=3):
    """A stack of blocks with a rule in each. Nothing up to block `cut_after` gets a gradient."""
    cut = finding().location
    nodes = [GraphNode("model", "model", "module"), GraphNode("embed", "embed", "module", "model", True)]
    edges, gradients, previous = [], [], "embed"
    for layer in range(layers):
        block, lost = f"blocks.{layer}", layer <= cut_after
        nodes.append(GraphNode(block, block, "module", "model"))
        for name in ("norm1", "attention", "norm2", "up", "FakeQuant", "down"):
            kind, inner = "rule" if name == "FakeQuant" else "module", f"{block}.{name}"
            nodes.append(GraphNode(inner, name, kind, block, lost and kind == "module"))
            edges.append(GraphEdge(previous, inner, cut if previous == f"blocks.{cut_after}.down" else None))
            previous = inner
        for earlier in range(layer):  # The residual stream.
            crosses = earlier <= cut_after < layer
            edges.append(GraphEdge(f"blocks.{earlier}.down", f"{block}.norm1", cut if crosses else None))
        sizes = [None if lost else 10.0 ** (-layer / 4 - step / 8) for step in range(6)]
        gradients.append(GradientSizes(block, list(range(1, 7)), sizes))
    nodes.append(GraphNode("loss", "loss", "loss"))
    edges.append(GraphEdge(previous, "loss"))
    rules = [RuleCounts("FakeQuant", 72, 48)]
    return report(finding(), rules=rules, graph=ModuleGraph(nodes, edges), gradients=gradients)


def awkward():
    """Markup in every string."""
    where = place(f"x = {AWKWARD}", AWKWARD, note=AWKWARD, file=f"{AWKWARD}.py")
    nodes = [GraphNode(AWKWARD, "<script>", "parameter", stranded=True), GraphNode("loss", "[red]", "loss")]
    return report(
        finding(subjects=[AWKWARD], message=AWKWARD, hint=AWKWARD, location=where, evidence=[AWKWARD]),
        rules=[RuleCounts(AWKWARD)],
        unseen=[AWKWARD],
        graph=ModuleGraph(nodes, [GraphEdge(AWKWARD, "loss", where)]),
        gradients=[GradientSizes(AWKWARD, [1, 2, 3], [0.5, 0.0, None])],
    )


def broken_step():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model[1](torch.tensor(model[0](torch.ones(2)).tolist())).backward()
    optimizer.step()


def real():
    with torchrules.doctor() as found:
        broken_step()
    assert found.findings
    return found


def with_terms():
    """A probe that is cut off from its trunk, beside the main loss."""
    net = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4) for name in ("trunk", "main", "<i>probe")})
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    with torchrules.doctor() as found:
        for x in torch.randn(3, 8, 4):
            hidden = net["trunk"](x)
            fitted = (net["main"](hidden) - x).square().mean()
            stopped = hidden.detach()
            probed = net["<i>probe"](stopped).abs().mean()
            optimizer.zero_grad()
            (fitted + 0.5 * probed).backward()
            optimizer.step()
    return found
