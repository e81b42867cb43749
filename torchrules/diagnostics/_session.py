"""One run under the doctor: records it, and says what was wrong."""

import sys
import time
import traceback
from collections.abc import Callable, Iterable

import torch

from torchrules._events import Mode
from torchrules._torch.probes import unobserved
from torchrules.diagnostics._analysis import Question
from torchrules.diagnostics._answers import about_leaves, about_rule
from torchrules.diagnostics._findings import analyse, diagnose
from torchrules.diagnostics._findings.ranks_diverge import Replica, replicas
from torchrules.diagnostics._model import Finding, Report, RuleCounts, counted
from torchrules.diagnostics._overview.gradient_sizes import gradient_sizes
from torchrules.diagnostics._overview.module_graph import module_graph
from torchrules.diagnostics._overview.term_tables import term_tables
from torchrules.diagnostics._record.crash import describe_crash, frames_of
from torchrules.diagnostics._record.patches.counting import RunCounter
from torchrules.diagnostics._record.recorder import Recorder
from torchrules.diagnostics._record.schedule import FIRST_STEPS
from torchrules.diagnostics._record.sites import adopt, disown, frames_from
from torchrules.diagnostics._writing import wording

#: Errors are announced after this many passes and seconds, and then each time the passes have doubled.
FIRST_ANNOUNCEMENT = 8
QUIET_SECONDS = 2.0

_NOT_COMPARABLE = (
    "its forward could not be run again at nearby inputs, so try `torchrules.testing.check` on fixed inputs"
)
_COMPILED = "the inside of compiled code; run with TORCH_COMPILE_DISABLE=1 to see it"


