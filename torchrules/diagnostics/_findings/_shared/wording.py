"""Names and places, as findings give them."""

import os
from collections.abc import Iterable, Sequence

from torchrules.diagnostics._findings._shared.source import locate, locate_class, locate_return
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import (
    Leaf,
    ModuleFacts,
    OptimizerFacts,
    Pass,
    RuleFacts,
    Site,
    Stack,
    user_site,
)

_MOST_NAMES = 3


def leaf_name(leaf: Leaf) -> str:
    if leaf.name:
        return leaf.name
    if leaf.owner is not None:
        return f"{module_name(leaf.owner)}.{leaf.attribute}"
    if leaf.keeper is not None:
        return f"{module_name(leaf.keeper)}.{leaf.kept_as}"
    site = user_site(leaf.born)
    kind = "parameter" if leaf.is_parameter else "tensor"
    return (
        f"the {kind} made at {os.path.basename(site.code.co_filename)}:{site.line}" if site else f"a {kind}"
    )


def leaf_names(leaves: Iterable[Leaf]) -> list[str]:
    return list(dict.fromkeys(map(leaf_name, sorted(leaves, key=lambda leaf: leaf.born_at))))


def module_name(module: ModuleFacts) -> str:
    """With no variable to go by, the path from the outermost module's class."""
    *inner, root = module.lineage
    return module.name or ".".join(
        [root.name or root.cls.__name__, *(each.attribute for each in reversed(inner))]
    )


def optimizer_name(optimizer: OptimizerFacts) -> str:
    return optimizer.name or f"the {optimizer.kind} optimizer"


def phrase(leaves: Sequence[Leaf], singular: str, plural: str) -> str:
    """`model.encoder gets no gradient (2 parameters)`: whole modules are named in place of their parameters."""
    chosen = set(leaves)
    whole: dict[ModuleFacts, bool] = {}
    names: dict[str, None] = {}
    for leaf in sorted(leaves, key=lambda leaf: leaf.born_at):
        name = leaf_name(leaf)
        for module in leaf.owner.lineage if leaf.owner and len(chosen) > 1 else ():
            if module not in whole:
                whole[module] = all(
                    each in chosen or not each.trainable for m in module.family() for each in m.leaves
                )
            if not whole[module]:
                break
            name = module_name(module)
        names[name] = None
    count = f" ({len(chosen)} parameters)" if len(chosen) > len(names) or len(names) > _MOST_NAMES else ""
    return f"{listing(list(names))} {singular if len(names) == 1 else plural}{count}"


def listing(names: Sequence[str]) -> str:
    shown = [*names[:_MOST_NAMES], f"{len(names) - _MOST_NAMES} more"] if len(names) > _MOST_NAMES else names
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def defined_at(rule: RuleFacts) -> Location | None:
    code = rule.methods.get("forward") or next(iter(rule.methods.values()), None)
    return locate_class(code, f"{rule.name} is defined here") if code else None


def backward_returns_at(rule: RuleFacts, note: str) -> Location | None:
    code = next(
        (rule.methods[name] for name in ("backward", "vjp", "partials", "jvp") if name in rule.methods), None
    )
    return locate_return(code, note) if code and rule.whose == "user" else None


def backward_ran_at(during: Pass) -> Location | None:
    return locate(user_site(during.stack), "backward ran here")


def library_site(stack: Stack) -> Site | None:
    """The innermost line of a library beneath the user's, if the op was not the user's own."""
    for site in stack:
        if site.whose != "torch":
            return site if site.whose == "library" and "site-packages" in site.code.co_filename else None
    return None


def born_at(leaf: Leaf, note: str) -> Location | None:
    return locate(user_site(leaf.born), note)
