"""What findings call tensors, modules, optimizers and ops, and the evidence that several of them give."""

import functools
import itertools
import os
from collections.abc import Iterable, Sequence

from torchrules.diagnostics._analysis import parameters
from torchrules.diagnostics._model import counted
from torchrules.diagnostics._record.facts import LeafFacts, ModuleFacts, OptimizerFacts, RuleFacts, Value
from torchrules.diagnostics._record.stacks import Site, user_site

NOT_TRACED = "this step was not traced, so its lines are inferred; `--trace all` names each of them"
_MOST_NAMES = 3
_PLURALS = {"is": "are", "gets": "get"}


def site_name(site: Site) -> str:
    return f"{os.path.basename(site.code.co_filename)}:{site.line}"


def leaf_name(leaf: LeafFacts) -> str:
    if leaf.name:
        return leaf.name
    if leaf.owner is not None:
        return f"{module_name(leaf.owner)}.{leaf.attribute}"
    if leaf.keeper is not None:
        return f"{module_name(leaf.keeper)}.{leaf.kept_as}"
    kind = "parameter" if leaf.is_parameter else "tensor"
    if site := user_site(leaf.born):
        return f"the {kind} made at {site_name(site)}"
    return f"a {kind}"


def leaf_names(leaves: Iterable[LeafFacts]) -> list[str]:
    return list(dict.fromkeys(map(leaf_name, _oldest_first(leaves))))


def module_name(module: ModuleFacts) -> str:
    """The variable that holds the module, or else its path from the outermost module's class."""
    root, *inner = reversed(module.lineage)
    return module.name or ".".join([root.name or root.cls.__name__, *(each.attribute for each in inner)])


def optimizer_name(optimizer: OptimizerFacts) -> str:
    return optimizer.name or f"the {optimizer.kind} optimizer"


def step_name(optimizer: OptimizerFacts) -> str:
    return f"{optimizer.name}.step()" if optimizer.name else f"the {optimizer.kind} optimizer's step"


def op_name(value: Value) -> str:
    return value.op.strip("_")


def argument_name(rule: RuleFacts, position: int) -> str:
    names = rule.arguments
    return f"`{names[position]}`" if position < len(names) else f"argument {position + 1}"


def listing(names: Sequence[str]) -> str:
    """The names as `a, b and c`, or as `a, b, c and 2 more`."""
    if len(names) > _MOST_NAMES:
        names = [*names[:_MOST_NAMES], f"{len(names) - _MOST_NAMES} more"]
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def say(leaves: Iterable[LeafFacts], predicate: str) -> str:
    """A sentence about the leaves, such as `model.encoder gets no gradient (2 parameters)`."""
    leaves = _oldest_first(dict.fromkeys(leaves))
    names = _shortest_names(leaves)
    verb, rest = predicate.split(" ", 1)
    all_are_shown = len(leaves) == len(names) <= _MOST_NAMES
    count = "" if all_are_shown else f" ({len(leaves)} parameters)"
    return f"{listing(names)} {verb if len(names) == 1 else _PLURALS[verb]} {rest}{count}"


def names_of(leaves: Iterable[LeafFacts]) -> str:
    """The leaves as a short list of names."""
    return listing(_shortest_names(_oldest_first(leaves)))


def _shortest_names(leaves: list[LeafFacts]) -> list[str]:
    """The names of the leaves, with a module's name in place of its parameters where all are among them."""
    chosen = set(leaves)

    @functools.cache
    def is_whole(module: ModuleFacts) -> bool:
        return all(leaf in chosen or not leaf.trainable for leaf in parameters.leaves_under(module))

    def name_for(leaf: LeafFacts) -> str:
        around = leaf.lineage if len(chosen) > 1 else []
        whole = list(itertools.takewhile(is_whole, around))
        return module_name(whole[-1]) if whole else leaf_name(leaf)

    return list(dict.fromkeys(map(name_for, leaves)))


def _oldest_first(leaves: Iterable[LeafFacts]) -> list[LeafFacts]:
    return sorted(leaves, key=lambda leaf: leaf.born_at)


def how_long_missing(leaves: Sequence[LeafFacts]) -> str | None:
    """Evidence that says for how many steps the leaves have had no gradient."""
    steps = max((leaf.steps["missing"].streak for leaf in leaves), default=0)
    if steps and any(leaf.steps["applied"] for leaf in leaves):
        since = max(leaf.steps["missing"].since for leaf in leaves)
        return f"seen since backward pass {since}; it had a gradient before"
    return f"seen in {steps} of {steps} optimizer steps" if steps else None


def seen_in(steps: int) -> str:
    return f"seen in {counted(steps, 'traced step')}"
