"""The record that the recorder writes and the findings read. It needs no torch.

Its classes refer to each other in cycles, as a value does to its leaf and module, and so they share one file.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from types import CodeType
from typing import Any, Literal

from torchrules.diagnostics._collections import reached_from
from torchrules.diagnostics._model import RuleCounts
from torchrules.diagnostics._record.event_log import Log
from torchrules.diagnostics._record.stacks import Site, Stack, Whose, user_site

# The run.


@dataclass(eq=False)
class RunFacts:
    """Everything that was recorded of one run."""

    backward_passes: int = 0
    traced_passes: int = 0
    #: Something was differentiated in forward mode, or inside compiled code.
    differentiated_otherwise: bool = False
    compiled_calls: int = 0
    #: A hook has been seen to take a gradient out of `.grad`.
    moves_gradients: bool = False
    world_size: int = 1
    passes: list[Pass] = field(default_factory=list)
    failures: dict[Site | None, FailedPasses] = field(default_factory=dict)
    leaves: list[LeafFacts] = field(default_factory=list)
    modules: list[ModuleFacts] = field(default_factory=list)
    optimizers: list[OptimizerFacts] = field(default_factory=list)
    rules: dict[tuple[str, str], RuleFacts] = field(default_factory=dict)
    #: By the line that read it: a non-leaf whose `.grad` was `None`, and its name.
    non_leaf_reads: dict[Site | None, tuple[Value, str | None]] = field(default_factory=dict)
    #: Custom ops that took a tangent and gave none.
    lost_tangents: dict[str, Stack] = field(default_factory=dict)
    #: By its number of nodes, the line of each node of a traced graph. An untraced one of that size borrows them.
    node_sites: dict[int, list[Site | None]] = field(default_factory=dict)
    #: What was done with gradients in traced steps, in order. `None` marks a gap.
    journal: list[JournalEntry | None] = field(default_factory=list)
    #: The terms of each loss, by the stack of its backward pass and then by line.
    terms: dict[Stack, dict[Site | None, Term]] = field(default_factory=dict)
    graph_ends: dict[Site, GraphEnd] = field(default_factory=dict)
    kept_graphs: dict[Site, KeptGraphs] = field(default_factory=dict)
    hooks: dict[Site, Hook] = field(default_factory=dict)
    hidden_writes: dict[object, HiddenWrite] = field(default_factory=dict)
    recomputations: list[Recomputation] = field(default_factory=list)
    #: In a distributed run, by step: fingerprints of a leaf's values and gradient as the step began.
    replicas: dict[LeafFacts, dict[int, tuple[Measurement, Measurement]]] = field(default_factory=dict)
    #: What was not checked, in words for the report.
    unseen: list[str] = field(default_factory=list)
    #: The script has not run to its end: it crashed, was stopped, or is still going.
    cut_short: bool = True
    #: The run is a block or a test, and the program goes on before and after it.
    is_excerpt: bool = False
    crash: Crash | None = None

    @property
    def assigns_gradients(self) -> bool:
        """Whether gradients are handed from one set of tensors to another, as to shards or master weights."""
        return any(leaf.events["grad assigned"] for leaf in self.leaves)

    def could_not_see(self, what: str) -> None:
        """Add to the report's list of what was not checked."""
        if what not in self.unseen:
            self.unseen.append(what)


@dataclass(eq=False)
class Crash:
    """The exception that ended the script."""

    kind: type
    message: str
    stack: Stack
    #: The Function in whose `apply`, `backward` or `jvp` it was raised.
    rule: RuleFacts | None = None
    method: str = ""
    under_transform: bool = False


def headline(kind: type, message: str) -> str:
    """An exception's class and the first line of its message."""
    return f"{kind.__name__}: {message.strip().partition(chr(10))[0]}"


# Measurements.


class Health(IntEnum):
    """Whether numbers are finite, ordered from the best case to the worst."""

    FINITE = 0
    INFINITE = 1
    NAN = 2


