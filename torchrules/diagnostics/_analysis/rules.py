"""The calls of rules and Functions among recorded values, and whether their derivatives ran."""

from types import CodeType

from torchrules.diagnostics._analysis.cuts import Cut
from torchrules.diagnostics._analysis.graph import ancestry, tracked_parents
from torchrules.diagnostics._record.facts import Pass, RuleCall, RuleFacts, Value

#: How many ops may lie between a cut and a rule that is still taken to be what the cut is about.
_ADJACENT = 2


def rules_fired_in(during: Pass) -> set[RuleFacts]:
    return {value.call.rule for value in during.reached if value.call}


def is_recorded(call: RuleCall) -> bool:
    """Whether the call made a graph node."""
    return any(output.tracked for output in call.outputs)


def custom_call(value: Value) -> RuleCall | None:
    """The call of a rule that made the value, unless that rule is one of torch's own Functions."""
    return value.call if value.call and value.call.rule.whose != "torch" else None


def backward_code(rule: RuleFacts) -> CodeType | None:
    return rule.methods.get("backward") or rule.methods.get("vjp")


def idle_call_among(values: list[Value], cut: Cut) -> RuleCall | None:
    """The first call among these values whose derivative the cut kept from running."""
    fired = rules_fired_in(cut.during)
    for distance, call in enumerate(map(custom_call, values)):
        if call is None or not call.rule.has_derivative:
            continue
        # A library's Function that only passes its input through is a hook, as sharded trainers put around layers.
        if call.passes_through and call.rule.whose != "user":
            continue
        # A rule that works elsewhere, and is far from the cut, is not what the cut is about.
        is_adjacent = distance < _ADJACENT and call.rule.whose == "user"
        if call.rule not in fired or (is_adjacent and cut.during.reached.isdisjoint(call.outputs)):
            return call
    return None


def is_a_target_for(call: RuleCall, cut: Cut) -> bool:
    """Whether the stopped value is compared with the call's own input, as in `(z - quantise(z).detach()) ** 2`."""
    entry = cut.untracked_path()[-1]
    compares = "sub" in entry.op or "loss" in entry.op
    inputs = ancestry(filter(None, call.inputs))
    return cut.is_deliberate and compares and any(parent in inputs for parent in tracked_parents(entry))
