"""Which graphs a step builds and leaves unused, and which outlive it."""

import sys
from dataclasses import dataclass

from torchrules.diagnostics._collections import group_by, reached_from
from torchrules.diagnostics._record.facts import Backprop, GraphEnd, KeptGraphs, Pass, RunFacts, Value
from torchrules.diagnostics._record.sites import frames_from
from torchrules.diagnostics._record.tracing.provenance import Provenance
from torchrules.diagnostics._record.variables import variable_name

_MOST_SITES = 500
_MOST_LATEST = 16
#: Once the kept graphs have grown this often, the variable that holds them is searched for.
_WORTH_A_NAME = 3


@dataclass(eq=False)
class Lifetimes:
    _run: RunFacts
    _values: Provenance
    #: How many steps the optimizers had taken at the last look.
    _steps: int = -1

    def note_graph_ends(self, during: Pass) -> None:
        """Before a traced pass, note the user's values with a graph that nothing went on to use."""
        unused = (
            each for each in self._values.recent if not (each.feeds or each.leaf or each in during.roots)
        )
        graph_ends = [(value.site, value) for value in unused if value.site and value.site.whose == "user"]
        alive = {value for _, value in self._values.alive()} if graph_ends else ()
        for site, value in graph_ends:
            if site in self._run.graph_ends or len(self._run.graph_ends) < _MOST_SITES:
                graph_end = self._run.graph_ends.setdefault(site, GraphEnd())
                graph_end.epochs += graph_end.epoch != value.epoch
                graph_end.epoch = value.epoch
                graph_end.was_read = graph_end.is_read
                graph_end.latest[value] = value not in alive
                if len(graph_end.latest) > _MOST_LATEST:
                    del graph_end.latest[next(iter(graph_end.latest))]

    def note_kept_graphs(self) -> bool:
        """After a traced pass, count the steps whose graphs each line keeps alive. Return whether a new line does."""
        run = self._run
        steps = sum(optimizer.steps for optimizer in run.optimizers)
        if run.optimizers and steps == self._steps:
            return False
        self._steps = steps
        by_site = group_by(self._values.alive(), lambda pair: pair[1].site)
        has_begun = False
        for site, held in by_site.items():
            if site is None:
                continue
            values = sorted((value for _, value in held), key=lambda value: value.serial)
            count = max(len({value.epoch for value in values}), *(value.generations + 1 for value in values))
            kept = run.kept_graphs.get(site)
            if kept is None and count > 1 and len(run.kept_graphs) < _MOST_SITES:
                kept = run.kept_graphs[site] = KeptGraphs(values[-1], 1)
                has_begun = True
            elif kept is None or kept.newest is values[-1]:
                continue
            kept.changes.add(
                "grew" if count > kept.steps else "shrank" if count < kept.steps else "stayed", detail=count
            )
            kept.newest, kept.steps, kept.most = values[-1], count, max(kept.most, count)
            if kept.changes["grew"].times == _WORTH_A_NAME and kept.changes["grew"].streak:
                oldest = [tensor for tensor, value in held if value is values[0]]
                kept.name = variable_name(oldest, reversed(frames_from(sys._getframe())))
                kept.backprop = _backprop_behind(values[0])
        return has_begun


def _backprop_behind(value: Value) -> Backprop | None:
    """The nearest pass that has been through some of this value's graph."""
    behind = reached_from(
        [value], lambda each: () if each.backprop else (p for p in each.parents if p.tracked and not p.leaf)
    )
    return next((each.backprop for each in behind if each.backprop), None)