@dataclass(eq=False, slots=True)
class Measurement:
    """One measurement, usually the largest absolute value in a tensor. It is filled in when the pass is over."""

    size: float | None = None

    @property
    def health(self) -> Health:
        if self.size is None or self.size < float("inf"):
            return Health.FINITE
        return Health.INFINITE if self.size == float("inf") else Health.NAN


# Leaves, optimizers and modules.


LeafEvent = Literal[
    "frozen",
    "hooked",
    "loaded",  # Its values came from a file or a state dict.
    "replaced",  # An op put other values in place of its own.
    "asked for",  # It was among the `inputs` of a backward pass.
    "grad read",
    "no grad to read",
    "grad assigned",  # A step found a gradient that no backward pass had brought.
    "grad moved",  # A pass reached it, and a hook took the gradient out of its `.grad`.
    "grad handed on",  # The script made it the gradient of an optimizer's leaf, which is the detail.
    "grad reduced",  # The script gave it, or something computed from it, to `all_reduce`.
    "grad cleared",  # The detail is true if the script's own line set this one `.grad`.
    "stepped in place",  # The script added something computed from its `.grad`.
    "stepped out of place",
    "all zero",
    "shares memory",  # The detail is a leaf that was stepped with it, and has the same memory.
    "untied",  # The detail is the leaf that it was tied to, and the site is where that was done.
    "rebound",  # It was given another tensor's memory.
    "listed twice",  # One optimizer holds it twice.
]


@dataclass(eq=False)
class LeafFacts:
    """A tensor that can be trained."""

    #: The stack that made it, and when, by `Leaves.clock`. They are empty and 0 if that was not seen.
    born: Stack
    born_at: int
    is_parameter: bool
    shape: tuple[int, ...]
    name: str | None = None
    #: The `id` of its tensor, while that lives.
    identity: int = 0
    trainable: bool = True
    #: The module that registered it, and its name there.
    owner: ModuleFacts | None = None
    attribute: str = ""
    #: A module that keeps it in a plain attribute or container, and that attribute.
    keeper: ModuleFacts | None = None
    kept_as: str = ""
    #: It was made while this module ran.
    born_in: ModuleFacts | None = None
    optimizers: list[OptimizerFacts] = field(default_factory=list)
    events: Log[LeafEvent] = field(default_factory=Log)
    #: What each checked pass gave it. The detail of a zero is its `Origin`, and of a non-finite one
    #: the `Pass` that began the streak.
    gradients: Log[Literal["finite", "zero", "nonfinite", "unreadable"]] = field(default_factory=Log)
    #: What each inspected optimizer step found in its `.grad`.
    steps: Log[Literal["applied", "missing", "cleared"]] = field(default_factory=Log)
    #: Its values, each time that they were compared with earlier ones.
    values: Log[Literal["same", "changed"]] = field(default_factory=Log)
    #: The sizes of its gradient, in sampled passes.
    sizes: list[tuple[int, float]] = field(default_factory=list)
    movement: Movement | None = None

    @property
    def is_weight(self) -> bool:
        """Whether it is a `Parameter` or an optimizer holds it, unlike an input that requires grad."""
        return self.is_parameter or bool(self.optimizers)

    @property
    def lineage(self) -> list[ModuleFacts]:
        """The module that registered it, that module's parent, and so on up to the root."""
        return self.owner.lineage if self.owner else []


def count_elements(leaves: Iterable[LeafFacts]) -> int:
    return sum(math.prod(leaf.shape) for leaf in leaves)


@dataclass(eq=False)
class Movement:
    """How a sample of a leaf's elements has moved since just before its first step."""

    dtype: str
    is_narrow: bool
    steps: int
    #: How many of the elements had a gradient, and how many have changed.
    pushed: Measurement
    moved: Measurement

    @property
    def has_moved(self) -> bool:
        """Whether the leaf has moved. In a narrow dtype a few elements near zero do even when all others are stuck."""
        least = (self.pushed.size or 0) / 4 if self.is_narrow else 0
        return self.moved.size is not None and self.moved.size > least


