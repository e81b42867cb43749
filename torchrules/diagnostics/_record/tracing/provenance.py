"""The value that each live tensor holds, that made each graph node, or that left for Python or NumPy."""

import bisect
import collections
import sys
import threading
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

import torch

from torchrules._torch.autograd_graph import free_without_recursion, leaf_of, node_number
from torchrules._torch.eager import version, view_base
from torchrules._torch.probes import memory_of, unbatched
from torchrules.diagnostics._record.facts import (
    GradSwitch,
    InputSample,
    LeafFacts,
    ModuleFacts,
    RuleCall,
    RunFacts,
    Value,
    Write,
)
from torchrules.diagnostics._record.inventory.leaves import Leaves
from torchrules.diagnostics._record.sites import (
    KnownCaller,
    frames_from,
    nearest_user_site,
    stack_from,
    whose_file,
)
from torchrules.diagnostics._record.stacks import Site, Stack
from torchrules.diagnostics._record.tracing.operands import is_scalar
from torchrules.diagnostics._record.variables import assignment_of
from torchrules.diagnostics._record.weak_table import WeakTable

#: How many nodes that no traced op made are looked through between two backward passes.
MOST_UNSEEN_NODES = 5_000
_MOST_WRITES = _MOST_SEARCHES = 64
_MOST_ESCAPES = 4096


class ThreadContext(threading.local):
    """The module, rule and grad mode that this thread is inside."""

    module: ModuleFacts | None = None
    #: What called that module.
    caller: KnownCaller | None = None
    #: The Function whose `forward` is running.
    call: RuleCall | None = None
    #: How many `apply`s are running, traced or not.
    applying = 0
    grad_off: GradSwitch | None = None
    #: The number of the first graph node after this thread's last backward pass.
    first_node = 0
    #: That pass has ended, and the session has not been told yet.
    has_finished = False

    def __init__(self) -> None:
        #: Nodes are numbered by thread, so each op made one range of this thread's numbers.
        self.timeline: tuple[list[int], list[tuple[int, Value]]] = ([], [])
        self.generation = 0
        #: What is to be called once the op that is running has returned.
        self.after_op: list[Callable[[], None]] = []


