"""A rule's `forward` ran as a plain function."""

import ast
from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.history import ancestry, is_connected
from torchrules.diagnostics._findings._shared.source import ancestors, definition_of, expression_at, locate
from torchrules.diagnostics._findings._shared.wording import defined_at
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Leaf, RuleFacts, Site, Value, user_site


def check(case: Case) -> Iterator[Finding]:
    yield from _called_as_an_object(case)
    found: dict[tuple[RuleFacts, Site | None], set[Leaf]] = {}
    for during in case.passes:
        inside: dict[tuple[RuleFacts, Site | None], list[Value]] = {}
        for value in case.history(during).values:
            if value.bypass and not value.grad_off and any(parent.tracked for parent in value.parents):
                inside.setdefault((value.bypass.rule, user_site(value.bypass.stack)), []).append(value)
        for key, values in inside.items():
            behind = ancestry([parent for value in values for parent in value.parents], is_connected)
            found.setdefault(key, set()).update(filter(None, (during.asked.get(v) or v.leaf for v in behind)))
    for rule in case.rules if case.run.backward_passes else ():
        for call in [rule.inlined] if rule.inlined else _silent_calls(rule, case):
            found.setdefault((rule, call), set(case.run.leaves if rule.inlined else ()))
    for (rule, site), leaves in found.items():
        if rule.whose == "torch" or not rule.has_derivative:
            continue
        case.claimed.update([rule, *(leaf for leaf in leaves if leaf.zero_streak or leaf in case.starved)])
        is_reference = (
            leaves
            and not rule.never_fired
            and not any(leaf.optimizers or leaf.last_change for leaf in leaves)
        )
        yield CAUSE.finding(
            [rule.name],
            f"{rule.name}.forward is called directly, so its own derivative is not used",
            f"call {rule.name}.apply(...), with no ctx argument",
            locate(site, "autograd differentiates the body of forward instead"),
            defined_at(rule),
            severity="note" if is_reference and rule is not case.question.rule else "error",
            evidence=[
                "nothing is trained through this call, so it may be a reference" if is_reference else None
            ],
        )


def _called_as_an_object(case: Case) -> Iterator[Finding]:
    crash = case.run.crash
    if crash is not None and "Legacy autograd function" in crash.message:
        place = locate(user_site(crash.stack), "this calls an instance")
        yield CAUSE.finding(
            [], "a Function is called as an object", "call the class's apply, and make no instance", place
        )


def _silent_calls(rule: RuleFacts, case: Case) -> list[Site]:
    """A forward that hands back its argument runs no op, so only the reading of the attribute shows."""
    mentions = [module.mention for module in case.run.modules if module.calls and module.mention]
    on_instance = [each.site for each in mentions if each.rule is rule and _reads_forward(each.site)]
    sites = rule.fetched or (on_instance if rule.counts.forward == 0 else [])
    function = definition_of(rule.methods["forward"]) if sites and "forward" in rule.methods else None
    if function is None:
        return []
    arguments = {each.arg for each in function.args.args}
    returned = [node.value for node in ast.walk(function) if isinstance(node, ast.Return)]
    if not any(isinstance(each, ast.Name) and each.id in arguments for each in returned):
        return []
    return [site for site in sites if rule.counts.forward == 0 or _is_called(expression_at(site))]


def _reads_forward(site: Site) -> bool:
    statement = expression_at(site)
    return statement is not None and any(
        getattr(node, "attr", None) == "forward" for node in ast.walk(statement)
    )


def _is_called(node: ast.AST | None) -> bool:
    parent = next(ancestors(node), None) if node else None
    return isinstance(parent, ast.Call) and parent.func is node


CAUSE = Cause(
    "forward-called-directly",
    "rule-bypassed",
    "A rule's forward is called in place of apply.",
    """
    Only `apply` puts a rule's derivative into the graph. Called directly, by any alias, `forward` is an
    ordinary function: autograd differentiates its ops, and for `round` or `sign` that gives zero.

    Call `MyRule.apply(x)`. An `autograd.Function` supplies `ctx` itself.
    """,
    check=check,
)