OptimizerEvent = Literal["cleared", "own zero_grad", "closure", "scaler step", "nonzero rate"]


@dataclass(eq=False)
class OptimizerFacts:
    """One optimizer: what it holds, when it stepped, and what became of the gradients that it was given."""

    kind: str
    born: Stack
    born_at: int
    #: Its class is torch's own.
    is_torchs: bool = True
    name: str | None = None
    groups: list[list[LeafFacts]] = field(default_factory=list)
    steps: int = 0
    #: How many backward passes had run at its first step, and at its last.
    first_step_after: int = 0
    last_step_after: int = 0
    #: The most passes between two steps, and how many passes and steps had run when that pause first began.
    longest_pause: int = 0
    pausing_since: tuple[int, int] = (0, 0)
    #: How many steps in a row have begun and not returned, and how many passes had run at the first of them.
    raised: int = 0
    raising_since: int = 0
    events: Log[OptimizerEvent] = field(default_factory=Log)
    #: The steps whose gradients were looked at. An empty one had none, and no pass since `zero_grad`.
    inspected: Log[Literal["empty", "fed"]] = field(default_factory=Log)
    step_site: Site | None = None
    #: The stacks of the backward passes that came just before its steps.
    follows: set[Stack] = field(default_factory=set)
    #: By the stack of a backward pass: how often, since `pausing_since`, its gradients were applied or cleared.
    applied: dict[Stack, int] = field(default_factory=dict)
    discarded: dict[Stack, int] = field(default_factory=dict)
    #: The stacks of the passes whose gradients were cleared unapplied, since the last step.
    recent_discards: list[Stack] = field(default_factory=list)

    @property
    def leaves(self) -> list[LeafFacts]:
        return [leaf for group in self.groups for leaf in group]


@dataclass(eq=False)
class JournalEntry:
    """One entry of the journal: something that was done with gradients, and their sizes before and after it.

    An absent gradient has size zero.
    """

    kind: Literal["backward", "step", "clip", "write", "unscale"]
    site: Site | None
    before: dict[LeafFacts, Measurement] = field(default_factory=dict)
    after: dict[LeafFacts, Measurement] = field(default_factory=dict)
    #: For a backward pass: its stack and losses, and whether a `GradScaler` had scaled them, if that is known.
    stack: Stack = ()
    roots: tuple[object, ...] = ()
    scaled: bool | None = None
    #: The sizes, before and after it, for leaves outside its graph. FSDP fills those from the copies that it gathers.
    outside: dict[LeafFacts, tuple[Measurement, Measurement]] = field(default_factory=dict)
    #: The optimizer of a step or an unscaling. There is none if the script updates the leaves itself.
    optimizer: OptimizerFacts | None = None
    #: For a step that follows traced ops: how often the values of each leaf had been replaced by then.
    replacements: dict[LeafFacts, int] = field(default_factory=dict)
    #: For a step that might not use its gradients: how many sampled elements it changed, for a few leaves.
    moved: list[Measurement] | None = None


ModuleEvent = Literal[
    "forward called",  # Its `forward` was called directly. The detail is true if it has hooks.
    "fused",  # It took torch's fused path, and so ran none of its children.
    "decision",  # It read a tensor's value, to branch on it.
]


