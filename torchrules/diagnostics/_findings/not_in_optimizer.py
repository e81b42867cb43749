"""A parameter gets gradients, and no optimizer holds it."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Blame, Cause
from torchrules.diagnostics._findings._shared.history import ancestry, is_connected
from torchrules.diagnostics._findings._shared.orphans import orphans
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.wording import born_at, leaf_names, module_name, phrase
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Leaf, ModuleFacts, user_site, user_sites


def check(case: Case) -> Iterator[Finding]:
    found = orphans(case)
    trained = [leaf for leaf in case.run.leaves if leaf.applied]
    if not found or not any(leaf.owner for leaf in trained):
        return  # Only an input is being optimised, as in an attack or a style transfer.
    survey = _Survey(case, found, trained)
    groups: dict[object, list[tuple[Leaf, Blame]]] = {}
    for leaf in found:
        blame = survey.blame(leaf)
        if blame is not None:
            groups.setdefault(
                (blame.location and blame.location.line, blame.message, blame.excuse), []
            ).append((leaf, blame))
    for group in groups.values():
        leaves, blame = [leaf for leaf, _ in group], group[0][1]
        case.claimed.update(leaves)
        yield CAUSE.finding(
            leaf_names(leaves),
            f"{phrase(leaves, 'is never updated', 'are never updated')}: {blame.message}",
            blame.hint,
            blame.location,
            *blame.related,
            severity="note" if blame.excuse else "warning",
            evidence=[blame.excuse],
        )


class _Survey:
    def __init__(self, case: Case, found: list[Leaf], trained: list[Leaf]) -> None:
        self._case = case
        self._orphans = set(found)
        self._trained = set(trained)
        self._trained_roots = {leaf.owner.root for leaf in trained if leaf.owner}
        # Of two optimizers that hold the same tensors, one was meant for the others: that which steps after
        # the passes that feed them, or else the later.
        held = max((leaf.optimizers for leaf in trained if leaf.optimizers), key=len)
        feeding = {during.stack for during in case.passes if not during.received.isdisjoint(found)}
        self._optimizer = max(reversed(held), key=lambda each: not feeding.isdisjoint(each.follows))
        self._made = locate(user_site(self._optimizer.born), "the optimizer is made here, without it")
        self._excuses: dict[ModuleFacts, str | None] = {}

    def blame(self, leaf: Leaf) -> Blame | None:
        owner, keeper, made = leaf.owner, leaf.keeper, self._made
        born = born_at(leaf, "it is made here")
        if owner is not None and not owner.training:
            return None  # A teacher, or a network that scores the output.
        in_trained_model = owner is not None and owner.root in self._trained_roots
        if keeper is not None and keeper.root in self._trained_roots and not in_trained_model:
            hint = "keep layers in nn.ModuleList or nn.ModuleDict, and tensors in nn.Parameter or nn.ParameterList"
            return Blame(born or made, hint, [made], message=f"{module_name(keeper)} does not register it")
        if leaf.born_in is not None and not in_trained_model and not leaf.loaded:
            return Blame(
                born, "make the layer once, in __init__", message="it is made anew in each forward pass"
            )
        if (
            owner is None
            and leaf.name is None
            and any(site.code.co_name == "__init__" for site in user_sites(leaf.born)[:1])
        ):
            hint = "wrap the finished tensor in nn.Parameter: casting or scaling one gives a plain tensor"
            return Blame(
                born,
                hint,
                [made],
                message="the module holds a tensor computed from it, and not the parameter",
            )
        if leaf.born_at > self._optimizer.born_at > 0 and in_trained_model:
            hint = "make it before the optimizer, or pass it to optimizer.add_param_group"
            return Blame(born, hint, [made], message="it was made after the optimizer")
        if leaf.receipts < 2:
            return None
        if leaf.was_frozen:
            hint = "pass it to optimizer.add_param_group when it is unfrozen, or give the optimizer every parameter"
            return Blame(made or born, hint, [born], message="it was unfrozen, but no optimizer holds it")
        hint = "give it to the optimizer, or freeze it with requires_grad_(False)"
        if not all(self._optimizer.groups):
            hint = "one of the optimizer's groups is empty: parameters() is a generator, and can be read only once"
        excuse = self._excuse(owner.root) if owner else None
        return Blame(
            made or born, hint, [born], excuse=excuse, message="it gets gradients, but no optimizer holds it"
        )

    def _excuse(self, root: ModuleFacts) -> str | None:
        if root not in self._excuses:
            self._excuses[root] = self._find_excuse(root)
        return self._excuses[root]

    def _find_excuse(self, root: ModuleFacts) -> str | None:
        family = root.family()
        left_out = {leaf for module in family for leaf in module.leaves} & self._orphans
        layers = [
            module.leaves
            for module in family
            if not module.children and not left_out.isdisjoint(module.leaves)
        ]
        if any(leaf.loaded for leaf in left_out) or any(
            leaf.optimizers for leaves in layers for leaf in leaves
        ):
            return "it was loaded or picked out, so it may be frozen on purpose"
        if root in self._trained_roots:
            kept = sum(leaf in self._trained for module in family for leaf in module.leaves)
            if len(left_out) >= kept and not self._feeds(self._trained, left_out):
                return "only the end of the model is trained, which may be on purpose"
            return None if len(left_out) <= kept else "most of the model is left out, which may be on purpose"
        if not (self._feeds(self._trained, left_out) or self._feeds(left_out, self._trained)):
            return "it runs beside the trained model, so it may only provide targets"
        return None

    def _feeds(self, earlier: set[Leaf], later: set[Leaf]) -> bool:
        """Whether an op that uses one of the `later` leaves takes a value computed from an `earlier` one."""
        for during in self._case.passes:
            owners = {leaf.owner for leaf in later if leaf.owner and not leaf.owner.children}
            users = [
                v
                for v in during.reached
                if v.module in owners or any(parent.leaf in later for parent in v.parents)
            ]
            if any(value.leaf in earlier for value in ancestry(users, is_connected)):
                return True
        return False


CAUSE = Cause(
    "not-in-optimizer",
    "not-updated",
    "A parameter gets gradients, and no optimizer holds it.",
    """
    `model.parameters()` misses layers in a plain list or dict, plain tensors, the result of
    `nn.Parameter(...).to(...)`, and anything made after the optimizer.

    Modules in eval mode are left alone, and parts that look frozen on purpose get a note.
    `requires_grad_(False)` says so for certain, and saves computing their gradients.
    """,
    check=check,
)
