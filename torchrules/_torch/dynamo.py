"""Telling Dynamo things about the frame that it is tracing. Importing this does not import Dynamo."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from torchrules._torch.compiler import tracing


def dynamo_is_tracing() -> bool:
    """Unlike `is_dynamo_compiling`, also true in the code that Dynamo runs for real on fake tensors."""
    if not tracing():
        return False
    from torch._dynamo.symbolic_convert import tls

    translator = getattr(tls, "current_tx", None)
    return translator is not None and not translator.output.should_exit


def recompile_unless(snapshot: Callable[[], Callable[[], bool]], reason: str) -> None:
    """Guard the frame that Dynamo is tracing on the test that `snapshot` returns once it is compiled."""
    from torch._dynamo.source import GlobalStateSource

    def RULE_UNCHANGED(builder: Any, guard: Any) -> None:  # Dynamo's logs show this name.
        unchanged = snapshot()
        arguments = (lambda frame: unchanged(), [reason])
        try:
            builder.guard_manager.root.add_lambda_guard(*arguments, None)
        except TypeError:  # Older versions take no stack.
            builder.guard_manager.root.add_lambda_guard(*arguments)

    add_guard(GlobalStateSource(), RULE_UNCHANGED)


def add_guard(source: Any, test: Any) -> None:
    from torch._dynamo.guards import install_guard

    install_guard(source.make_guard(test))


def graph_being_built() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def is_first_in_graph(what: object) -> bool:
    """Whether this was not asked before about `what`, for the graph that is being built."""
    asked = vars(graph_being_built()).setdefault("torchrules_asked", set())
    is_first = what not in asked
    asked.add(what)
    return is_first


def graph_may_break() -> bool:
    return not graph_being_built().root_tx.one_graph


def break_graph(what: str, why: str) -> NoReturn:
    from torch._dynamo.exc import unimplemented

    unimplemented(gb_type=what, context="torchrules", explanation=why, hints=[])


def may_lose_tangents() -> bool:
    """Whether the graph's inputs may be dual, and its backend does not just call torch's ops on them."""
    graph = graph_being_built()
    backend = getattr(graph.compiler_fn, "_torchdynamo_orig_backend", graph.compiler_fn)
    return graph.dual_level >= 0 and getattr(backend, "compiler_name", None) not in ("eager", "aot_eager")


def keep_out_of_disk_cache() -> None:
    """Have AOTAutograd trace the graph that Dynamo is building, though it has cached one like it."""
    graph_being_built().create_proxy("call_function", _uncacheable, (), {})


@torch.fx.node.has_side_effect
def _uncacheable() -> None:
    """The cache passes over any graph that calls a function it does not know."""
