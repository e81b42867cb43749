"""A rule's forward is called in place of apply.

Only `apply` puts a rule's derivative into the graph. Called directly, by any alias, `forward` is an
ordinary function: autograd differentiates its ops, and for `round` or `sign` that gives zero.

Call `MyRule.apply(x)`. An `autograd.Function` supplies `ctx` itself.
"""

import ast

from torchrules.diagnostics._analysis import Analysis, Effect, Sign, graph, syntax
from torchrules.diagnostics._record.facts import LeafFacts, RuleFacts, Value
from torchrules.diagnostics._record.stacks import Site, user_site
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate

#: For each rule and line that calls its `forward`, the leaves behind those calls.
_Calls = dict[tuple[RuleFacts, Site | None], set[LeafFacts]]


def check(analysis: Analysis) -> Faults:
    if analysis.run.crash and analysis.crashed_with("Legacy autograd function"):
        place = locate(analysis.run.crash.stack, "this calls an instance")
        hint = "call the class's apply, and make no instance"
        yield Fault(Effect.FAILED, "a Function is called as an object", hint, place)
    calls = _traced_calls(analysis)
    for key, leaves in _untraced_calls(analysis).items():
        calls.setdefault(key, leaves)
    for (rule, site), leaves in calls.items():
        if not rule.has_custom_derivative:
            continue
        is_trained = any(leaf.optimizers or leaf.values["changed"] for leaf in leaves)
        yield Fault(
            Effect.WRONG,
            f"{rule.name}.forward is called directly, so its own derivative is not used",
            f"call {rule.name}.apply(...), with no ctx argument",
            locate(site, "autograd differentiates the body of forward instead"),
            rule=rule,
            signs=[leaves and not is_trained and not rule.never_fired and Sign.NOTHING_TRAINED],
            explains=[rule, *analysis.missing_or_zero(leaves)],
        )


def _traced_calls(analysis: Analysis) -> _Calls:
    """The direct calls of `forward` whose ops went into a loss."""
    found: _Calls = {}
    for during in analysis.passes:
        operands: dict[tuple[RuleFacts, Site | None], list[Value]] = {}
        for value in analysis.values_in(during):
            if value.bypass and not value.grad_off and graph.tracked_parents(value):
                key = value.bypass.rule, user_site(value.bypass.stack)
                operands.setdefault(key, []).extend(value.parents)
        for key, values in operands.items():
            leaves = (during.asked.get(value) or value.leaf for value in graph.connected(values))
            found.setdefault(key, set()).update(filter(None, leaves))
    return found


def _untraced_calls(analysis: Analysis) -> _Calls:
    """The direct calls of `forward` that no op shows: in compiled code, or of a forward with no ops."""
    found: _Calls = {}
    if not analysis.run.backward_passes:
        return found
    for rule in analysis.rules:
        if site := rule.events["inlined"].site:
            found[rule, site] = set(analysis.run.leaves)  # In compiled code, any of them may be behind it.
        else:
            found.update({(rule, site): set() for site in _silent_calls(rule, analysis)})
    return found


def _silent_calls(rule: RuleFacts, analysis: Analysis) -> list[Site]:
    """The lines that read a `forward` which returns its argument. Such a call runs no op to show it."""
    if rule.counts.forward == 0:
        sites = rule.fetched or _reads_on_an_instance(rule, analysis)
    else:
        sites = [site for site in rule.fetched if _is_called(syntax.expression_at(site))]
    return sites if sites and _returns_its_argument(rule) else []


def _reads_on_an_instance(rule: RuleFacts, analysis: Analysis) -> list[Site]:
    mentions = [module.mention for module in analysis.run.modules if module.calls and module.mention]
    sites = [mention.site for mention in mentions if mention.rule is rule]
    return [site for site in sites if syntax.attributes_in(syntax.expression_at(site), "forward")]


def _returns_its_argument(rule: RuleFacts) -> bool:
    function = syntax.definition_of(rule.methods["forward"]) if "forward" in rule.methods else None
    if function is None:
        return False
    returned = (node.value for node in syntax.returns_in(function))
    return any(isinstance(each, ast.Name) and each.id in syntax.parameters_of(function) for each in returned)


def _is_called(node: ast.AST | None) -> bool:
    parent = syntax.parent_of(node)
    return isinstance(parent, ast.Call) and parent.func is node


CAUSE = Cause("forward-called-directly", "rule-bypassed", "bypass", __doc__, check=check)
