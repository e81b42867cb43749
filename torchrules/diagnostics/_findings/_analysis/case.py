"""One run, as the causes see it. A cause claims what it explains, so that no later one reports it again."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from torchrules.diagnostics._findings._analysis.blame import Blame
from torchrules.diagnostics._findings._analysis.cut import Cut
from torchrules.diagnostics._findings._analysis.escapes import Links
from torchrules.diagnostics._findings._analysis.history import History
from torchrules.diagnostics._findings._analysis.leaves import outlasts_a_step
from torchrules.diagnostics._findings._analysis.starvation import starved_leaves, wants_gradient_from
from torchrules.diagnostics._record.facts import Leaf, Pass, RuleFacts, Run, Value


@dataclass
class Question:
    """What a failed assertion asks about. That is answered even where the doctor alone would keep quiet."""

    leaves: frozenset[Leaf] = frozenset()
    rule: RuleFacts | None = None


class Case:
    def __init__(self, run: Run, question: Question, blame: Callable[[Cut], Blame]) -> None:
        self.run = run
        self.question = question
        #: The account of a cut, by whichever cause recognises it.
        self.blame = blame
        self.links = Links()
        self.claimed: set[Leaf | RuleFacts | Pass] = set()
        #: The pass whose failure ended the script. Failures that the script caught are its own business.
        self.fatal = _fatal_pass(run, question)
        #: The passes that were traced.
        self.passes = [each for each in run.passes if each.roots and (not each.failed or each is self.fatal)]
        #: Apart from torch's own.
        self.rules = [rule for rule in run.rules.values() if rule.whose != "torch"]
        self._histories: dict[Pass, History] = {}

    def history(self, during: Pass) -> History:
        if during not in self._histories:
            self._histories[during] = History(during, self.links)
        return self._histories[during]

    def loss_values(self) -> Iterator[Value]:
        """What went into any loss, with or without its graph."""
        for during in self.passes:
            yield from self.history(during).values

    def passes_like(self, during: Pass) -> list[Pass]:
        """Those of the same call of `backward`, itself among them."""
        return [each for each in self.passes if each.stack == during.stack]

    def unclaimed(self, leaves: Iterable[Leaf]) -> list[Leaf]:
        return [leaf for leaf in leaves if leaf not in self.claimed]

    def claim_victims(self, leaves: Iterable[Leaf]) -> None:
        """Behind a bypassed rule, a gradient that is missing or zero needs no finding of its own."""
        self.claimed.update(leaf for leaf in leaves if leaf.zero_streak or leaf in self.starved)

    def unexplained_fatal(self) -> Pass | None:
        is_explained = self.fatal in self.claimed or not self.claimed.isdisjoint(self.starved)
        return None if is_explained else self.fatal

    def crashed_with(self, words: str) -> bool:
        return self.run.crash is not None and words in self.run.crash.message

    def is_trained(self, leaf: Leaf) -> bool:
        """Whether the script means to train it, as far as can be told."""
        return bool(leaf.optimizers) or leaf.asked or (not self.run.optimizers and leaf.receipts > 0)

    def any_starved(self, leaves: Iterable[Leaf]) -> bool:
        return any(leaf in self.starved for leaf in leaves)

    @functools.cached_property
    def starved(self) -> dict[Leaf, int]:
        """The leaves that should have had a gradient, each with the last pass that gave it one."""
        return {**starved_leaves(self.run, self.fatal), **dict.fromkeys(self.question.leaves, 0)}

    @functools.cached_property
    def cuts(self) -> list[Cut]:
        """For each starved leaf that went into a loss, the cut to blame."""
        found: list[Cut] = []
        waiting = set(self.starved)
        # A generator is rightly cut off from the critic's loss, so its own loss is looked at first.
        for own_only, during in itertools.product((True, False), reversed(self.passes)):
            wanted = {leaf for leaf in waiting if self._expects(leaf, during, own_only)}
            for cut in self.history(during).cuts_starving(wanted) if wanted else ():
                waiting.difference_update(cut.leaves)
                if not _is_replacement(cut):
                    found.append(cut)
        return found

    @functools.cached_property
    def cut_off(self) -> set[Leaf]:
        """The starved leaves that some cut explains."""
        return {leaf for cut in self.cuts for leaf in cut.leaves}

    def _expects(self, leaf: Leaf, during: Pass, own_only: bool) -> bool:
        if during.index <= self.starved[leaf]:
            return False
        return leaf in self.question.leaves or wants_gradient_from(leaf, during, self.run, own_only=own_only)


def _fatal_pass(run: Run, question: Question) -> Pass | None:
    if not run.passes or not (last := run.passes[-1]).failed:
        return None
    if run.crash is None:
        return last if question.leaves or question.rule else None
    raised_there = any(site in run.crash.stack for site in last.stack[:1])
    return last if raised_there and last.index > run.backward_passes else None


def _is_replacement(cut: Cut) -> bool:
    """The values were copied once, into parameters that have stood in for the originals ever since."""
    copies = [value.leaf for value in cut.lost_stretch() if value.op == "Parameter" and value.leaf]
    stands_in = any(outlasts_a_step(copy) and not copy.optimizers for copy in copies)
    return stands_in and any(leaf.optimizers for leaf in cut.leaves)
