"""`Analysis`: the facts of one run, and what several causes derive from them, each worked out once."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

from torchrules.diagnostics._analysis.cuts import Blame, Cut, CutSearch
from torchrules.diagnostics._analysis.escapes import SourceLinks
from torchrules.diagnostics._analysis.graph import STOPS, ancestry, leaves_behind, leaves_used_by
from torchrules.diagnostics._analysis.ledger import Ledger
from torchrules.diagnostics._analysis.parameters import (
    LATE_STEPS,
    missing_gradients,
    outlasts_a_step,
    trained_indirectly,
    wants_gradient_from,
)
from torchrules.diagnostics._analysis.rules import rules_fired_in
from torchrules.diagnostics._record.facts import (
    FailedPasses,
    LeafFacts,
    Pass,
    RuleCall,
    RuleFacts,
    RunFacts,
    Term,
    Value,
)
from torchrules.diagnostics._record.stacks import Stack, user_site

#: A run that is cut short before this many passes may not have got to the loss that uses a rule.
_WARM_UP_PASSES = 8
#: Fewer failures in a row may be bad batches, or a demonstration.
_LASTING_FAILURES = 8


@dataclass
class Question:
    """The leaves or the rule that a failed assertion asks about. They are reported even without an alarm."""

    leaves: frozenset[LeafFacts] = frozenset()
    rule: RuleFacts | None = None


class Analysis:
    """What every cause is given. It holds only what was observed, so no cause depends on another."""

    def __init__(self, run: RunFacts, question: Question, blame: Callable[[Cut], Blame]) -> None:
        self.run = run
        self.question = question
        #: Gives the line and the hint for a cut, from whichever cause recognises it.
        self.blame = blame
        self.links = SourceLinks()
        #: The failures that the script caught, if its last passes all raised at one line.
        self.swallowed = _lasting_failures(run)
        #: The pass whose failure ended the script, or else one of the swallowed ones. No other failure counts.
        self.fatal = _pass_among(self.swallowed, run) if self.swallowed else _fatal_pass(run, question)
        #: The passes that were traced.
        self.passes = [each for each in run.passes if each.roots and (not each.failed or each is self.fatal)]
        #: The rules and Functions that are not torch's own.
        self.rules = [rule for rule in run.rules.values() if rule.whose != "torch"]
        self._searches: dict[Pass, CutSearch] = {}

    def search(self, during: Pass) -> CutSearch:
        if during not in self._searches:
            self._searches[during] = CutSearch(during, self.links)
        return self._searches[during]

    def values_in(self, during: Pass) -> list[Value]:
        """The loss of this pass and the values that it was computed from, with or without their graph."""
        return self.search(during).values

    def loss_values(self) -> Iterator[Value]:
        """The values that went into any traced loss, with or without their graph."""
        for during in self.passes:
            yield from self.values_in(during)

    def passes_like(self, during: Pass) -> list[Pass]:
        """The traced passes from the same call of `backward` as this one, itself included."""
        return [each for each in self.passes if each.stack == during.stack]

    def stacks_feeding(self, leaves: Collection[LeafFacts]) -> set[Stack]:
        """The stacks of the traced passes that gave one of these leaves a gradient."""
        return {during.stack for during in self.passes if not during.received.isdisjoint(leaves)}

    def missing_or_zero(self, leaves: Iterable[LeafFacts]) -> list[LeafFacts]:
        """Those of the leaves whose gradient is missing or zero."""
        return [leaf for leaf in leaves if leaf.gradients["zero"].streak or leaf in self.missing]

    def crashed_with(self, words: str) -> bool:
        return self.run.crash is not None and words in self.run.crash.message

    def is_trained(self, leaf: LeafFacts) -> bool:
        """Whether the leaf's gradients are applied: by an optimizer, or where there is none, by the script."""
        is_kept = (
            leaf.is_parameter
            or leaf in self._weights
            or (leaf.values["changed"] and not leaf.events["asked for"])
        )
        return bool(leaf.optimizers or leaf in self._trained_indirectly or (is_kept and self.is_wanted(leaf)))

    def is_wanted(self, leaf: LeafFacts) -> bool:
        """Whether the script wants the leaf's gradient: for training, a sampler or a search over inputs."""
        return bool(
            leaf.optimizers or leaf.events["asked for"] or (leaf.gradients and not self.run.optimizers)
        )

    @functools.cached_property
    def training(self) -> list[Pass]:
        """The traced passes that give a gradient to something trained."""
        return [during for during in self.passes if any(map(self.is_trained, during.received))]

    @functools.cached_property
    def _trained_indirectly(self) -> set[LeafFacts]:
        return trained_indirectly(self.run)

    @functools.cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.run.journal)

    def trained_by(self, term: Term) -> list[LeafFacts]:
        """The trained leaves to which the term gives a gradient, unless that was only ever seen to be cleared."""
        stack = term.during.stack
        wasted = self.ledger.discarded[stack] - self.ledger.applied[stack]
        return [leaf for leaf in term.reaches if self.is_trained(leaf) and leaf not in wasted]

    def feeds(self, earlier: set[LeafFacts], later: set[LeafFacts]) -> bool:
        """Whether an op that uses one of the `later` leaves takes a value computed from an `earlier` one."""
        layers = {leaf.owner for leaf in later if leaf.owner and not leaf.owner.children}
        users = [
            value
            for during in self.passes
            for value in during.reached
            if value.module in layers or not later.isdisjoint(leaves_used_by(value))
        ]
        return not earlier.isdisjoint(leaves_behind(*users))

    @functools.cached_property
    def _weights(self) -> set[LeafFacts]:
        """The inputs of `autograd.grad` that stand in for a layer's parameters, as under `functional_call`."""
        return {
            leaf
            for during in self.passes
            for value in (during.reached if during.asked else ())
            if value.module and value.module.leaves
            for parent in value.parents
            if (leaf := during.asked.get(parent))
            and any(own.shape == leaf.shape for own in value.module.leaves)
        }

    def any_missing(self, leaves: Iterable[LeafFacts]) -> bool:
        return any(leaf in self.missing for leaf in leaves)

    @functools.cached_property
    def missing(self) -> dict[LeafFacts, int]:
        """The leaves that should have had a gradient, each with the last pass that gave it one."""
        return missing_gradients(self.run, self.fatal, self.question.leaves, self.ledger.filled_from_outside)

    @functools.cached_property
    def cuts(self) -> list[Cut]:
        """The cuts to blame for the leaves that went into a loss and have no gradient."""
        found: list[Cut] = []
        waiting = set(self.missing)
        # A generator is rightly cut off from the critic's loss, so its own loss is looked at first.
        for own_only, during in itertools.product((True, False), reversed(self.passes)):
            wanted = {leaf for leaf in waiting if self._expects(leaf, during, own_only)}
            for cut in self.search(during).cuts_blocking(wanted) if wanted else ():
                waiting.difference_update(cut.leaves)
                if not _is_replacement(cut) and not _is_an_earlier_result(cut):
                    found.append(cut)
        return found

    @functools.cached_property
    def cut_off(self) -> set[LeafFacts]:
        """The leaves whose missing gradient some cut explains."""
        return {leaf for cut in self.cuts for leaf in cut.leaves}

    @functools.cached_property
    def unused(self) -> list[LeafFacts]:
        """The leaves that have no gradient and were seen in no loss."""
        return [leaf for leaf in self.missing if leaf not in self.cut_off]

    def _expects(self, leaf: LeafFacts, during: Pass, own_only: bool) -> bool:
        """Whether this pass should have given the leaf its missing gradient."""
        if during.index <= self.missing[leaf]:
            return False
        return leaf in self.question.leaves or wants_gradient_from(leaf, during, self.run, own_only=own_only)

    def owes_a_derivative(self, rule: RuleFacts) -> bool:
        """Whether the user wrote a derivative for the rule, and no failed pass kept it from running."""
        return rule.whose == "user" and rule.has_derivative and not self.fatal

    @functools.cached_property
    def idle_rule_cuts(self) -> list[tuple[RuleCall, Cut]]:
        """For each rule that fed a loss without its derivative running, the latest such call and its cut."""
        idle = (rule for rule in self.rules if rule is self.question.rule or self._is_idle(rule))
        return [found for rule in idle for found in itertools.islice(self._cut_calls(rule), 1)]

    def _is_idle(self, rule: RuleFacts) -> bool:
        """Whether the rule's derivative has never run, or has stopped running in the loss where it used to."""
        if not self.owes_a_derivative(rule):
            return False
        if rule.never_fired:
            return not self.run.cut_short or self.run.backward_passes > _WARM_UP_PASSES
        last = next((each for each in reversed(self.passes) if rule in rules_fired_in(each)), None)
        if last is None:
            return False
        later = [each.index for each in self.passes_like(last) if each.index > last.index]
        return bool(later) and rule.totals.last_fired < later[0] and later[-1] - later[0] + 1 >= LATE_STEPS

    def _cut_calls(self, rule: RuleFacts) -> Iterator[tuple[RuleCall, Cut]]:
        """The rule's calls whose outputs a cut kept from their gradient, latest pass first, each with that cut."""
        is_asked = rule is self.question.rule
        for during in reversed(self.passes):
            for call in during.calls:
                if call.rule is not rule or not during.reached.isdisjoint(call.outputs):
                    continue
                cuts = (self.search(during).cut_around(output) for output in call.outputs if output.live)
                cut = next(filter(None, cuts), None)
                if cut and (is_asked or any(map(self.is_wanted, leaves_behind(cut.source)))):
                    yield call, cut

    def differentiated_twice(self, rule: RuleFacts) -> Pass | None:
        """A pass whose loss was computed from the result of this rule's backward."""
        for during in self.passes if rule.events["create_graph"] else ():
            values = ancestry(during.roots, lambda value, _: value.op not in STOPS)
            derivatives = (value.derivative for value in values if value.derivative)
            if any(each.create_graph and rule in each.rules for each in derivatives):
                return during
        return None