class Provenance:
    """Finds the `Value` of a tensor or of a graph node, and makes new ones."""

    def __init__(self, run: RunFacts, leaves: Leaves) -> None:
        self.here = ThreadContext()
        self.escapes = Escapes(self)
        #: Values made since the last backward pass.
        self.made = 0
        #: Those of them that autograd follows, or that come from a `.grad`.
        self.recent: list[Value] = []
        #: The latest writes in place to each piece of memory.
        self.writes: WeakTable[collections.deque[Write]] = WeakTable()
        self.has_hidden_writes = False
        #: The results of `.data`.
        self._data: WeakTable[bool] = WeakTable()
        self._run = run
        self._leaves = leaves
        self._values: WeakTable[Value] = WeakTable()
        #: For `.data` and `.detach()`, the leaf that shares the memory.
        self._aliases: WeakTable[Value] = WeakTable()
        #: How often all histories have been dropped.
        self.generation = 0
        self._unseen_nodes = self._searches = 0
        #: The threads that have made nodes. Their numbers collide, so with several threads nodes are labelled.
        self._threads: set[int] = set()
        self._label, self._has_labels = object(), False

    def new(self, op: str, site: Site | None, parents: tuple[Value, ...], tracked: bool) -> Value:
        """Make a value, which inherits from its parents whether it is live or scaled."""
        serial, epoch = next(self._leaves.clock), self._run.backward_passes
        value = Value(op, site, parents, tracked, tracked, serial, epoch, self.here.module)
        for parent in parents:
            parent.used = True
            value.live = value.live or parent.live
            value.scaled = value.scaled or (parent.scaled and parent.tracked)
            if tracked and parent.tracked:
                parent.feeds = True
                if (parent.generations or parent.epoch < epoch) and not parent.leaf:
                    value.generations = max(value.generations, parent.generations + (parent.epoch < epoch))
        self.made += 1
        if tracked:
            self.recent.append(value)
        return value

    def new_leaf(
        self, tensor: torch.Tensor, op: str, site: Site | None, parents: tuple[Value, ...], stack: Stack
    ) -> Value:
        """Make the value of a leaf, and assign it to the leaf's tensor."""
        value = self.new(op, site, parents, tensor.requires_grad)
        value.leaf, value.generations = self._leaves.of(tensor, stack), 0
        value.stack, value.hook = stack, value.leaf.events["hooked"].site
        value.scalar = value.leaf.shape in ((), (1,))
        self._values.set(tensor, value)
        return value

    def alive(self) -> list[tuple[torch.Tensor, Value]]:
        """The tensors that still exist and have a graph, each with its value."""
        return [pair for pair in self._values.items() if pair[1].tracked and not pair[1].leaf]

    def note_data(self, alias: torch.Tensor) -> None:
        self._data.set(alias, True)

    def note_write(
        self, op: str, target: torch.Tensor, caller: FrameType, before: InputSample | None = None
    ) -> None:
        """Log an op's write to the memory of `target`; or with `before`, one that a Function may have made unseen."""
        memory = memory_of(target)
        if memory is not None:
            log = self.writes.get(memory) or collections.deque(maxlen=_MOST_WRITES)
            is_hidden = op != "data=" and any(self._data.get(each) for each in (target, view_base(target)))
            is_hidden &= whose_file(caller.f_code.co_filename) != "torch"  # `gradcheck` puts the values back.
            is_hidden |= before is not None
            site, serial = nearest_user_site(caller), next(self._leaves.clock)
            log.append(Write(op, site, self.here.module, version(target), serial, is_hidden, before))
            self.has_hidden_writes |= is_hidden
            self.writes.set(memory, log)

    def known(self, tensor: torch.Tensor) -> Value | None:
        """The value that was assigned to the tensor, if any."""
        return self._values.get(unbatched(tensor))

    def of(self, tensor: torch.Tensor) -> Value | None:
        """The tensor's value, or `None` for plain data. If no traced op made it, one is made from its graph."""
        value = self._values.get(tensor)
        if value is None:
            tensor = unbatched(tensor)
            value = self._values.get(tensor)
        if not tensor.requires_grad:
            return None if value is not None and value.tracked and not value.parents else value
        if value is not None and (value.tracked or value.grad_off or value.call):
            return value
        if tensor.is_leaf:
            parents = () if value is None else value.parents if value.leaf else (value,)
            return self.new_leaf(
                tensor, "requires_grad_" if parents else "leaf", value.site if value else None, parents, ()
            )
        value = self._value_of_node(tensor.grad_fn)
        if value.op == "unseen":
            value.scalar = is_scalar(tensor)
            if node_number(tensor.grad_fn) < self.here.first_node:
                self._date_back(value, tensor)
        self._values.set(tensor, value)
        return value

    def _date_back(self, value: Value, tensor: torch.Tensor) -> None:
        """Move a value that an untraced step made to the previous epoch, and to the line that assigned its variable."""
        value.epoch -= 1
        if self._searches < _MOST_SEARCHES:
            self._searches += 1
            value.site = assignment_of(tensor, frames_from(sys._getframe()))

    def assign(self, tensor: torch.Tensor, value: Value) -> None:
        self._values.set(unbatched(tensor), value)

    def share(self, alias: torch.Tensor, source: torch.Tensor) -> None:
        """Remember that a write to `alias` is a write to the leaf whose memory `source` has."""
        leaf = self.storage_leaf(source)
        if leaf is not None:
            self._aliases.set(alias, leaf)

    def storage_leaf(self, tensor: torch.Tensor) -> Value | None:
        """The value of the leaf that owns this tensor's memory."""
        for each in (tensor, view_base(tensor)):
            if each is not None:
                value = self._aliases.get(each) or self._values.get(each)
                if value is not None and value.leaf is not None:
                    return value
        return None

    def overwrite(self, leaf: LeafFacts, written: Value) -> None:
        """Give the leaf a new value, which comes from what was written into it."""
        tensor = self._leaves.tensor_of(leaf)
        if tensor is not None:
            self.new_leaf(tensor, "overwrite", written.site, (written,), written.stack)

    def made_nodes(self, value: Value, first: int, end: int) -> None:
        """Remember that the value's op made this thread's graph nodes from number `first` up to `end`."""
        if end > first:
            starts, spans = self._timeline()
            starts.append(first)
            spans.append((end, value))
            value.nodes = range(first, end)
            self._threads.add(threading.get_ident())

    def made_elsewhere(self, value: Value, results: list[torch.Tensor], earlier: Collection[Any]) -> None:
        """Label the nodes between these results and the `earlier` ones, which a device's thread made for `value`."""
        nodes: list[Any] = [
            node
            for node in dict.fromkeys(each.grad_fn for each in results)
            if node is not None and node not in earlier
        ]
        seen = set(nodes)
        for node in nodes:
            node.metadata[self._label] = value
            new = [
                each
                for each, _ in node.next_functions
                if each and each not in seen and each not in earlier and leaf_of(each) is None
            ]
            seen.update(new)
            nodes += new
        free_without_recursion(nodes)
        self._has_labels = True

    def label(self, nodes: list[Any], edges: list[list[int | None]], roots: list[Value]) -> None:
        """Label each node with its value if several threads have made nodes, since their numbers then collide."""
        if len(self._threads | {threading.get_ident()}) < 2:
            return
        candidates: dict[int, list[Value]] = dict.fromkeys(range(len(roots)), roots)
        for number, node in enumerate(nodes):
            maker = next(
                (each for each in candidates.get(number, ()) if node_number(node) in each.nodes), None
            )
            if maker is None:
                continue
            node.metadata.setdefault(self._label, maker)
            self._has_labels = True
            for target in edges[number]:
                if target is not None:
                    candidates[target] = [*candidates.get(target, ()), maker, *maker.parents]

    def maker(self, node: Any) -> Value | None:
        """The value whose op made this graph node."""
        labelled: Value | None = node.metadata.get(self._label) if self._has_labels else None
        if labelled is not None:
            return labelled
        starts, spans = self._timeline()
        number = node_number(node)
        position = bisect.bisect_right(starts, number) - 1
        return spans[position][1] if position >= 0 and number < spans[position][0] else None

    def _timeline(self) -> tuple[list[int], list[tuple[int, Value]]]:
        here = self.here
        if here.generation != self.generation:
            here.timeline, here.generation = ([], []), self.generation
        return here.timeline

    def _value_of_node(self, node: Any) -> Value:
        """The value that made a node. For an untraced node, a new value whose parents are the nearest known ones."""
        maker = self.maker(node)
        if maker is not None:
            return maker
        parents: dict[Value, None] = {}
        nodes, seen = [node], {node}
        for each in nodes:
            self._unseen_nodes += 1
            if self._unseen_nodes > MOST_UNSEEN_NODES:
                break
            for earlier, _ in each.next_functions:
                if earlier is not None and earlier not in seen:
                    seen.add(earlier)
                    leaf = leaf_of(earlier)
                    source = self.maker(earlier) if leaf is None else self.of(leaf)
                    if source is not None:
                        parents[source] = None
                    elif leaf is None:
                        nodes.append(earlier)
        free_without_recursion(nodes)
        return self.new("unseen", None, tuple(parents), True)

    def next_epoch(self) -> int:
        """Begin the epoch after a backward pass, and return how many values the last one made."""
        made = self.made
        self.made = self._unseen_nodes = 0
        self.recent, self.has_hidden_writes = [], False
        return made

    def forget(self, tensor: torch.Tensor) -> None:
        self._values.pop(tensor)
        self._aliases.pop(tensor)

    def clear(self) -> None:
        self._values.clear()
        self._aliases.clear()
        self.writes.clear()
        self._data.clear()
        self.escapes.clear()
        self.recent = []
        self.generation += 1
        self._timeline()


class Escapes:
    """The values that left torch for Python or NumPy, from which a later tensor may have been rebuilt."""

    def __init__(self, values: Provenance) -> None:
        self._values = values
        self._recent: list[Value] = []
        self._earlier: dict[Site | None, Value] = {}

    def any(self) -> bool:
        return bool(self._recent or self._earlier)

    def add(self, name: str, source: Value | None, caller: FrameType) -> None:
        if source is not None and source.live and len(self._recent) < _MOST_ESCAPES:
            value = self._values.new(name, nearest_user_site(caller), (source,), False)
            value.stack, value.scalar = stack_from(caller), source.scalar
            self._recent.append(value)

    def take(self) -> list[Value]:
        """The escapes since the last pass, and the latest one at each other line."""
        recent, self._recent = self._recent, []
        for escape in recent:
            self._earlier[escape.site] = escape
        return list(dict.fromkeys([*self._earlier.values(), *recent]))

    def clear(self) -> None:
        self._recent, self._earlier = [], {}
