"""When to trace every op, when to check a backward pass for symptoms, and when only to count."""

from collections.abc import Callable, Hashable

#: The first passes are traced in full, and more of them while that is cheap.
FIRST_PASSES = 3
CHEAP_PASSES = 56
CHEAP_OPS = 3000
CHEAP_ELEMENTS = 100_000
#: How many passes are traced after something changed.
WINDOW = 4
#: Otherwise one pass in this many is checked. A prime does not fall in step with a script's own cycles.
CHECK_EVERY = 97


class Schedule:
    def __init__(self, *, trace_all: bool, changed: Callable[[], None]) -> None:
        self.tracing = True
        #: The most gradient elements that one pass had to be checked for.
        self.elements = 0
        self._trace_all = trace_all
        self._changed = changed
        self._passes = 0
        self._ops = 0
        self._trace_until = FIRST_PASSES
        self._thorough_until = 1
        self._check_until = 0
        self._seen: set[Hashable] = set()
        self._windows = {"novelty": 0, "symptom": 0}

    @property
    def thorough(self) -> bool:
        """Whether the coming pass measures every op and every node."""
        return self._passes < self._thorough_until

    def checks(self, shape: Hashable) -> bool:
        """Whether to check the coming pass. A `shape` not seen before means that the program has changed."""
        if shape not in self._seen and (self.tracing or self._open("novelty")):
            self._remember(shape)
            return True
        number = self._passes + 1
        sampled = number % CHECK_EVERY == 0 or number.bit_count() == 1
        return sampled or self.tracing or number <= self._check_until

    def novelty(self, shape: Hashable) -> None:
        """Trace the next passes if this was not seen before."""
        if shape not in self._seen and (self.tracing or self._open("novelty")):
            self._remember(shape)
            self._switch()

    def symptom(self, which: Hashable) -> None:
        """Something looks wrong: trace the next passes, unless this very thing was traced before."""
        if which not in self._seen and (self._passes + 2 <= self._thorough_until or self._open("symptom")):
            self._remember(which)
            self._thorough_until = max(self._thorough_until, self._trace_until - 1)
            self._switch()

    def _remember(self, what: Hashable) -> None:
        if len(self._seen) < 100_000:
            self._seen.add(what)

    def _open(self, reason: str) -> bool:
        """Windows are rationed, so that a script that is different on every step stays fast."""
        if self._windows[reason] >= 6 + self._passes // 200:
            return False
        self._windows[reason] += 1
        self._trace_until = self._passes + WINDOW + (reason == "novelty")
        self._check_until = self._passes + 4 * WINDOW
        return True

    def after_pass(self, ops: int) -> None:
        self._passes += 1
        self._ops += ops
        if self.tracing or self._passes < self._trace_until:
            self._switch()

    def give_up(self) -> None:
        """Too much happened without a backward pass. The next one starts a new window."""
        self._trace_until = max(self._trace_until, self._passes + 2)
        self.tracing = False
        self._changed()

    def _switch(self) -> None:
        cheap = self._passes < CHEAP_PASSES and self._ops < CHEAP_OPS and self.elements < CHEAP_ELEMENTS
        wanted = self._trace_all or cheap or self._passes < self._trace_until
        if wanted != self.tracing:
            self.tracing = wanted
            self._changed()
