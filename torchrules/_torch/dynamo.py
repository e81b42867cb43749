"""Telling Dynamo things about the frame that it is tracing. Importing this does not import Dynamo."""

import collections
import contextlib
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn

import torch

from torchrules._torch import checked
from torchrules._torch.compiler import notes_on_compilation, tracing
from torchrules._torch.eager import version


def dynamo_is_tracing() -> bool:
    """Whether Dynamo is tracing. Unlike `is_dynamo_compiling`, it holds in code that runs on fake tensors too."""
    if not tracing():
        return False
    with checked():
        from torch._dynamo.symbolic_convert import tls

    translator = getattr(tls, "current_tx", None)
    return translator is not None and not translator.output.should_exit


def recompile_unless(unchanged: Callable[[], bool], reason: str) -> None:
    """Guard the frame that Dynamo is tracing on this test."""
    _guard_frame(lambda variables: unchanged(), reason)


def guard_from_root(source: Any, test: Callable[[Any], bool], reason: str) -> None:
    """Guard the frame on a test of the value at `source`, which is looked up apart from that value's own guards."""
    with checked():
        from torch._dynamo.guards import _get_closure_vars

    lookup = compile(_expression_of(source), "<guard>", "eval")
    scope = {**_get_closure_vars(), "G": graph_being_built().global_scope}

    def holds(variables: Any) -> bool:
        with contextlib.suppress(Exception):  # The guards on the way to it have yet to run.
            return test(eval(lookup, scope, {"L": variables}))
        return False

    _guard_frame(holds, reason)


def _guard_frame(test: Callable[[Any], bool], reason: str) -> None:
    with checked():
        from torch._dynamo.source import GlobalStateSource

    def RULE_UNCHANGED(builder: Any, guard: Any) -> None:  # Dynamo's logs show this name.
        add_lambda(builder.guard_manager.root, test, reason)

    add_guard(GlobalStateSource(), RULE_UNCHANGED)


def _expression_of(source: Any) -> str:
    return source.name() if callable(source.name) else source.name  # type: ignore[no-any-return]


def add_lambda(manager: Any, test: Callable[[Any], bool], reason: str) -> None:
    try:
        manager.add_lambda_guard(test, [reason], None)
    except TypeError:  # Older versions take no stack.
        manager.add_lambda_guard(test, [reason])


def add_guard(source: Any, test: Any) -> None:
    with checked():
        from torch._dynamo.guards import install_guard

    install_guard(source.make_guard(test))


def graph_being_built() -> Any:
    with checked():
        from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def note_subclass_inlined() -> None:
    """Say that the graph holds what a subclass's `__torch_function__` did, which must not run on it again."""
    graph_being_built().torch_function_subclass_inlined = True


def guard_graph(rule: str, key: Any, holds: Callable[[], bool]) -> None:
    """Guard the frame that is being compiled on `holds`, once for each key. Its backend may call this too."""
    by_rule = notes_on_compilation()
    guarded = vars(graph_being_built()).setdefault("torchrules", set()) if dynamo_is_tracing() else None
    if guarded is None:  # It is too late to add a guard, so one that exists takes this on.
        checks = by_rule.get(rule, next(iter(by_rule.values()), {}))
    else:
        if not guarded:  # Dynamo may start a frame's graph afresh.
            by_rule.clear()
        checks = by_rule.setdefault(rule, {})

        def all_hold() -> bool:
            for check in checks.values():  # noqa: SIM110 (a generator would double the cost)
                if not check():
                    return False
            return True

        if rule not in guarded:
            guarded.add(rule)
            recompile_unless(all_hold, f"{rule}, or a helper, global or attribute that it uses, has changed")
    checks[key] = holds


