"""A reentrant checkpoint has no input that requires grad.

With `use_reentrant=True` a checkpoint joins the graph only through its tensor arguments. After a frozen
embedding none of them requires grad, and the parameters inside get nothing.

Pass `use_reentrant=False`. In Transformers, that goes in `gradient_checkpointing_kwargs`; or call
`model.enable_input_require_grads()`.
A function that reads a loop variable is recomputed with its last value. Bind the variable: no kind of
checkpoint is right without that.
"""

from torchrules.diagnostics._analysis import Blame, Cut
from torchrules.diagnostics._writing import Cause, locate


def blame(cut: Cut) -> Blame | None:
    call = cut.value.call
    if call is None or (call.rule.name, call.rule.whose) != ("CheckpointFunction", "torch") or call.grad_off:
        return None
    if cut.value.tracked:
        note = "the forward pass used it here, and the recomputation gave it no gradient"
        # A checkpoint that is not reentrant would turn the first of these into a wrong gradient.
        hint = (
            "if the function reads a loop variable, bind it when the function is made, as in `def f(x, layer=layer)`; "
            "otherwise call the function once without the checkpoint, so that the doctor can see the cut inside"
        )
    elif any(value and value.tracked for value in call.inputs):
        note = "a reentrant checkpoint does not follow results inside a container"
        hint = "pass use_reentrant=False, or return the tensors in a flat tuple"
    else:
        note = "no input of the checkpoint requires grad, so it makes no graph"
        hint = "pass use_reentrant=False, or make an input require grad"
    return Blame(locate(cut.site, note), hint)


CAUSE = Cause("reentrant-checkpoint", "grad-none", "cut by a call", __doc__, blame=blame)
