"""The graphs of past steps stay alive, and pile up.

A tensor holds the whole graph behind it. `total += loss`, `losses.append(loss)` and a running average of activations
each keep one more with every step or evaluated batch, so memory grows until they are dropped.

Keep `loss.item()` or `loss.detach()`.
"""

import ast
import re

from torchrules.diagnostics._analysis import Analysis, Effect, Sign, graph, losses, syntax
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import KeptGraphs, Value
from torchrules.diagnostics._record.stacks import Site, user_sites
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate, places

#: Kept graphs are reported once their number has grown in this many steps in a row.
_ENOUGH_STEPS = 4


def check(analysis: Analysis) -> Faults:
    faults = (
        _fault(site, kept, analysis)
        for site, kept in analysis.run.kept_graphs.items()
        if _keeps_growing(kept)
    )
    found = [fault for fault in faults if fault]
    # A kept graph also keeps what its nodes saved, which no variable holds.
    yield from [fault for fault, is_held in found if is_held] or [fault for fault, _ in found[-1:]]
    yield from _in_evaluation(analysis)


def _in_evaluation(analysis: Analysis) -> Faults:
    """The faults of totals that keep the graph of every evaluated batch."""
    for graph_end in analysis.run.graph_ends.values():
        total = next(reversed(graph_end.latest))
        is_unused = total.scalar and not (total.feeds or total.backprop)
        if is_unused and (parts := losses.repeated_forward_passes(total)):
            adding = next(each for each in graph.connected([total]) if len(graph.tracked_parents(each)) > 1)
            yield Fault(
                Effect.LEAK,
                "a total keeps the graph of every batch alive, and no backward pass uses them",
                "evaluate under torch.no_grad(), or add the .item() of each",
                locate(adding.site, "this keeps one more graph"),
                [locate(parts[0].site, "it is made here")],
                evidence=[
                    f"the graphs of {len(parts)} batches were alive at once, with all their activations"
                ],
                signs=[bool(adding.site and adding.site.inside) and Sign.LIBRARY],
            )


def _keeps_growing(kept: KeptGraphs) -> bool:
    grew, stayed = kept.changes["grew"], kept.changes["stayed"]
    is_bounded = stayed.streak > 0 and stayed.detail >= _ENOUGH_STEPS
    return max(grew.streak, grew.longest) >= _ENOUGH_STEPS and not is_bounded


def _fault(site: Site, kept: KeptGraphs, analysis: Analysis) -> tuple[Fault, bool] | None:
    """The fault of one line's kept graphs, and whether it is known what holds them."""
    values = graph.connected([kept.newest])
    is_freed = kept.backprop is not None and not kept.backprop.retains_graph
    # A graph whose weights have been stepped since cannot be used any more.
    is_outdated = any(
        leaf.steps["applied"].times >= kept.most - 1 for leaf in graph.leaves_behind(kept.newest)
    )
    if kept.changes["shrank"] and not is_freed:
        return None  # It is unrolled over several steps, and then let go.
    link = next((each for each in values if any(_is_a_link(each, parent) for parent in each.parents)), None)
    rule = kept.newest.call.rule if kept.newest.call else None
    is_a_cycle = bool(rule and rule.events["output on ctx"] and not (kept.name or link))
    hint = "keep its .item() or .detach() in its place"
    if link is not None:
        site = link.site or site
        place = locate(site, "this joins each step's graph to those before it")
    elif rule and is_a_cycle:
        hint = "pass an output to ctx.save_for_backward: as an attribute of ctx it makes a reference cycle"
        code = rule.methods["forward"]
        stores = syntax.stores_to(syntax.definition_of(code), rule.events["output on ctx"].detail)
        place = places.inside_rule(
            rule, places.of_node(code.co_filename, stores[0], "this makes the cycle") if stores else None
        )
    else:
        place = _stored_at(kept, analysis) or locate(site, "each of these is kept, with its graph")
    fault = Fault(
        Effect.LEAK,
        "the graph of every step is kept alive" + (f" by {kept.name.partition('[')[0]}" if kept.name else ""),
        hint,
        place,
        [locate(kept.newest.site, "it is made here")],
        evidence=[f"the graphs of {kept.most} steps were alive at once"],
        signs=[
            is_a_cycle and Sign.CYCLE,
            not (kept.backprop or is_outdated) and Sign.STILL_USABLE,
            (site.inside or (rule or site).whose != "user") and not kept.name and Sign.LIBRARY,
        ],
    )
    return fault, bool(kept.name or link or is_a_cycle)


def _is_a_link(value: Value, parent: Value) -> bool:
    """Whether the op takes in a result that itself comes from an earlier step."""
    return (
        graph.is_connected(value, parent)
        and not parent.leaf
        and parent.epoch < value.epoch
        and (parent.generations > 0 or parent.site is value.site)
    )


def _stored_at(kept: KeptGraphs, analysis: Analysis) -> Location | None:
    """The line that stores into the container that keeps the graphs. No op shows it, so the source is read."""
    if kept.name is None:
        return None
    container = kept.name.partition("[")[0].rpartition(".")[2]
    sites = [site for during in analysis.passes for site in user_sites(during.stack)]
    files = dict.fromkeys(site.code.co_filename for site in (kept.newest.site, *sites) if site)
    keys = set(re.findall(r"\['(.*?)'\]", kept.name))
    stores = [
        (file, node)
        for file in files
        for node in syntax.nodes_in(syntax.tree_of(file))
        if _stores_into(node, container)
    ]
    stores.sort(key=lambda store: keys.isdisjoint(_constants_in(store[1])))
    return places.of_node(*stores[0], "this keeps a tensor, and with it its graph") if stores else None


def _constants_in(node: ast.AST) -> set[object]:
    return {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}


def _stores_into(node: ast.AST, container: str) -> bool:
    match node:
        case (
            ast.Call(ast.Attribute(target, "append" | "extend" | "insert" | "add" | "update"))
            | ast.Assign([ast.Subscript(target)])
            | ast.AugAssign(target)
        ):
            return any(syntax.last_name(each) == container for each in ast.walk(target))
    return False


CAUSE = Cause("graph-kept", "graph-leak", "waste", __doc__, check=check)