@dataclass(eq=False)
class ModuleFacts:
    """One `nn.Module`: its place in the model, what it holds, and when it was called."""

    cls: type
    whose: Whose
    name: str | None = None
    parent: ModuleFacts | None = None
    attribute: str = ""
    children: list[ModuleFacts] = field(default_factory=list)
    leaves: list[LeafFacts] = field(default_factory=list)
    container: Literal["list", "dict"] | None = None
    #: It was in training mode during some backward pass.
    training: bool = True
    mode_is_known: bool = False
    #: Its mode at its latest call.
    called_in_training: bool = False
    #: The epochs in which it was seen to be called; `None` if its calls cannot be seen.
    calls: set[int] | None = field(default_factory=set)
    call_site: Site | None = None
    #: In a distributed run, the stack of its latest call from outside any module.
    call_stack: Stack = ()
    #: The latest epoch in which it was called with grad mode on.
    last_called: int = -1
    mention: RuleMention | None = None
    events: Log[ModuleEvent] = field(default_factory=Log)
    #: It runs a graph that `torch.export` or `torch.fx` recorded.
    is_program: bool = False
    #: How it averages gradients, if it is a `DistributedDataParallel`.
    averages: Averaging | None = None

    @property
    def has_run(self) -> bool:
        """Whether it was seen to be called, itself or through its `forward`."""
        return bool(self.calls or self.events["forward called"])

    @property
    def root(self) -> ModuleFacts:
        return self.lineage[-1]

    @property
    def lineage(self) -> list[ModuleFacts]:
        """This module, its parent, and so on up to the root."""
        found = [self]
        while found[-1].parent is not None and found[-1].parent not in found:
            found.append(found[-1].parent)
        return found

    def family(self) -> list[ModuleFacts]:
        """This module and every module beneath it."""
        return reached_from([self], lambda module: module.children)


@dataclass(frozen=True)
class Averaging:
    """Among which ranks gradients are averaged, and whether a hook of the script's does it."""

    ranks: tuple[int, ...]
    has_hook: bool
    #: The parameters that are left out, by name.
    ignored: frozenset[str]


@dataclass(eq=False)
class RuleMention:
    """A line that names a rule, in a module's `forward` or in a hook."""

    rule: RuleFacts
    site: Site
    in_hook: bool


# Rules.


RuleEvent = Literal[
    "cotangent changed",
    "cotangent shared",  # Another branch of the graph, or the script, holds its cotangent too.
    "cotangent its own",
    "create_graph",
    "graph dropped",  # Its backward returned a result with no history from a cotangent with one.
    "intermediate unlinked",  # Its backward built a graph from a value of forward's that has no history.
    "other dtype",  # The detail is an input's dtype, and that of the gradient returned for it.
    "nested jvp",  # It was applied under two forward-mode transforms. The detail is the stack.
    "jvp holds tensors",
    "graph break",  # The detail is Dynamo's reason.
    "retraced",  # The detail is how often, and the guards that failed.
    "inlined",  # Dynamo traced its `forward` outside `apply`.
    "output on ctx",  # The detail is the attribute's name.
    "returned",  # Its backward ran to its end, in a pass that was checked.
    "draws",  # A taped forward drew random numbers.
    "not replayed",  # The detail says why.
]


@dataclass(eq=False)
class RuleFacts:
    """A `Rule` or an `autograd.Function`."""

    name: str
    whose: Whose
    is_rule: bool
    #: The code of the methods that were written.
    methods: dict[str, CodeType]
    totals: RuleTotals
    #: The names of the arguments of `apply`.
    arguments: tuple[str, ...] = ()
    has_derivative: bool = True
    is_surrogate: bool = False
    once_differentiable: bool = False
    events: Log[RuleEvent] = field(default_factory=Log)
    dropped: list[DroppedBackward] = field(default_factory=list)
    #: Where its `forward` was fetched as an attribute, outside `apply`.
    fetched: list[Site] = field(default_factory=list)
    #: Where its derivative disagreed with finite differences; `None` if they were not taken.
    comparisons: list[Comparison] | None = None
    #: The last call at each site.
    calls: dict[Site | None, RuleCall] = field(default_factory=dict)

    @property
    def counts(self) -> RuleCounts:
        return self.totals.counts

    @property
    def has_custom_derivative(self) -> bool:
        """Whether the user or a library, and not torch, wrote a derivative for it."""
        return self.whose != "torch" and self.has_derivative

    @property
    def is_worth_comparing(self) -> bool:
        """Whether its custom derivative is meant to agree with finite differences."""
        return self.has_custom_derivative and not self.is_surrogate

    @property
    def never_fired(self) -> bool:
        return self.counts.vjp == 0 and self.counts.jvp == 0


