"""The gradient was lost where the doctor does not trace."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Blame, Cause
from torchrules.diagnostics._findings._shared.history import Cut
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.wording import backward_ran_at
from torchrules.diagnostics._model import Finding

_COMPILED = "run the doctor with TORCH_COMPILE_DISABLE=1 to see the line"


def blame(cut: Cut) -> Blame | None:
    call = cut.value.call
    if cut.value.op != "unseen" and (call is None or call.rule.whose != "torch"):
        return None
    site = next((value.site for value in cut.path if value.site), None)
    hint = _COMPILED if call else "run this part as plain Python, on the training thread, to see the line"
    return Blame(locate(site, "the graph is cut somewhere inside this"), hint)


def check(case: Case) -> Iterator[Finding]:
    fatal = case.fatal
    if fatal is None or not fatal.graphless or any(leaf in case.claimed for leaf in case.starved):
        return
    case.claimed.update(case.starved)
    hint = "check that the parameters require grad, and that the loss is computed from the model's output"
    if case.run.compiled_calls:
        hint = _COMPILED
    elif fatal.index > 1 and not fatal.roots:
        hint = "run the doctor with --trace all to see where this step lost its graph"
    yield CAUSE.finding([], "the loss has no graph", hint, backward_ran_at(fatal))


CAUSE = Cause(
    "cut-out-of-sight",
    "grad-none",
    "A gradient is lost in code that the doctor did not trace.",
    """
    The doctor does not look inside compiled or TorchScript code, and traces only some steps of a long run.

    Run it again with `TORCH_COMPILE_DISABLE=1`, or with `--trace all`, to get the line. If every parameter
    is frozen, there was no graph to lose.
    """,
    check=check,
    blame=blame,
)