def _lasting_failures(run: RunFacts) -> FailedPasses | None:
    """The failures at the line where the script's last passes all raised, if it caught enough of them."""
    if run.crash or run.is_excerpt or not run.passes:
        return None
    known = run.failures.get(user_site(run.passes[-1].stack))
    is_lasting = known and known.after == run.backward_passes and known.in_a_row >= _LASTING_FAILURES
    # A search for the largest batch may end in any number of these.
    return known if known and is_lasting and "memory" not in known.reason.lower() else None


def _pass_among(failures: FailedPasses, run: RunFacts) -> Pass:
    """The first of the last row of failed passes that was traced, or else the last."""
    last = run.passes[-1]
    row = (each for each in run.passes if each.index > failures.after and each.stack == last.stack)
    return next((each for each in row if each.traced), last)


def _fatal_pass(run: RunFacts, question: Question) -> Pass | None:
    """The last pass, if it raised the exception that ended the script or failed an assertion."""
    if not run.passes or not (last := run.passes[-1]).failed:
        return None
    if run.crash is None:
        return last if question.leaves or question.rule else None
    raised_there = any(site in run.crash.stack for site in last.stack[:1])
    return last if raised_there and last.index > run.backward_passes else None


def _is_replacement(cut: Cut) -> bool:
    """Whether the cut copied values once, into parameters that have replaced the originals ever since."""
    makers = ("Parameter", "overwrite") if cut.is_stored else ("Parameter",)
    copies = [value.leaf for value in cut.untracked_path() if value.op in makers and value.leaf]
    stands_in = any(outlasts_a_step(copy) and not copy.optimizers for copy in copies)
    return stands_in and any(leaf.optimizers for leaf in cut.leaves)


def _is_an_earlier_result(cut: Cut) -> bool:
    """Whether the cut value is data from an earlier step, whose leaves no optimizer goes on training."""
    is_old = cut.value.epoch < cut.during.index - 1
    return is_old and all(leaf.gradients and not leaf.optimizers for leaf in cut.leaves)
