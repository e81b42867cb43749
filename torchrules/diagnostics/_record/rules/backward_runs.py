"""Watches what a Function's backward does with its cotangents and saved tensors, and what it returns."""

from typing import Any

import torch
from torch import Tensor

from torchrules._torch.autograd_graph import is_compiled_function, op_with_registered_backward
from torchrules._torch.eager import version
from torchrules._torch.probes import is_recording_program
from torchrules.diagnostics._record.facts import Measurement, RuleFacts
from torchrules.diagnostics._record.inventory import Inventory
from torchrules.diagnostics._record.measuring import sample_of
from torchrules.diagnostics._record.passes.backward import Backward
from torchrules.diagnostics._record.patches.listener import Ending
from torchrules.diagnostics._record.patches.routine import replaying
from torchrules.diagnostics._record.rules.comparison import results_of
from torchrules.diagnostics._record.tracing.provenance import Provenance

_MOST_COTANGENTS = 1024
_TOO_MANY_COTANGENTS = (
    f"whether a kernel overwrites a cotangent, after the first {_MOST_COTANGENTS:,} of a backward pass; "
    "a shorter sequence or smaller model would show it"
)


class BackwardRuns:
    def __init__(self, inventory: Inventory, values: Provenance, backward: Backward) -> None:
        self._run, self._schedule = inventory.run, inventory.schedule
        self._rules, self._meter = inventory.rules, inventory.meter
        self._values, self._backward = values, backward
        self._first_passes: dict[object, int] = {}
        #: How far each sampled cotangent moved in its backward, and whether it is known to be shared.
        self._cotangents: list[tuple[RuleFacts, Measurement, bool]] = []

    def after_checked_pass(self) -> None:
        """Note the sampled cotangents that changed. The meter must have been read."""
        while self._cotangents:
            rule, change, is_shared = self._cotangents.pop()
            if change.size:
                self._schedule.symptom((rule, "cotangent changed"))
                if is_shared:
                    rule.events.add("cotangent changed")

    def watch(self, cls: type, node: Any, given: tuple[Any, ...]) -> Ending | None:
        """Begin to watch one run of the Function's backward, which is `given` these cotangents."""
        if replaying.depth or is_recording_program():
            return None
        rule = self._rules.of(cls)
        if op := op_with_registered_backward(cls):
            self._run.could_not_see(
                f"whether the backward of the op {op} is right; torch.autograd.gradcheck tests it"
            )
        cotangents = [each for each in given if isinstance(each, Tensor)]
        versions = [version(each) for each in cotangents]
        check = self._backward.running[-1] if self._backward.running else None
        builds_graph = torch.is_grad_enabled()
        # A kernel's write shows only in the values. It is harmless where nothing else holds the cotangent.
        exposed = cotangents if check and check.record.traced and rule.whose != "torch" else []
        is_known = bool(check and check.graph and check.graph.watched_all and node in check.graph.numbers)
        if check and check.graph and is_known:
            shared = list(filter(check.graph.is_shared, cotangents))
            rule.events.add("cotangent shared" if check.is_seeded or shared else "cotangent its own")
            exposed = exposed and shared
        exposed = [] if is_compiled_function(cls) else exposed
        if exposed and len(self._cotangents) >= _MOST_COTANGENTS:
            self._run.could_not_see(_TOO_MANY_COTANGENTS)
            exposed = []
        samples = [(each, sample_of(each)) for each in exposed]
        compare_saved = None
        if check and check.saved and rule.whose != "torch" and self._is_first_pass(rule, node):
            compare_saved = check.saved.around_backward(rule, node)

        def finish(result: Any, error: BaseException | None) -> None:
            if compare_saved:
                compare_saved()
            changed = versions != [version(each) for each in cotangents]
            for cotangent, before in samples:
                if before is not None and (after := sample_of(cotangent)) is not None:
                    self._cotangents.append((rule, self._meter.distance(before, after), is_known))
            if error is not None or not (changed or check or builds_graph):
                return
            if changed and not is_compiled_function(cls):
                rule.events.add("cotangent changed")
                self._schedule.symptom((rule, "cotangent changed"))
            results = results_of(result)
            if builds_graph:
                rule.events.add("create_graph")
                returned = [each for each in results if isinstance(each, Tensor)]
                had_history = returned and any(each.requires_grad for each in cotangents)
                if had_history and not any(each.requires_grad for each in returned):
                    rule.events.add("graph dropped")
            if check is not None:
                check.rules.add(rule)
                rule.events.add("returned", self._run.backward_passes + 1)
            # The nodes of a pass inside this one are gone by the time this one ends.
            if check is not None and check.graph is not None and node in check.graph.numbers:
                check.returned.append((node, rule, [_dtype_of(each) for each in results]))

        return finish

    def _is_first_pass(self, rule: RuleFacts, node: Any) -> bool:
        """Whether no earlier pass has shown what the backward of this line's call does with its saved tensors."""
        maker, passes = self._values.maker(node), self._run.backward_passes
        return self._first_passes.setdefault((rule, maker and maker.site), passes) == passes


def _dtype_of(result: Any) -> object:
    """The dtype of a returned gradient, or `None`."""
    return result.dtype if isinstance(result, Tensor) else None if result is None else "other"
