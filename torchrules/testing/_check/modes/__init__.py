"""The modes that `check` runs, in order: one module a family."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from torchrules.testing._check.modes import forward, reverse, second, traced
from torchrules.testing._check.point import Point
from torchrules.testing._check.verdict import Failure


class Mode(NamedTuple):
    run: Callable[[Point], list[Failure]]
    family: Literal["reverse", "forward", "second", "traced"]


MODES = {
    "backward": Mode(reverse.check_backward, "reverse"),
    "vjp": Mode(reverse.check_vjp, "reverse"),
    "jacrev": Mode(reverse.check_jacrev, "reverse"),
    "vmap": Mode(reverse.check_vmap, "reverse"),
    "checkpoint": Mode(reverse.check_checkpoint, "reverse"),
    "autocast": Mode(reverse.check_autocast, "reverse"),
    "forward_ad": Mode(forward.check_forward_ad, "forward"),
    "jvp": Mode(forward.check_jvp, "forward"),
    "jacfwd": Mode(forward.check_jacfwd, "forward"),
    "double_backward": Mode(second.check_double_backward, "second"),
    "hessian": Mode(second.check_forward_over_reverse, "second"),
    "jacrev_jacfwd": Mode(second.check_reverse_over_forward, "second"),
    "jacfwd_jacfwd": Mode(second.check_forward_over_forward, "second"),
    "compile": Mode(traced.check_compile, "traced"),
    "compile_grad": Mode(traced.check_compile_grad, "traced"),
    "export": Mode(traced.check_export, "traced"),
}
