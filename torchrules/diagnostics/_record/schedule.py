"""When to trace every op, when to check a backward pass for symptoms, and when only to count."""

from collections.abc import Callable, Hashable, Iterable

from torchrules.diagnostics._record.facts import LeafFacts, OptimizerFacts, Pass, RunFacts, count_elements
from torchrules.diagnostics._record.stacks import Site

#: The first passes are traced in full, and more of them while that is cheap.
FIRST_PASSES = 3
CHEAP_PASSES = 24
CHEAP_OPS = 3000
CHEAP_ELEMENTS = 100_000
#: Tracing goes on until each optimizer has taken this many steps, or for this many passes.
FIRST_STEPS, ACCUMULATING_PASSES = 2, 40
#: How many passes are traced after something changed.
WINDOW = 4
#: Windows are rationed, so that a script that is different on every step stays fast.
FREE_WINDOWS = 6
PASSES_FOR_A_WINDOW = 200
#: Otherwise these passes are checked, and then one in so many. Primes do not fall in step with a script's cycles.
EARLY_CHECKS = (17, 61, *range(97, 1000, 97))
CHECK_EVERY = 389
_MOST_SEEN = 100_000


class Schedule:
    """Decides what is done in each backward pass, and calls `changed` when `tracing` changes."""

    def __init__(self, run: RunFacts, *, trace_all: bool, changed: Callable[[], None]) -> None:
        self.tracing = True
        #: Until this many passes have run, a pass whose shape is in `seen` is routine.
        self.quiet_until = 0
        self.seen: set[Hashable] = set()
        self._run = run
        self._trace_all = trace_all
        self._changed = changed
        #: What tracing has cost: the ops so far, and the most gradient elements in one of the first passes.
        self._ops = self._elements = 0
        self._trace_until = FIRST_PASSES
        self._await_steps_until = ACCUMULATING_PASSES
        self._thorough_until = 1
        self._check_until = 2 * WINDOW
        self._windows = {"novelty": 0, "symptom": 0, "phase": 0}

    @property
    def thorough(self) -> bool:
        """Whether the coming pass measures every op and every node."""
        return self._run.backward_passes < self._thorough_until

    def checks(self, shape: Hashable) -> bool:
        """Whether to check the coming pass. A `shape` not seen before means that the program has changed."""
        return self._traces_as_new(shape) or self._run.backward_passes >= self._next_check()

    def novelty(self, shape: Hashable) -> None:
        """Trace the next passes if `shape`, which describes something that the script does, is new."""
        if self._traces_as_new(shape):
            self._update_tracing()

    def new_phase(self, site: Site) -> None:
        """Trace the next passes, since a new line lists the parameters, perhaps to freeze, copy or prune them."""
        if self.tracing or self._open_window("phase"):
            self._update_tracing()
        self._remember(site)

    def first_step(self, optimizer: OptimizerFacts) -> None:
        """Trace the first steps of an optimizer that starts late, unless its line has made one before."""
        was_tracing = self.tracing
        if self._traces_as_new((optimizer.kind, optimizer.born)) and not was_tracing:
            self._await_steps_until = self._run.backward_passes + ACCUMULATING_PASSES
            self._update_tracing()

    def symptom(self, which: Hashable) -> None:
        """Trace the next passes thoroughly, since something looks wrong, unless this symptom was traced before."""
        will_measure = self._run.backward_passes + 2 <= self._thorough_until
        if which not in self.seen and (will_measure or self._open_window("symptom")):
            self._remember(which)
            self._thorough_until = max(self._thorough_until, self._trace_until - 1)
            self._update_tracing()

    def review(self, checked: Pass) -> None:
        """Trace more if a checked pass shows a symptom or a step is still to come, and less if all is well."""
        if checked.traced and checked.index < FIRST_PASSES:
            self._elements = max(self._elements, count_elements(checked.received))
        for leaf in checked.received:
            zero = leaf.gradients["zero"]
            unexplained_zero = zero.streak and zero.detail is None
            if unexplained_zero or (leaf.gradients["nonfinite"].streak in (1, 2) and not checked.traced):
                self.symptom((leaf, "zero" if zero.streak else "nonfinite"))
            elif zero.streak in (4, 16):
                self.symptom((leaf, "zero", zero.streak))
        passes = self._run.backward_passes
        if checked.index == FIRST_PASSES - 1 and _is_steady(self._run):
            if self._trace_until == FIRST_PASSES:  # A third pass would show nothing new.
                self._trace_until, self._check_until = FIRST_PASSES - 1, 0
        elif (
            checked.traced
            and checked.index > 1
            and passes < self._await_steps_until
            and _awaits_a_step(self._run)
        ):
            self._trace_until = max(self._trace_until, passes + 2)

    def notice_absences(self, checked: Pass, leaves: Iterable[LeafFacts]) -> None:
        """Trace the next passes if one of these leaves has stopped getting gradients."""
        for leaf in leaves:
            if leaf.gradients.times > 1 and leaf not in checked.received:
                self.symptom((leaf, "absent"))

    def check_again(self, passes: int) -> None:
        """Check every pass until this many have run."""
        self._check_until = max(self._check_until, passes)
        self.quiet_until = self._next_check()

    def after_pass(self, ops: int) -> None:
        """Take note of a pass and its number of traced ops, and decide about the next."""
        self._ops += ops
        if self.tracing or self._run.backward_passes < self._trace_until:
            self._update_tracing()
        self.quiet_until = self._next_check()

    def give_up(self) -> None:
        """Stop tracing, since too much happened without a backward pass. The next pass starts a new window."""
        self._trace_until = max(self._trace_until, self._run.backward_passes + 2)
        self.tracing, self.quiet_until = False, 0
        self._changed()

    def _next_check(self) -> int:
        """How many passes will have run before the next one that is checked, if nothing changes."""
        passes = self._run.backward_passes
        if self.tracing or passes < self._check_until:
            return passes
        later = (passes // CHECK_EVERY + 1) * CHECK_EVERY
        return next((number for number in EARLY_CHECKS if number > passes), later) - 1

    def _traces_as_new(self, shape: Hashable) -> bool:
        """Make sure that a `shape` not seen before is traced, if the ration allows it, and say whether it is."""
        if shape in self.seen or not (self.tracing or self._open_window("novelty")):
            return False
        self._remember(shape)
        return True

    def _remember(self, what: Hashable) -> None:
        if len(self.seen) < _MOST_SEEN:
            self.seen.add(what)

    def _open_window(self, reason: str) -> bool:
        """Start a window of traced passes if the ration allows it, and say whether it did."""
        passes = self._run.backward_passes
        if self._windows[reason] >= FREE_WINDOWS + passes // PASSES_FOR_A_WINDOW:
            return False
        self._windows[reason] += 1
        self._trace_until = passes + WINDOW + (reason == "novelty")
        self._check_until = max(self._check_until, passes + 4 * WINDOW)
        self.quiet_until = 0
        return True

    def _update_tracing(self) -> None:
        passes = self._run.backward_passes
        cheap = passes < CHEAP_PASSES and self._ops < CHEAP_OPS and self._elements < CHEAP_ELEMENTS
        wanted = self._trace_all or cheap or passes < self._trace_until
        if wanted != self.tracing:
            self.tracing, self.quiet_until = wanted, 0
            self._changed()


def _awaits_a_step(run: RunFacts) -> bool:
    """Whether an optimizer that is given gradients has yet to take its first few steps."""
    waiting = (each for each in run.optimizers if each.steps < FIRST_STEPS)
    return any(leaf.gradients for each in waiting for leaf in each.leaves)


def _is_steady(run: RunFacts) -> bool:
    """Whether the passes so far were alike, and gave every trainable leaf a healthy gradient for its optimizer."""
    is_well = all(
        leaf.gradients["finite"].streak + leaf.gradients["unreadable"].streak == len(run.passes)
        and leaf.steps["applied"]
        for leaf in run.leaves
        if leaf.trainable
    )
    has_more_to_show = (
        run.graph_ends
        or any(len(terms) > 1 for terms in run.terms.values())
        or any(entry and entry.kind == "clip" and not entry.after for entry in run.journal)
    )
    return (
        is_well
        and not has_more_to_show
        and len({each.stack for each in run.passes}) == len(run.node_sites) == 1
    )
