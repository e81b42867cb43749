"""The module or hook that applies a rule is skipped.

A rule inside a module's `forward` or hook runs only when the module is called. `module.forward(x)` skips
hooks. `nn.MultiheadAttention` reads `out_proj.weight` without calling `out_proj`, and in evaluation
`nn.TransformerEncoderLayer` does that to all its layers.

Call the module itself, or register the rule with `torch.nn.utils.parametrize`.
"""

from torchrules.diagnostics._analysis import Analysis, Blame, Effect, Sign, graph, parameters
from torchrules.diagnostics._record.facts import ModuleFacts, RuleMention, Value
from torchrules.diagnostics._writing import (
    Cause,
    Fault,
    Faults,
    group_by,
    group_by_blame,
    locate,
    places,
    wording,
)


def check(analysis: Analysis) -> Faults:
    if not analysis.passes or analysis.run.compiled_calls:
        return
    mentions = {module: module.mention for module in analysis.run.modules if module.mention}
    for rule, modules in group_by(mentions, lambda module: mentions[module].rule).items():
        for blame, skipped in group_by_blame(modules, lambda each: _blame(each, mentions[each], analysis)):
            names = list(map(wording.module_name, skipped))
            place = locate(mentions[skipped[0]].site, "the rule would be applied here")
            yield Fault(
                Effect.WEAKENED,
                f"{rule.name} is not applied in {wording.listing(names)}: {blame.message}",
                blame.hint,
                blame.location,
                [place, *blame.related],
                rule=rule,
                names=names,
                signs=[blame.sign],
                explains=[rule],
            )


def _blame(module: ModuleFacts, mention: RuleMention, analysis: Analysis) -> Blame | None:
    if module.calls is None:
        return None  # Its calls cannot be seen.
    direct, fused = module.events["forward called"], module.events["fused"]
    if mention.in_hook and direct.detail and not module.calls:
        place = locate(direct.site, "calling forward skips the module's hooks")
        return Blame(place, "call the module itself, as in module(x)", message="its hooks do not run")
    if fused and module.calls:
        hint = "call torch.backends.mha.set_fastpath_enabled(False), or apply the rule as a parametrization"
        place = locate(fused.site, "in evaluation this takes torch's fused path")
        return Blame(place, hint, message="the fused path reads its weights without calling it")
    if fused or module.calls or direct or module.parent is None:
        return None
    if module.leaves:
        return _only_read(module, mention, analysis)
    return _never_called(module, module.parent, analysis) if mention.rule.counts.forward == 0 else None


def _only_read(module: ModuleFacts, mention: RuleMention, analysis: Analysis) -> Blame | None:
    reader = _reader(module, analysis)
    if reader is None:
        return None
    read = locate(reader.site, "its parameters are used here without a call")
    by_a_library = reader.module is not None and reader.module.whose != "user"
    return Blame(
        locate(mention.site, "this never runs") if by_a_library and mention.site.whose == "user" else read,
        "call the module, or apply the rule with torch.nn.utils.parametrize so that every read goes through it",
        [read],
        message="its parameters are read, but it is never called",
    )


def _reader(module: ModuleFacts, analysis: Analysis) -> Value | None:
    """An op that used the module's parameters on their way into a loss, outside any module that shares them."""
    own = set(module.leaves)
    if not any(leaf.gradients for leaf in own):
        return None
    for during in analysis.passes:
        users = [value for value in during.reached if not own.isdisjoint(graph.leaves_used_by(value))]
        is_shared = any(value.module and not own.isdisjoint(value.module.leaves) for value in users)
        if users and not is_shared and not any(value.call for value in users):
            return min(users, key=graph.by_age)
    return None


def _never_called(module: ModuleFacts, parent: ModuleFacts, analysis: Analysis) -> Blame | None:
    in_list = parent.container == "list" and any(child.calls for child in parent.children)
    holder, attribute = (parent.parent, parent.attribute) if in_list else (parent, module.attribute)
    if holder is None or not holder.calls or holder.whose != "user" or analysis.run.cut_short:
        return None
    made = places.of_assignment(holder.cls, attribute, "it is made here and never used")
    if made is None:
        return None
    sign = Sign.NOT_CHOSEN if parent.container and parameters.is_chosen_from(parent) else None
    return Blame(made, "call it in forward", message="it is never called", sign=sign)


CAUSE = Cause("rule-skipped", "rule-bypassed", "bypass", __doc__, check=check)