@dataclass(eq=False, slots=True)
class RuleTotals:
    """The counted runs of all rules that share one module and name."""

    counts: RuleCounts
    #: The last backward pass in which its derivative ran.
    last_fired: int = 0


@dataclass(eq=False)
class RuleCall:
    """One traced `apply` of a rule."""

    rule: RuleFacts
    stack: Stack
    #: The value of each argument; `None` for an argument that is not a tensor with a known origin.
    inputs: list[Value | None]
    grad_off: GradSwitch | None
    #: It was applied by a module in training mode.
    in_training: bool = False
    under_autocast: bool = False
    #: Each output is one of its inputs, or a view of one.
    passes_through: bool = False
    #: Tensors inside a list, tuple or dict, where autograd does not look.
    hidden: list[Value] = field(default_factory=list)
    #: Tensors that `forward` used without being given them, each with the line that did.
    captured: dict[Value, Site | None] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)
    #: The inputs for which the backward returned `None`.
    refused: set[Value] = field(default_factory=set)
    dtypes: list[object] = field(default_factory=list)

    @property
    def site(self) -> Site | None:
        return user_site(self.stack)


@dataclass(eq=False)
class Bypass:
    """A call of a rule's `forward` as a plain function, which skips its derivative."""

    rule: RuleFacts
    stack: Stack


@dataclass(eq=False)
class DroppedBackward:
    """One time that a tool traced through a Function's forward and left its backward behind."""

    tool: Literal["compile", "export", "fx"]
    applied: Site | None
    traced: Site | None
    epoch: int


#: The kinds of mistake that are recognised in a wrong gradient.
Mistake = Literal["sign", "factor", "conjugate", "swapped", "axis", "layout", "cotangent"]


@dataclass(eq=False)
class Comparison:
    """A disagreement between one real run of a backward and finite differences."""

    order: int
    argument: int
    claimed: float
    measured: float
    #: The difference is no more than an iterative solver may leave.
    is_slight: bool = False
    #: The forward is flat, jumps or is the identity, or the backward clips its cotangent.
    surrogate: bool = False
    #: Run alone on the same inputs, the backward gives another result than it did in the script.
    stateful: bool = False
    mistake: Mistake | None = None
    #: For a factor, what the gradient is times too large. For a swap, the other argument's position.
    detail: float = 0


# The values of a traced forward pass.


#: What came into an op from outside torch: a nonzero Python float, or an array, list or unknown tensor.
Foreign = Literal["number", "data"] | None


@dataclass(eq=False, slots=True)
class Value:
    """The result of one op, and what it was computed from, whether or not autograd knows that."""

    op: str
    site: Site | None
    parents: tuple[Value, ...]
    #: Autograd follows it.
    tracked: bool
    #: It depends on something that autograd follows.
    live: bool
    #: Its place in the order of all values.
    serial: int
    #: How many backward passes came before it. An epoch is the time between two passes, here and elsewhere.
    epoch: int
    module: ModuleFacts | None = None
    #: Set if it is a leaf, which has parents only if it was made from, or overwritten by, other values.
    leaf: LeafFacts | None = None
    #: Set only where the graph may have been cut, or a value may have come in from outside torch.
    stack: Stack = ()
    #: Where grad mode was turned off, if it was off.
    grad_off: GradSwitch | None = None
    call: RuleCall | None = None
    #: It was computed by a rule's `forward`, called as a plain function.
    bypass: Bypass | None = None
    foreign: Foreign = None
    #: It is computed from this leaf's `.grad`.
    gradient_of: LeafFacts | None = None
    #: It is the result of this `autograd.grad`.
    derivative: Derivative | None = None
    hook: Site | None = None
    scalar: bool = False
    floating: bool = True
    in_place: bool = False
    is_view: bool = False
    #: A `GradScaler` made it, or something that it is computed from.
    scaled: bool = False
    used: bool = False
    #: An op that autograd follows has used it.
    feeds: bool = False
    #: How many times its graph crosses a backward pass, on the longest way back.
    generations: int = 0
    #: The numbers of the graph nodes that it made. Each thread counts its own.
    nodes: range = range(0)
    #: The latest pass through it that ran to its end, and the first.
    backprop: Backprop | None = None
    first_backprop: Backprop | None = None
    #: The line that handed it an operand whose graph a backward pass had been through.
    handed_at: Site | None = None
    reading: Measurement | None = None
    operand_readings: tuple[Measurement, ...] = ()


