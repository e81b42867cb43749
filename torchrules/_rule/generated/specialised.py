"""The common case, written out for one rule and one pattern of argument types.

It covers plain tensors in and out, in reverse mode, with all the general path's checks.
Whatever else it meets, it hands over to that path. The code itself is in `templates/`.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchrules import _events
from torchrules._rule.general import forward
from torchrules._rule.generated.handover import Handover
from torchrules._rule.generated.pattern import Pattern, holds_only_constants
from torchrules._rule.generated.source import execute
from torchrules._rule.markers import Kept
from torchrules._rule.primitives import autocast, watching
from torchrules._rule.primitives.announce import announced_in_passing
from torchrules._rule.primitives.nodes import make_attach
from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.slots import meta_of, or_zeros
from torchrules._torch import compiler, eager, functorch
from torchrules._torch.frames import traced_whole_or_not_at_all

_SHARED_NAMES = {
    "Kept": Kept,
    "REAL": frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64}),
    "Tensor": Tensor,
    "at_level": functorch.at_level,
    "attach_at_level": functorch.attach_at_level,
    "autocast_active": eager.autocast_active,
    "autocast_state": autocast.state,
    "events": _events,
    "forward_ad": forward_ad,
    "function_mode_active": eager.function_mode_active,
    "grad_enabled": torch.is_grad_enabled,
    "holds_only_constants": holds_only_constants,
    "inference_enabled": torch.is_inference_mode_enabled,
    "innermost": functorch.innermost,
    "is_broadcast": functools.lru_cache(maxsize=256)(forward.is_broadcast),
    "is_recording_grad": functorch.is_recording_grad,
    "jit_tracing": eager.jit_tracing,
    "meta_of": meta_of,
    "or_zeros": or_zeros,
    "plain_copy": eager.plain_copy,
    "shares_storage": eager.shares_storage,
    "step_in": functorch.step_in,
    "step_out": functorch.step_out,
    "tracing": compiler.tracing,
    "track": functorch.track,
    "under_autocast": autocast.under,
    "untrack": functorch.untrack,
    "unwrap_if_dead": functorch.unwrap_if_dead,
    "versions_of": eager.versions,
    "watching": watching.anywhere,
}


def specialise(
    definition: Definition,
    pattern: Pattern,
    attach: Callable[..., Any],
    general: Callable[..., Any],
    vetted: bool,
) -> Callable[..., Any]:
    """Until the rule is `vetted`, the code serves only calls without grad mode."""
    handover = Handover(definition, pattern, attach)
    names = {
        **vars(pattern),
        **eager.SOURCES,
        "arguments": definition.arguments,
        "inputs": definition.inputs,
        "options": definition.options,
        "asked": definition.asked,
        "elementwise": bool(definition.partials),
        "vetted": vetted,
    }
    source = "\n\n".join(template.render(names) for template in _templates())
    namespace: dict[str, Any] = {
        **_SHARED_NAMES,
        "announced": functools.partial(announced_in_passing, definition.public_rule),
        "derivative": pattern.derivative and pattern.derivative.function,
        "derivative_is_closed": pattern.derivative and pattern.derivative.reach.is_closed,
        "finds_no_tensor": definition.forward.reach.finds_no_tensor,
        "forward": definition.forward.function,
        "general": general,
        "handover": handover,
        "keeps_as_before": functools.cache(handover.keeps_as_before),
        "needs_of": functools.cache(handover.needs),
    }
    execute(f"{definition.name}.apply", source, namespace)
    backward = traced_whole_or_not_at_all(namespace["backward"])
    namespace["attach"] = make_attach(
        definition.name, definition.rule, forward=namespace["record"], backward=backward
    )
    return traced_whole_or_not_at_all(namespace["apply"])  # type: ignore[no-any-return]


@functools.cache
def _templates() -> list[Any]:
    import jinja2  # Here, since it takes as long to import as all the rest.

    folder = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=folder, trim_blocks=True, lstrip_blocks=True)
    return [environment.get_template(f"{name}.py.jinja") for name in ("apply", "backward")]
