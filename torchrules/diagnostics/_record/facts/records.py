"""Values, leaves, optimizers, modules, rules and passes. Each refers to the others, so they share a file."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import CodeType
from typing import Literal

from torchrules.diagnostics._model import RuleCounts
from torchrules.diagnostics._record.facts.log import Log
from torchrules.diagnostics._record.facts.places import Dropping, GradSwitch, Site, Stack
from torchrules.diagnostics._record.facts.readings import Comparison, Health, Reading

Foreign = Literal["number", "data"] | None
LeafEvent = Literal[
    "frozen",
    "hooked",
    "loaded",  # Its values came from a file or a state dict.
    "asked for",  # It was among the `inputs` of a backward pass.
    "grad read",
    "no grad to read",
    "grad assigned",  # A step found a gradient that no backward pass had brought.
    "grad cleared",  # The detail is true if the script's own line set this one `.grad`.
    "stepped in place",  # The script added something computed from its `.grad`.
    "stepped out of place",
    "all zero",
]
OptimizerEvent = Literal["cleared", "own zero_grad", "closure", "scaler step", "nonzero rate"]
ModuleEvent = Literal[
    "forward called",  # Directly. The detail is true if it has hooks.
    "fused",  # It took torch's fused path, and so ran none of its children.
    "decision",  # It read a tensor's value, to branch on it.
]
RuleEvent = Literal[
    "cotangent changed",
    "create_graph",
    "graph dropped",  # Its backward returned a result with no history from a cotangent with one.
    "other dtype",  # The detail is an input's dtype, and that of the gradient returned for it.
    "nested jvp",  # It was applied under two forward-mode transforms. The detail is the stack.
    "jvp holds tensors",
    "graph break",  # The detail is Dynamo's reason.
    "retraced",  # The detail is how often, and the guards that failed.
    "inlined",  # Dynamo traced its `forward` outside `apply`.
]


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
    serial: int
    #: How many backward passes came before it.
    epoch: int
    module: ModuleFacts | None = None
    #: Set if it is a leaf, which has parents only if it was made from, or overwritten by, other values.
    leaf: Leaf | None = None
    #: Kept only where a history may have ended or a number may have come in.
    stack: Stack = ()
    #: Where grad mode was turned off, if it was off.
    grad_off: GradSwitch | None = None
    call: RuleCall | None = None
    #: It was computed by a rule's `forward`, called as a plain function.
    bypass: Bypass | None = None
    #: An operand came from outside torch: a nonzero Python float, or an array, list or unknown tensor.
    foreign: Foreign = None
    #: It is computed from this leaf's `.grad`.
    gradient_of: Leaf | None = None
    #: It is the result of this `autograd.grad`.
    derivative: Derivative | None = None
    hook: Site | None = None
    scalar: bool = False
    floating: bool = True
    used: bool = False
    reading: Reading | None = None
    operand_readings: tuple[Reading, ...] = ()


@dataclass(eq=False)
class Derivative:
    """One call of `autograd.grad`, seen from its results."""

    create_graph: bool
    of_parameters: bool
    of_leaves: bool
    rules: set[RuleFacts]


@dataclass(eq=False)
class Leaf:
    """A tensor that can be trained."""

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


@dataclass(eq=False)
class OptimizerFacts:
    kind: str
    born: Stack
    born_at: int
    name: str | None = None
    groups: list[list[Leaf]] = field(default_factory=list)
    steps: int = 0
    last_step_after: int = 0
    longest_pause: int = 0
    events: Log[OptimizerEvent] = field(default_factory=Log)
    #: Its inspected steps. An empty one found no gradient, with no backward pass since they were cleared.
    inspected: Log[Literal["empty", "fed"]] = field(default_factory=Log)
    step_site: Site | None = None
    #: The stacks of the backward passes that came just before its steps.
    follows: set[Stack] = field(default_factory=set)
    #: By the stack of a backward pass, how often its gradients were applied, and how often thrown away.
    applied: dict[Stack, int] = field(default_factory=dict)
    discarded: dict[Stack, int] = field(default_factory=dict)
    #: Clearings of unapplied gradients since the last step.
    recent_discards: list[Stack] = field(default_factory=list)

    @property
    def leaves(self) -> list[Leaf]:
        return [leaf for group in self.groups for leaf in group]


@dataclass(eq=False)
class Mention:
    """A line that names a rule, in a module's `forward` or in a hook."""

    rule: RuleFacts
    site: Site
    in_hook: bool