@dataclass(eq=False, slots=True)
class GradSwitch:
    """Where `no_grad`, `inference_mode` or `set_grad_enabled` took effect."""

    site: Site | None
    kind: Literal["no_grad", "inference_mode", "set_grad_enabled"]
    #: The first line of the function that it decorates.
    decorated: Site | None = None


@dataclass(eq=False)
class Derivative:
    """One call of `autograd.grad`, seen from its results."""

    create_graph: bool
    of_parameters: bool
    of_leaves: bool
    rules: set[RuleFacts]
    inputs: frozenset[Value]


@dataclass(eq=False, slots=True)
class Backprop:
    """A backward pass that went through a value."""

    index: int
    stack: Stack
    retains_graph: bool
    #: How many steps each optimizer had taken by then.
    steps: dict[OptimizerFacts, int]


@dataclass(eq=False)
class Hook:
    """The hooks that one line puts on tensors that are not leaves."""

    value: Value
    #: How many backward passes had run when it put the first.
    since: int
    fired: bool = False


@dataclass(eq=False)
class GraphEnd:
    """The ends of graphs that one line makes: values that no op with a graph went on to use."""

    #: In how many epochs it made one, and the latest of them.
    epochs: int = 0
    epoch: int = -1
    #: The latest few values, each with whether its tensor was gone by the next backward pass.
    latest: dict[Value, bool] = field(default_factory=dict)
    was_read: bool = False

    @property
    def is_read(self) -> bool:
        """Whether any of these values was used after all: printed, compared, detached, or given to a backward pass."""
        return self.was_read or any(value.used or value.backprop for value in self.latest)


@dataclass(eq=False)
class KeptGraphs:
    """The graphs of different steps that one line's results keep alive."""

    newest: Value
    steps: int = 0
    most: int = 0
    #: How the number of those graphs changed from each traced step to the next.
    changes: Log[Literal["grew", "shrank", "stayed"]] = field(default_factory=Log)
    #: The variable that holds the oldest result, and a backward pass that had been through its graph.
    name: str | None = None
    backprop: Backprop | None = None


# Backward passes.


@dataclass(eq=False)
class Pass:
    """One backward pass that was checked. Only a traced one has values."""

    index: int
    stack: Stack
    accumulates: bool
    #: It was given `inputs`, and leaves other tensors alone.
    selective: bool
    scaled: bool
    roots: list[Value] = field(default_factory=list)
    #: The values that autograd could get to from the roots.
    reached: set[Value] = field(default_factory=set)
    received: set[LeafFacts] = field(default_factory=set)
    #: The `inputs`, each with its facts. A tensor that is new in each step shares those of its forerunners.
    asked: dict[Value, LeafFacts] = field(default_factory=dict)
    #: Values that left for Python or NumPy before it.
    escapes: list[Value] = field(default_factory=list)
    calls: list[RuleCall] = field(default_factory=list)
    #: The index of the last traced pass with the same stack, or 0.
    previous: int = 0
    traced: bool = False
    failed: bool = False
    keeps_graph: bool = False
    #: No root had a graph.
    graphless: bool = False
    grad_off: GradSwitch | None = None
    loss: Health = Health.FINITE
    nonfinite_origin: Origin | None = None
    #: In a failed pass, an op whose derivative torch does not have.
    unimplemented: Value | None = None
    #: What a failed pass raised, and the values whose nodes had freed their saved tensors by then.
    error: str = ""
    freed: set[Value] = field(default_factory=set)
    overwritten: Overwritten | None = None
    #: If no traced op made a freed node, the line that assigned a tensor whose graph leads to that node.
    carrier: Site | None = None


