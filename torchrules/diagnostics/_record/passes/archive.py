"""Chooses the checked passes that stay in the record: the first and the latest of each kind."""

from torchrules.diagnostics._record.facts import Pass, RunFacts
from torchrules.diagnostics._record.passes.graph import BackwardGraph
from torchrules.diagnostics._record.tracing.provenance import Provenance

#: Traced passes of this many kinds stay in the record.
MOST_KINDS = 24


class Archive:
    def __init__(self, run: RunFacts, values: Provenance) -> None:
        self._run = run
        self._values = values
        self._kinds: dict[object, list[Pass]] = {}

    def add_traced(self, record: Pass, graph: BackwardGraph | None) -> None:
        run = self._run
        run.traced_passes += 1
        record.previous = next((each.index for each in reversed(run.passes) if each.stack == record.stack), 0)
        size = 0 if graph is None else len(graph.nodes)
        # A pass whose values go back to the start of the run must not be replaced by one whose values do not.
        is_whole = self._values.generation == 0
        kind = record.stack, size, len(record.received), record.failed, self._values.made, is_whole
        kept = self._kinds.pop(kind, [])
        if len(kept) == 2:
            self._drop([kept.pop()])
        self._kinds[kind] = [*kept, record]
        run.passes.append(record)
        if len(self._kinds) > MOST_KINDS:
            self._drop(self._kinds.pop(list(self._kinds)[MOST_KINDS // 2]))
        if graph is not None and not kept and (size in run.node_sites or len(run.node_sites) < MOST_KINDS):
            makers = graph.makers(self._values)
            run.node_sites[size] = [maker.site if maker and not maker.leaf else None for maker in makers]

    def add_failed(self, record: Pass) -> None:
        """Keep a failed pass that was not traced."""
        self._run.passes.append(record)
        del self._run.passes[2 * MOST_KINDS : -2 * MOST_KINDS]

    def _drop(self, records: list[Pass]) -> None:
        # A long series of failed passes may have pushed these out already.
        self._run.passes[:] = [each for each in self._run.passes if each not in records]