@dataclass(eq=False)
class ModuleFacts:
    cls: type
    #: Whose code its class is.
    whose: str
    name: str | None = None
    parent: ModuleFacts | None = None
    attribute: str = ""
    children: list[ModuleFacts] = field(default_factory=list)
    leaves: list[Leaf] = field(default_factory=list)
    container: Literal["list", "dict"] | None = None
    #: It was in training mode during some backward pass.
    training: bool = True
    mode_is_known: bool = False
    #: Its mode at its latest call.
    called_in_training: bool = False
    #: The epochs in which it was seen to be called; `None` if its calls cannot be seen.
    calls: set[int] | None = field(default_factory=set)
    call_site: Site | None = None
    mention: Mention | None = None
    events: Log[ModuleEvent] = field(default_factory=Log)
    is_program: bool = False

    @property
    def root(self) -> ModuleFacts:
        return self.lineage[-1]

    @property
    def lineage(self) -> list[ModuleFacts]:
        """Itself, its parent, and so on."""
        found = [self]
        while found[-1].parent is not None and found[-1].parent not in found:
            found.append(found[-1].parent)
        return found

    def family(self) -> list[ModuleFacts]:
        """Itself and everything beneath it."""
        found = [self]
        for member in found:
            found += [child for child in member.children if child is not self]
        return found


@dataclass(eq=False, slots=True)
class Tally:
    """The runs of every class of one name."""

    counts: RuleCounts
    #: The last backward pass in which its derivative ran.
    last_fired: int = 0


@dataclass(eq=False)
class RuleFacts:
    """A `Rule` or an `autograd.Function`."""

    name: str
    whose: Literal["user", "library", "torch"]
    is_rule: bool
    #: The code of the methods that were written.
    methods: dict[str, CodeType]
    tally: Tally
    #: The names of the arguments of `apply`.
    arguments: tuple[str, ...] = ()
    has_derivative: bool = True
    is_surrogate: bool = False
    once_differentiable: bool = False
    events: Log[RuleEvent] = field(default_factory=Log)
    dropped: list[Dropping] = field(default_factory=list)
    #: Where its `forward` was fetched as an attribute, outside `apply`.
    fetched: list[Site] = field(default_factory=list)
    #: Where its derivative disagreed with finite differences; `None` if they were not taken.
    comparisons: list[Comparison] | None = None
    #: The last call at each site.
    calls: dict[Site | None, RuleCall] = field(default_factory=dict)

    @property
    def counts(self) -> RuleCounts:
        return self.tally.counts

    @property
    def last_fired(self) -> int:
        return self.tally.last_fired

    @property
    def never_fired(self) -> bool:
        return self.counts.vjp == 0 and self.counts.jvp == 0


@dataclass(eq=False)
class RuleCall:
    rule: RuleFacts
    stack: Stack
    #: By position; `None` for an argument that is not a tensor with a known origin.
    inputs: list[Value | None]
    grad_off: GradSwitch | None
    #: It was applied by a module in training mode.
    in_training: bool = False
    #: Tensors inside a list, tuple or dict, where autograd does not look.
    hidden: list[Value] = field(default_factory=list)
    #: Tensors that `forward` used without being given them, each with the line that did.
    captured: dict[Value, Site | None] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)
    #: The inputs for which the backward returned `None`.
    refused: set[Value] = field(default_factory=set)
    dtypes: list[object] = field(default_factory=list)


@dataclass(eq=False)
class Bypass:
    rule: RuleFacts
    stack: Stack


@dataclass(eq=False)
class Origin:
    """The graph node where a gradient became zero or non-finite."""

    node: str
    value: Value | None
    #: A hook on the node's output did it, or gradients cancelled there.
    before_node: bool = False
    #: The pass was not traced, so this is an inference: the size of the graph and the node's place in it.
    guessed: tuple[int, int] | None = None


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
    received: set[Leaf] = field(default_factory=set)
    #: The `inputs`, each with the record that follows it from pass to pass.
    asked: dict[Value, Leaf] = field(default_factory=dict)
    #: Values that left for Python or NumPy before it.
    escapes: list[Value] = field(default_factory=list)
    calls: list[RuleCall] = field(default_factory=list)
    #: The index of the last traced pass with the same stack, or 0.
    previous: int = 0
    #: How many traced passes it stands for.
    alike: int = 1
    traced: bool = False
    failed: bool = False
    #: No root had a graph.
    graphless: bool = False
    grad_off: GradSwitch | None = None
    loss: Health = Health.FINITE
    nonfinite_origin: Origin | None = None
    #: In a failed pass, an op whose derivative torch does not have.
    unimplemented: Value | None = None