class Session:
    """Records one run and diagnoses it. Sessions nest.

    An exception in the doctor ends the recording and sets `Report.failure`, and the script goes on.
    """

    def __init__(
        self,
        *,
        verify: bool = False,
        trace_all: bool = False,
        source: Iterable[str] = (),
        is_excerpt: bool = False,
        on_backward: Callable[[int], None] | None = None,
        on_finding: Callable[[Finding], None] | None = None,
    ) -> None:
        self._verify = verify
        #: Whether any code of each package was met.
        self._source = dict.fromkeys(sorted(source), False)
        self._on_backward = on_backward
        self._on_finding = on_finding
        self._counter = RunCounter()
        self._counter.on_failure = self._fail
        self._recorder = Recorder(
            self._counter, verify=verify, trace_all=trace_all, on_pass=self._after_pass, on_failure=self._fail
        )
        self._run = self._recorder.run
        self._run.is_excerpt = is_excerpt
        self._started = time.monotonic()
        self._failure: str | None = None
        #: Once it has stopped, what this rank gives to the comparison between ranks.
        self.replicas: list[Replica] = []
        self._announced: set[object] = set()
        self._next_announcement = FIRST_ANNOUNCEMENT

    def start(self) -> None:
        try:
            adopt(self._source)
            self._counter.start()
            self._recorder.start()
        except Exception as fault:
            self._fail(fault)

    def stop(self, error: BaseException | None = None) -> Report:
        """Undo every patch and report. `error` is the exception that ended the user's code."""
        run = self._run
        report = Report(backward_passes=run.backward_passes, rules=self._counter.totals())
        try:
            self._recorder.stop()
            self._counter.stop()
            self._conclude(report, error)
        except Exception as fault:
            self._fail(fault)
        self._recorder.release()
        disown(self._source)
        report.unseen, report.failure = list(run.unseen), self._failure
        return report

    def _conclude(self, report: Report, error: BaseException | None) -> None:
        run, recorder = self._run, self._recorder
        run.cut_short = error is not None or self._failure is not None
        with unobserved():
            if isinstance(error, Exception):
                run.crash = describe_crash(error, recorder.rules)
            recorder.settle([*reversed(frames_from(sys._getframe())), *(frames_of(error) if error else ())])
        if recorder.verifier is not None:
            recorder.verifier.compare_all()
        if run.compiled_calls:
            run.could_not_see(_COMPILED)
        if not run.backward_passes and not (run.differentiated_otherwise or run.cut_short or run.failures):
            run.could_not_see("any gradient, since no backward pass ran in this process")
        self._list_unchecked()
        analysis = analyse(run)
        report.findings, report.terms = diagnose(analysis), term_tables(analysis)
        self.replicas = list(replicas(analysis))
        report.graph, report.gradients = module_graph(run), gradient_sizes(run)

    def _list_unchecked(self) -> None:
        """Add to the report the uncompared derivatives, untraced steps, caught failures and unmet `source` packages."""
        rules = [
            self._recorder.rules.of(cls) for cls, runs in self.counts().items() if runs.vjp != 0 or runs.jvp
        ]
        for rule in rules if self._run.backward_passes or self._run.differentiated_otherwise else ():
            if rule.comparisons is None and rule.has_derivative and not rule.is_surrogate:
                why = rule.events["not replayed"].detail
                way = _NOT_COMPARABLE if self._verify else "--verify compares it with finite differences"
                way = f"{why}; {way}" if why and not self._verify else way
                self._run.could_not_see(f"whether {rule.name}'s derivative is right; {way}")
        for optimizer in self._run.optimizers:
            traced = sum(
                entry.kind == "step" and entry.optimizer is optimizer for entry in self._run.journal if entry
            )
            if (
                optimizer.longest_pause > 1
                and not optimizer.raised
                and traced < min(optimizer.steps, FIRST_STEPS)
            ):
                self._run.could_not_see(
                    f"the order of clearing, clipping and {wording.step_name(optimizer)}, which came after the traced "
                    "passes; --trace all checks it"
                )
        for site, failures in self._run.failures.items():
            ended_the_script = self._run.crash is not None and failures.after == self._run.backward_passes
            if caught := failures.times - ended_the_script:
                where = f" at {wording.site_name(site)}" if site else ""
                passes = counted(caught, "backward pass")
                self._run.could_not_see(f"{passes} that raised{where}, the last with {failures.reason}")
        for package in (name for name, was_met in self._source.items() if not was_met):
            self._run.could_not_see(f"any code of {package}, which is given as a source; check its name")

    def count(self, rule: type, mode: Mode) -> int | None:
        return self._counter.count(rule, mode)

    def counts(self) -> dict[type, RuleCounts]:
        return self._counter.counts()

    def why_not(self, rule: type) -> list[Finding]:
        """The findings that say why this rule's derivative has not run so far."""
        facts = self._recorder.rules.of(rule)
        return about_rule(self._ask(Question(rule=facts)), facts)

    def why_no_gradient(self, tensors: Iterable[torch.Tensor]) -> list[Finding]:
        """The findings that say why these tensors have had no gradient so far, or one that is not finite."""
        recorder, tensors = self._recorder, list(tensors)
        leaves = [recorder.leaves.enlist(recorder.leaves.of(tensor)) for tensor in tensors if tensor.is_leaf]
        with unobserved():
            others = [recorder.values.known(tensor) for tensor in tensors if not tensor.is_leaf]
        found = self._ask(Question(leaves=frozenset(leaves)))
        return about_leaves(found, leaves, others, self._run)

    def _ask(self, question: Question) -> list[Finding]:
        try:
            with unobserved():
                self._recorder.settle(frames_from(sys._getframe())[::-1])
            return diagnose(analyse(self._run, question))
        except Exception as fault:
            self._fail(fault)
            return []

    def _after_pass(self) -> None:
        passes = self._run.backward_passes
        if self._on_finding is not None and passes >= self._next_announcement:
            self._next_announcement = 2 * passes
            if time.monotonic() - self._started >= QUIET_SECONDS:
                self._announce(self._on_finding)
        if self._on_backward is not None:
            self._on_backward(passes)

    def _announce(self, listener: Callable[[Finding], None]) -> None:
        try:
            for finding in diagnose(analyse(self._run)):
                key = finding.code, finding.location and (finding.location.file, finding.location.line)
                if finding.severity == "error" and key not in self._announced:
                    self._announced.add(key)
                    listener(finding)
        except Exception as fault:
            self._fail(fault)

    def _fail(self, fault: Exception) -> None:
        if self._failure is None:
            self._failure = "".join(traceback.format_exception(fault))
            self._recorder.stop()
            self._counter.stop()
