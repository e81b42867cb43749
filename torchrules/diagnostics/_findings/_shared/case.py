"""One run, as the causes see it. A cause claims what it explains, so that no later one reports it again."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torchrules.diagnostics._findings._shared.cause import Blame, Cause
from torchrules.diagnostics._findings._shared.history import Cut, History, Links
from torchrules.diagnostics._findings._shared.starvation import starved_leaves, wants_gradient_from
from torchrules.diagnostics._record.facts import Leaf, Pass, RuleFacts, Run


@dataclass
class Question:
    """What a failed assertion asks about. That is answered even where the doctor alone would keep quiet."""

    leaves: frozenset[Leaf] = frozenset()
    rule: RuleFacts | None = None


class Case:
    def __init__(self, run: Run, causes: Sequence[Cause], question: Question | None = None) -> None:
        self.run = run
        self.question = question or Question()
        self.links = Links()
        self.claimed: set[Leaf | RuleFacts | Pass] = set()
        self._causes = causes
        self._histories: dict[Pass, History] = {}
        #: The pass whose failure ended the script. Failures that the script caught are its own business.
        self.fatal = next((each for each in run.passes[-1:] if each.failed and self._ended_in(each)), None)
        self.passes = [each for each in run.passes if each.roots and (not each.failed or each is self.fatal)]
        self.rules = [rule for rule in run.rules.values() if rule.whose != "torch"]

    def _ended_in(self, failed: Pass) -> bool:
        crash = self.run.crash
        if crash is None:
            return bool(self.question.leaves or self.question.rule)
        return failed.index > self.run.backward_passes and not set(failed.stack[:1]).isdisjoint(crash.stack)

    def fatal_is_explained(self) -> bool:
        return self.fatal in self.claimed or not self.claimed.isdisjoint(self.starved)

    def history(self, during: Pass) -> History:
        if during not in self._histories:
            self._histories[during] = History(during, self.links)
        return self._histories[during]

    def unclaimed(self, leaves: Iterable[Leaf]) -> list[Leaf]:
        return [leaf for leaf in leaves if leaf not in self.claimed]

    def is_trained(self, leaf: Leaf) -> bool:
        """Whether the script means to train it, as far as can be told."""
        return bool(leaf.optimizers) or leaf.asked or (not self.run.optimizers and leaf.receipts > 0)

    def blame(self, cut: Cut) -> tuple[Cause, Blame]:
        """The first cause that recognises the cut. The last recognises any."""
        return next((cause, found) for cause in self._causes if cause.blame and (found := cause.blame(cut)))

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
        for own_only in (True, False):
            for during in reversed(self.passes):
                wanted = {
                    leaf
                    for leaf in waiting
                    if during.index > self.starved[leaf]
                    and (
                        leaf in self.question.leaves
                        or wants_gradient_from(leaf, during, self.run, own_only=own_only)
                    )
                }
                cuts = self.history(during).cuts_starving(wanted) if wanted else []
                found += [cut for cut in cuts if not _is_replacement(cut)]
                waiting -= {leaf for cut in cuts for leaf in cut.leaves}
        return found

    def seen_in(self, leaves: Sequence[Leaf]) -> str | None:
        steps = max(leaf.dry_steps for leaf in leaves)
        if steps and any(leaf.applied for leaf in leaves):
            return f"since backward pass {max(leaf.last_applied for leaf in leaves) + 1}; it had a gradient before"
        if steps:
            return f"in {steps} of {steps} optimizer steps"
        return None


def _is_replacement(cut: Cut) -> bool:
    """The values were copied once, into parameters that have stood in for the originals ever since."""
    copies = (value.leaf for value in cut.lost_stretch() if value.op == "Parameter")
    return any(leaf.optimizers for leaf in cut.leaves) and any(
        leaf and leaf.receipts > 2 and not leaf.optimizers for leaf in copies
    )