@dataclass(eq=False)
class FailedPasses:
    """The backward passes that raised at one line."""

    times: int = 0
    #: The length of the latest unbroken row of failures, and how many passes had succeeded before it.
    in_a_row: int = 0
    after: int = 0
    #: The class and the first line of the latest exception.
    reason: str = ""


@dataclass(eq=False)
class Origin:
    """The graph node where a gradient became zero or non-finite."""

    node: str
    value: Value | None
    #: A hook on the node's output did it, or gradients cancelled there.
    before_node: bool = False
    #: The pass was not traced, so this is an inference: the size of the graph and the node's place in it.
    guessed: tuple[int, int] | None = None

    @property
    def site(self) -> Site | None:
        return self.value.site if self.value else None


@dataclass(eq=False)
class Term:
    """What one line adds to the loss of one call of `backward`, over all traced passes."""

    #: Its values, beneath any weight, in the first and in the latest pass.
    first: Value
    latest: list[Value]
    during: Pass
    passes: int = 0
    #: The passes in which it was given a gradient, and so was not weighted by zero.
    fed: int = 0
    #: The leaves that it gave a gradient that was not zero.
    reaches: set[LeafFacts] = field(default_factory=set)
    #: Where its gradient last became zero, nearest first.
    stops: list[Origin] = field(default_factory=list)
    #: The least and the greatest of its absolute values, with its weight, and how many were measured.
    sizes: tuple[float, float] | None = None
    measured: int = 0


# Tensors that were saved for backward.


@dataclass(eq=False, slots=True)
class Write:
    """One op that changed a tensor in place."""

    op: str
    site: Site | None
    module: ModuleFacts | None
    #: The tensor's version afterwards, and its place among all values.
    version: int
    serial: int
    #: It went through `.data`, which keeps a version of its own.
    is_hidden: bool
    #: Set if `op` is a Function, whose forward may have written with a kernel that no op shows.
    before: InputSample | None = None


@dataclass(eq=False, slots=True)
class InputSample:
    """Some elements of a Function's input from before its forward ran, and how far that moved them."""

    layout: tuple[Any, ...]
    values: Any
    moved: Measurement


@dataclass(eq=False)
class HiddenWrite:
    """A write to memory that a node had saved, before that node ran, which autograd did not notice."""

    saver: Value
    #: The op that wrote, or the Function whose backward may have.
    writer: Write | RuleFacts
    #: How far a Function has moved a sample of it.
    changed: Measurement | None = None


@dataclass(eq=False)
class Overwritten:
    """A node's saved tensor that had changed when backward came to need it."""

    saver: Origin
    #: The leaf whose memory it is.
    leaf: LeafFacts | None
    #: The first traced write after it was saved, and whether an untraced one came before that.
    write: Write | None
    missed_a_write: bool


@dataclass(eq=False)
class Recomputation:
    """One checkpoint, compared between its forward pass and its recomputation."""

    site: Site | None
    #: In order: the line that made each tensor, how far apart its two versions are, and their precision.
    differences: list[tuple[Site | None, Measurement, float]] = field(default_factory=list)
    #: A parameter that the forward pass used, and the one that the recomputation used in its place.
    replaced: tuple[LeafFacts, LeafFacts] | None = None
    restores_rng: bool = True
    #: For each buffer that an op may have filled after saving it: how much it did, and its entry in `differences`.
    filled_late: list[tuple[Measurement, Measurement]] = field(default_factory=list)
