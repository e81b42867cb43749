"""The one table that sets a finding's severity, from what was seen to happen and the signs that it is meant."""

from collections.abc import Collection
from enum import Enum

from torchrules.diagnostics._model import Severity


class Sign(Enum):
    """An observation that suggests an effect is deliberate. Its value is the sentence that a report shows."""

    SURROGATE = "it may be a surrogate: the forward is flat, jumps or is the identity, or the backward clips"
    SLIGHT = "the difference is under 4%, which an iterative solver may leave"
    CONSTANT_SLOPE = "its jvp holds no tensor, so its slope is constant and zero may be right"
    NOTHING_TRAINED = "nothing is trained through this call, so it may be a reference"
    RECOVERED = "later gradients were finite again"
    EVAL_MODE = "it is in eval mode, so it may be frozen on purpose"
    EARLIER_PHASE = "it was trained by an earlier loop, so it may be frozen on purpose in this one"
    RECURRENCE = (
        "it starts a recurrence that is detached after each step, so it may be meant for the first step only"
    )
    PICKED_OUT = "tensors beside it are trained, so it may be frozen on purpose"
    EXCERPT = "the program goes on after the code that was watched, and may step there"
    LOADED = "its values were loaded, so it may be frozen on purpose"
    FIXED_FEATURES = (
        "it is the greater part of its model and comes before all that is trained, as a backbone does"
    )
    BESIDE = "it runs beside the trained model, so it may only provide targets"
    SPARE = "it is a spare part of a ready-made model, the rest of which runs"
    NOT_CHOSEN = "it is one of several to choose from, and may just not have been chosen"
    PARTLY_SEEN = "the run ended early or was compiled, so a use of it may not have been seen"
    SWITCHED_OFF = "a zero factor, a choice or a term that is already zero does this, which may be on purpose"
    BRIEF = "it has not lasted long enough, from the start of training, to tell"
    ONLY_VALUE = (
        "it is stopped so that only its value is used: as a target, or in a straight-through estimator"
    )
    TWIN = "it is stopped on purpose, and the same computation is in the loss with its graph"
    METRIC = "its output is read as a number outside training, so it may be only a metric"
    LIBRARY = "it is a library's, and spoils no gradient here"
    FIRST_ORDER = "the update is still differentiated to first order, as in first-order MAML"
    LOGGED = "it is read as a number, so it may be only a metric"
    BY_PRODUCT = "it is handed on, or comes from a layer, so it may be a by-product that is not always wanted"
    NOT_CUT = "it does not depend on what this pass trains, so it may be there only to complete a formula"
    PERTURBED = "it was first used only to perturb the weights, so the two gradients may be meant to add"
    SHARED = "it may be meant to learn from both losses"
    NO_EFFECT = "it changed no gradient in the steps that were traced, so it may only measure a norm"
    LINEAR_UPDATE = "SGD's updates add up, so the sum is that of one tied weight"
    REASSIGNED = "the script itself assigned a new parameter, so it may be untied on purpose"
    OWN_OPTIMIZER = "the optimizer is not torch's, and may carry the rounding errors over to later steps"
    OWN_AVERAGING = (
        "DistributedDataParallel's own averaging is not in use for it, so the ranks may differ on purpose"
    )
    CYCLE = "only a reference cycle holds them, which Python's collector breaks from time to time"
    STILL_USABLE = "no backward pass has freed these graphs, so one may be still to come"


class Effect(Enum):
    """A row of the table: the severity, what was seen, and the signs that make it a note."""

    FAILED = "error", "Torch raised, or refused a transform."
    WRONG = (
        "error",
        "A derivative is wrong, or another runs in its place.",
        *(Sign.SURROGATE, Sign.SLIGHT, Sign.CONSTANT_SLOPE, Sign.NOTHING_TRAINED),
    )
    MISAPPLIED = (
        "error",
        "A step applies a gradient that is stale, doubled or wrongly scaled.",
        Sign.PERTURBED,
    )
    DIVERGED = "error", "Ranks that should hold one model hold different weights.", Sign.OWN_AVERAGING
    NONFINITE = "error", "A gradient is NaN or infinite.", Sign.RECOVERED
    NO_GRADIENT = (
        "error",
        "A tensor that is trained or asked about goes into a loss, and no gradient can come back to it.",
        *(Sign.EVAL_MODE, Sign.EARLIER_PHASE, Sign.RECURRENCE),
    )
    NOT_APPLIED = "error", "A tensor is trained, and its update never happens.", Sign.PICKED_OUT, Sign.EXCERPT
    LEFT_OUT = (
        "warning",
        "A parameter gets gradients, and no optimizer holds it.",
        *(Sign.LOADED, Sign.PICKED_OUT, Sign.FIXED_FEATURES, Sign.BESIDE),
    )
    UNUSED = "warning", "A trained tensor is seen in no loss.", Sign.SPARE, Sign.NOT_CHOSEN, Sign.PARTLY_SEEN
    ZERO = (
        "warning",
        "A trained tensor's gradient is zero at the values it has.",
        Sign.SWITCHED_OFF,
        Sign.BRIEF,
    )
    WEAKENED = (
        "warning",
        "Tensors still train, but a term of the loss, a rule's derivative or most batches give them nothing.",
        *(Sign.ONLY_VALUE, Sign.TWIN, Sign.METRIC, Sign.NOT_CHOSEN),
        *(Sign.SWITCHED_OFF, Sign.BRIEF, Sign.FIRST_ORDER, Sign.NOT_CUT),
    )
    WASTED = (
        "warning",
        "A result with a graph, a hook or a clip has no effect on any step.",
        *(Sign.LOGGED, Sign.BY_PRODUCT, Sign.NO_EFFECT),
    )
    DISTORTED = (
        "warning",
        "An update includes another loss's gradient, is clipped early, uses overwritten values, or unties weights.",
        *(Sign.SHARED, Sign.LINEAR_UPDATE, Sign.REASSIGNED),
    )
    ROUNDED = "warning", "A trained tensor's updates are lost to rounding.", Sign.OWN_OPTIMIZER
    LEAK = "warning", "The graphs of past steps pile up.", Sign.STILL_USABLE, Sign.CYCLE, Sign.LIBRARY
    NOTHING = "warning", "Nothing was differentiated."
    FRAGILE = (
        "warning",
        "No gradient is spoiled, but a rule slows compiled code, or changes a cotangent that nothing else holds.",
        Sign.LIBRARY,
    )
    CAST = "note", "Autograd casts a gradient to another dtype."

    def __init__(self, severity: Severity, seen: str, *unless: Sign) -> None:
        self.severity, self.seen, self.unless = severity, seen, unless

    def judge(self, signs: Collection[object]) -> tuple[Severity, Sign | None]:
        """The severity of this effect, and the sign that lowered it. Only the signs in its row count."""
        sign = next((each for each in self.unless if each in signs), None)
        return "note" if sign else self.severity, sign
