"""A rule's forward is called in place of apply.

Only `apply` puts a rule's derivative into the graph. Called directly, by any alias, `forward` is an
ordinary function: autograd differentiates its ops, and for `round` or `sign` that gives zero.

Call `MyRule.apply(x)`. An `autograd.Function` supplies `ctx` itself.
"""

import ast
from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.ancestry import ancestry, is_connected, tracked_parents
from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.severity import Effect, Sign
from torchrules.diagnostics._findings._source.syntax import (
    attributes_in,
    definition_of,
    expression_at,
    locate,
    locate_stack,
    parameters_of,
    parent_of,
    returns_in,
)
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank
from torchrules.diagnostics._findings._writing.wording import defined_at
from torchrules.diagnostics._record.facts import Leaf, RuleFacts, Site, Value, user_site

#: For each rule and line that calls its `forward`, the leaves behind those calls.
_Calls = dict[tuple[RuleFacts, Site | None], set[Leaf]]


def check(case: Case) -> Iterator[Fault]:
    if case.run.crash and case.crashed_with("Legacy autograd function"):
        place = locate_stack(case.run.crash.stack, "this calls an instance")
        hint = "call the class's apply, and make no instance"
        yield Fault(Effect.FAILED, "a Function is called as an object", hint, place)
    calls = _traced_calls(case)
    for key, leaves in _untraced_calls(case).items():
        calls.setdefault(key, leaves)
    for (rule, site), leaves in calls.items():
        if rule.whose == "torch" or not rule.has_derivative:
            continue
        is_trained = any(leaf.optimizers or leaf.values["changed"] for leaf in leaves)
        yield Fault(
            Effect.WRONG,
            f"{rule.name}.forward is called directly, so its own derivative is not used",
            f"call {rule.name}.apply(...), with no ctx argument",
            locate(site, "autograd differentiates the body of forward instead"),
            [defined_at(rule)],
            names=[rule.name],
            signs=[leaves and not is_trained and not rule.never_fired and Sign.NOTHING_TRAINED],
            explains=[rule, *case.victims(leaves)],
        )


def _traced_calls(case: Case) -> _Calls:
    """Those whose ops went into a loss."""
    found: _Calls = {}
    for during in case.passes:
        operands: dict[tuple[RuleFacts, Site | None], list[Value]] = {}
        for value in case.history(during).values:
            if value.bypass and not value.grad_off and tracked_parents(value):
                operands.setdefault((value.bypass.rule, user_site(value.bypass.stack)), []).extend(
                    value.parents
                )
        for key, values in operands.items():
            leaves = (during.asked.get(value) or value.leaf for value in ancestry(values, is_connected))
            found.setdefault(key, set()).update(filter(None, leaves))
    return found


def _untraced_calls(case: Case) -> _Calls:
    found: _Calls = {}
    if not case.run.backward_passes:
        return found
    for rule in case.rules:
        if site := rule.events["inlined"].site:
            found[rule, site] = set(case.run.leaves)  # In compiled code, any of them may be behind it.
        else:
            found.update({(rule, site): set() for site in _silent_calls(rule, case)})
    return found


def _silent_calls(rule: RuleFacts, case: Case) -> list[Site]:
    """A forward that hands back its argument runs no op, so only the reading of the attribute shows."""
    if rule.counts.forward == 0:
        sites = rule.fetched or _reads_on_an_instance(rule, case)
    else:
        sites = [site for site in rule.fetched if _is_called(expression_at(site))]
    return sites if sites and _returns_its_argument(rule) else []


def _reads_on_an_instance(rule: RuleFacts, case: Case) -> list[Site]:
    mentions = [module.mention for module in case.run.modules if module.calls and module.mention]
    sites = [mention.site for mention in mentions if mention.rule is rule]
    return [site for site in sites if attributes_in(expression_at(site), "forward")]


def _returns_its_argument(rule: RuleFacts) -> bool:
    function = definition_of(rule.methods["forward"]) if "forward" in rule.methods else None
    if function is None:
        return False
    returned = (node.value for node in returns_in(function))
    return any(isinstance(each, ast.Name) and each.id in parameters_of(function) for each in returned)


def _is_called(node: ast.AST | None) -> bool:
    parent = parent_of(node)
    return isinstance(parent, ast.Call) and parent.func is node


CAUSE = Cause("forward-called-directly", "rule-bypassed", Rank.BYPASS, __doc__, check=check)
