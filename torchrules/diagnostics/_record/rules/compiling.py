"""What Dynamo, `torch.export` and `torch.fx` do with rules: break the graph, compile again, or drop a backward."""

import sys
from types import CodeType
from typing import Any

import torch

from torchrules._torch import dynamo_tracing
from torchrules._torch.autograd_graph import in_backward
from torchrules._torch.probes import active_transforms, is_recording_program
from torchrules.diagnostics._record.facts import DroppedBackward, RuleFacts
from torchrules.diagnostics._record.inventory import Inventory
from torchrules.diagnostics._record.patches import installer
from torchrules.diagnostics._record.patches.listener import Ending, Listener, TracedStack
from torchrules.diagnostics._record.sites import (
    current_stack,
    nearest_user_site,
    site_at,
    user_frame,
    whose_file,
)
from torchrules.diagnostics._record.stacks import Site, user_site

_MOST_DROPPED = 10_000
#: Dynamo compiles a frame twice or three times as a matter of course: for new shapes, and for evaluation.
_MANY_COMPILATIONS = 4


class Compiling(Listener):
    def __init__(self, inventory: Inventory) -> None:
        self._run, self._rules = inventory.run, inventory.rules
        #: The line that called `torch.export.export`, while it runs.
        self.exporting: list[Site | None] = []

    def note_graph_break(self, rule: type) -> None:
        """Note a `Rule` whose `apply` is running as Python inside a compiled call, and so broke the graph."""
        if installer.in_compiled_call() and not is_recording_program() and not in_backward():
            facts = self._rules.of(rule)
            is_known = facts.events["graph break"] or facts.events["retraced"]
            if not is_known and not dynamo_tracing.is_disabled(user_frame(sys._getframe())):
                site = nearest_user_site(sys._getframe())
                facts.events.add("graph break", site=site, detail="it could not be traced")

    def note_dropped(self, rule: RuleFacts, site: Site | None) -> None:
        """Note that `torch.export` or `torch.fx` traced through a Function and left its backward behind."""
        epoch = self._run.backward_passes
        if not rule.is_rule and len(rule.dropped) < _MOST_DROPPED:
            exported = DroppedBackward("export", site, self.exporting[-1], epoch) if self.exporting else None
            rule.dropped.append(exported or DroppedBackward("fx", site, _outermost_caller(), epoch))

    def function_traced(self, function: type, stack: TracedStack) -> Ending:
        rule, site = self._rules.of(function), _traced_site(stack)
        under_grad = "Grad" in active_transforms().values()

        def finish(kept_backward: Any, error: BaseException | None) -> None:
            if error is not None:
                if dynamo_tracing.is_graph_break(error) and not rule.events["graph break"]:
                    rule.events.add("graph break", site=site, detail=str(error).strip().partition("\n")[0])
            elif self.exporting:
                self.note_dropped(rule, site)
            elif under_grad and not kept_backward:
                caller = nearest_user_site(sys._getframe(1))
                rule.dropped.append(DroppedBackward("compile", site, caller, self._run.backward_passes))
            else:
                self._note_retraced(rule, stack)

        return finish

    def rule_traced(self, rule: type) -> None:
        self._note_retraced(self._rules.of(rule), dynamo_tracing.current_stack())

    def _note_retraced(self, rule: RuleFacts, stack: TracedStack) -> None:
        """Note a rule whose caller Dynamo keeps compiling again, with the guards that failed."""
        compilations = dynamo_tracing.compilation_number() + 1
        if compilations >= _MANY_COMPILATIONS and stack:
            detail = compilations, dynamo_tracing.recompile_reasons(stack[-1][0])
            rule.events.add("retraced", site=_traced_site(stack), detail=detail)

    def code_traced(self, code: CodeType, stack: TracedStack) -> None:
        if active_transforms():
            self._run.differentiated_otherwise = True
        if (
            code.co_name == "forward"
            and torch.is_grad_enabled()
            and whose_file(stack[0][0].co_filename) == "user"
        ):
            rule = self._rules.with_forward(code)
            if rule is not None:
                rule.events.add("inlined", site=_traced_site(stack))


def _traced_site(stack: TracedStack) -> Site | None:
    return user_site(tuple(site_at(code, line) for code, line in stack))


def _outermost_caller() -> Site | None:
    """The user's line that started the tracing, outside the code being traced."""
    stack = current_stack()
    start = max(
        (
            index
            for index, site in enumerate(stack)
            if "fx" in site.code.co_filename and site.whose == "torch"
        ),
        default=0,
    )
    return user_site(stack[start:])