def pending_writes() -> dict[int, Collection[Any] | None]:
    """What the frame has changed so far, which happens for real only after its graph has run.

    By the id of each object, the names that were assigned, or `None` for its contents.
    """
    graph = graph_being_built()
    effects = graph.side_effects
    written: dict[int, Any] = {id(graph.global_scope): set()}
    for obj in effects.keepalive:
        var = effects.id_to_variable.get(id(obj))
        if var is None or isinstance(obj, torch.Tensor) or not effects.is_modified(var):
            continue
        names = effects.store_attr_mutations.get(var)
        if type(obj) is object:  # It stands for one of the frame's own globals, or for a new cell.
            written[id(graph.global_scope)].update(names or () if var.source else ())
        else:
            written[id(vars(obj) if isinstance(obj, types.ModuleType) else obj)] = names
    for node in graph.root_tracer.graph.find_nodes(op="placeholder"):
        real, fake = getattr(node.meta.get("grapharg"), "example", None), node.meta.get("example_value")
        if (
            isinstance(real, torch.Tensor)
            and isinstance(fake, torch.Tensor)
            and version(fake) != version(real)
        ):
            written[id(real)] = None
    return written


def count_pending_writes() -> int:
    return sum(names is None or len(names) for names in pending_writes().values())


def value_at(graph: Any, source: Any) -> Any:
    """The real object that Dynamo took from `source`, looked up as its guards do; or else `None`."""
    with contextlib.suppress(Exception):
        return eval(_expression_of(source), {"L": graph.local_scope, "G": graph.global_scope})


def when_traced(notify: Callable[[dict[int, Collection[Any] | None]], None]) -> None:
    """Once the frame is traced, and before its backend runs, tell what it read, as `pending_writes` would."""
    graph = graph_being_built()

    def finalize(module: Any) -> None:
        read: dict[int, Any] = collections.defaultdict(set)
        cells = dict(zip(graph.root_tx.f_code.co_freevars, graph.root_tx.closure or ()))
        whole = []
        for source in {guard.originating_source for guard in graph.guards}:
            value, key = value_at(graph, source), getattr(source, "member", getattr(source, "index", None))
            if isinstance(value, (torch.Tensor, list, set, collections.deque)):
                whole.append(value)
            if hasattr(source, "global_name"):
                read[id(graph.global_scope)].add(source.global_name)
            elif getattr(source, "local_name", None) in cells:
                read[id(cells[source.local_name])].add(source.local_name)
            elif key is not None and (owner := value_at(graph, source.base)) is not None:
                key = value_at(graph, key) if hasattr(key, "make_guard") else key
                read[id(vars(owner) if isinstance(owner, types.ModuleType) else owner)].add(key)
        notify({**read, **dict.fromkeys(map(id, whole))})

    graph.add_graph_finalizer(finalize)


def trace_instead(original: Callable[..., Any], substitute: Callable[..., Any]) -> None:
    """From now on have Dynamo trace `substitute` for a built-in function, unless it has one of its own."""
    with checked():
        from torch._dynamo.trace_rules import get_torch_obj_rule_map

    if "Polyfill" not in str(get_torch_obj_rule_map().get(original)):
        get_torch_obj_rule_map().pop(original, None)
        torch.compiler.substitute_in_graph(original, can_constant_fold_through=True)(substitute)


def offer_to_modes(functions: Iterable[Any]) -> None:
    """From now on have Dynamo offer these functions to torch function modes. Its own list lacks some."""
    with checked():
        from torch._dynamo.variables.torch import get_overridable_functions

    get_overridable_functions().update(functions)


def graph_may_break() -> bool:
    return not graph_being_built().root_tx.one_graph


def break_graph(what: str, why: str) -> NoReturn:
    with checked():
        from torch._dynamo.exc import unimplemented

    unimplemented(gb_type=what, context="torchrules", explanation=why, hints=[])


def may_lose_tangents() -> bool:
    """Whether the graph's inputs may be dual, and its backend does not just call torch's ops on them."""
    graph = graph_being_built()
    backend = getattr(graph.compiler_fn, "_torchdynamo_orig_backend", graph.compiler_fn)
    return graph.dual_level >= 0 and getattr(backend, "compiler_name", None) not in ("eager", "aot_eager")


def keep_out_of_disk_cache() -> None:
    """Have AOTAutograd trace the graph that Dynamo is building, though it has cached one like it."""
    # The cache reads only the outermost graph, and not the body of a checkpoint or a branch.
    graph_being_built().root_tracer.create_proxy("call_function", _uncacheable, (), {})


@torch.fx.node.has_side_effect
def _uncacheable() -> None:
    """Do nothing. The disk cache passes over any graph that calls a function it does not know."""
