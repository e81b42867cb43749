"""The module or hook that applies a rule is not run."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.attributes import attribute_uses
from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Blame, Cause
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.wording import defined_at, listing, module_name
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import ModuleFacts, RuleFacts, Value


def check(case: Case) -> Iterator[Finding]:
    if not case.passes or case.run.compiled_calls:
        return
    groups: dict[tuple[RuleFacts, int | None], list[tuple[ModuleFacts, Blame]]] = {}
    for module in case.run.modules:
        blame = module.mention and _skipped(module, case)
        if module.mention and blame:
            groups.setdefault(
                (module.mention.rule, blame.location.line if blame.location else None), []
            ).append((module, blame))
    for (rule, _), group in groups.items():
        module, blame = group[0]
        names = [module_name(each) for each, _ in group]
        case.claimed.add(rule)
        yield CAUSE.finding(
            [rule.name, *names],
            f"{rule.name} is not applied in {listing(names)}: {blame.message}",
            blame.hint,
            blame.location,
            defined_at(rule),
            locate(module.mention.site, "the rule would be applied here") if module.mention else None,
            *blame.related,
            severity="note" if blame.excuse and rule is not case.question.rule else "warning",
            evidence=[blame.excuse],
        )


def _skipped(module: ModuleFacts, case: Case) -> Blame | None:
    mention = module.mention
    if mention is None or module.calls is None:
        return None
    if mention.in_hook and module.direct_call and not module.calls:
        place = locate(module.direct_call, "calling forward skips the module's hooks")
        return Blame(place, "call the module itself, as in module(x)", message="its hooks do not run")
    if module.fused_at is not None:
        hint = "call torch.backends.mha.set_fastpath_enabled(False), or apply the rule as a parametrization"
        place = locate(module.fused_at, "in evaluation this takes torch's fused path")
        return (
            Blame(place, hint, message="the fused path reads its weights without calling it")
            if module.calls
            else None
        )
    if module.calls or module.ran_directly or module.parent is None:
        return None
    reader = _reader(module, case)
    if reader is not None:
        by_torch = reader.module is not None and reader.module.whose != "user"
        read = locate(reader.site, "its parameters are used here without a call")
        hint = "call the module, or apply the rule with torch.nn.utils.parametrize so that every read goes through it"
        place = locate(mention.site, "this never runs") if by_torch and mention.site.whose == "user" else read
        return Blame(place, hint, [read], message="its parameters are read, but it is never called")
    return (
        _never_called(module, module.parent, case)
        if not module.leaves and mention.rule.counts.forward == 0
        else None
    )


def _reader(module: ModuleFacts, case: Case) -> Value | None:
    """An op that used the module's parameters on their way into a loss, outside any module that shares them."""
    own = set(module.leaves)
    if not any(leaf.receipts for leaf in own):
        return None
    for during in case.passes:
        users = [v for v in during.reached if any(parent.leaf in own for parent in v.parents)]
        if users and not any(v.call or (v.module and not own.isdisjoint(v.module.leaves)) for v in users):
            return min(users, key=lambda value: value.serial)
    return None


def _never_called(module: ModuleFacts, parent: ModuleFacts, case: Case) -> Blame | None:
    in_list = parent.container == "list" and any(child.calls for child in parent.children)
    holder, attribute = (parent.parent, parent.attribute) if in_list else (parent, module.attribute)
    if holder is None or not holder.calls or holder.whose != "user" or case.run.cut_short:
        return None
    made, used = attribute_uses(holder.cls, attribute)
    if made is None:
        return None
    optional = holder.branches if in_list else used
    excuse = "the code that would call it may be switched off on purpose" if optional else None
    return Blame(made, "call it in forward", excuse=excuse, message="it is never called")


CAUSE = Cause(
    "rule-skipped",
    "rule-bypassed",
    "The module or hook that applies a rule is skipped.",
    """
    A rule inside a module's `forward` or hook runs only when the module is called. `module.forward(x)` skips
    hooks. `nn.MultiheadAttention` reads `out_proj.weight` without calling `out_proj`, and in evaluation
    `nn.TransformerEncoderLayer` does that to all its layers.

    Call the module itself, or register the rule with `torch.nn.utils.parametrize`.
    """,
    check=check,
)
