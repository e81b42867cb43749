"""A hook is put on a tensor that no gradient passes through.

The tensor may be a copy or a view of the one that the loss uses, or its backward pass may be over already. An
intermediate result that a compiled function returns is a dead end too: inside, its backward is one node.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, graph
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate


def check(analysis: Analysis) -> Faults:
    run = analysis.run
    for site, hook in run.hooks.items():
        value = hook.value
        is_late = value.backprop is not None and value.backprop.index <= hook.since
        has_had_its_turn = run.backward_passes > hook.since + run.cut_short or (
            is_late and not run.is_excerpt
        )
        if hook.fired or analysis.fatal or not has_had_its_turn:
            continue
        if is_late:
            hint = "register it before backward runs"
        elif run.compiled_calls and (value.call or value.site is None):
            hint = "compile the parts before and after the tensor separately, or register the hook inside the function"
        else:
            hint = "register it on the very tensor that the loss is computed from, not on a slice, a view or a copy"
        yield Fault(
            Effect.WASTED,
            "this hook is never given a gradient",
            hint,
            locate(site, "no gradient passes through this tensor"),
            [locate(value.site, "the tensor is made here")],
            about=graph.leaves_behind(value),
        )


CAUSE = Cause("hook-never-fires", "grad-none", "waste", __doc__, check=check)
