"""The tables that say which modules each term of a loss trains."""

import itertools
from typing import NamedTuple

from torchrules.diagnostics._analysis import Analysis, CutSearch, parameters
from torchrules.diagnostics._analysis.cuts import first_cut_from
from torchrules.diagnostics._analysis.graph import leaves_behind
from torchrules.diagnostics._analysis.losses import constant_terms, numbers_in
from torchrules.diagnostics._model import Location, Loss, LossTerm, Untrained
from torchrules.diagnostics._record.facts import LeafFacts, ModuleFacts, Pass, Term, Value
from torchrules.diagnostics._record.stacks import Site, user_site
from torchrules.diagnostics._writing import locate, places, wording

_MOST_COLUMNS = 8
_MOST_CUTS = 200


class _Row(NamedTuple):
    site: Site | None
    values: list[Value]
    during: Pass
    trains: set[LeafFacts]
    #: `None` if the term is a Python number.
    term: Term | None = None


def term_tables(analysis: Analysis) -> list[Loss]:
    """For each line that calls `backward`, which modules each term of its loss trains."""
    trained = [leaf for leaf in analysis.run.leaves if leaf.trainable and analysis.is_trained(leaf)]
    # Calls of one line from several places, as in a warm-up and a main loop, count once.
    losses = {user_site(stack): terms for stack, terms in analysis.run.terms.items() if terms}
    tables = []
    for site, terms in losses.items():
        rows = [
            _Row(line, term.latest, term.during, set(analysis.trained_by(term)), term)
            for line, term in terms.items()
        ]
        rows += _numbers(rows[-1].during, analysis)
        if any(row.trains for row in rows):
            columns = _columns(trained, [row.trains for row in rows])
            tables.append(
                Loss(_place(site), list(columns), [_describe(row, columns, analysis) for row in rows])
            )
    return tables


def _numbers(during: Pass, analysis: Analysis) -> list[_Row]:
    """A row for each term that went into the loss as a Python number."""
    totals = (total for term, total in constant_terms(during) if term is total)
    escapes = {
        escape.site: escape for total in totals for escape in numbers_in(total, during, analysis.links)
    }
    return [_Row(site, [escape], during, set()) for site, escape in escapes.items()]


def _columns(leaves: list[LeafFacts], trains: list[set[LeafFacts]]) -> dict[str, set[LeafFacts]]:
    """The table's columns: whole models, split until each term trains all of a column or none of it."""
    parts: list[ModuleFacts | LeafFacts] = list(
        dict.fromkeys(leaf.owner.root if leaf.owner else leaf for leaf in leaves)
    )
    wanted = set(leaves)

    def held(part: ModuleFacts | LeafFacts) -> set[LeafFacts]:
        return (
            {part} & wanted
            if isinstance(part, LeafFacts)
            else wanted.intersection(parameters.leaves_under(part))
        )

    waiting = list(parts)
    for part in waiting:
        own = held(part)
        is_partly_trained = any(own & each and own - each for each in trains)
        if isinstance(part, LeafFacts) or not part.children or not is_partly_trained:
            continue
        inside: list[ModuleFacts | LeafFacts] = [*part.leaves, *part.children]
        members = list(filter(held, inside))
        if len(parts) + len(members) - 1 <= _MOST_COLUMNS:
            parts[parts.index(part) : parts.index(part) + 1] = members
            waiting += members
    columns: dict[str, set[LeafFacts]] = {}
    for number, part in enumerate(parts):
        name = wording.leaf_name(part) if isinstance(part, LeafFacts) else wording.module_name(part)
        columns.setdefault(name if number < _MOST_COLUMNS else "others", set()).update(held(part))
    return columns


def _describe(row: _Row, columns: dict[str, set[LeafFacts]], analysis: Analysis) -> LossTerm:
    missed = {name: leaves for name, leaves in columns.items() if leaves.isdisjoint(row.trains)}
    connected = set(leaves_behind(*row.values)) if missed else set()
    search = CutSearch(row.during, analysis.links, row.values)
    cuts = list(itertools.islice(search.all_cuts(), _MOST_CUTS)) if missed else []
    untrained = []
    for name, leaves in missed.items():
        if row.term and not leaves.isdisjoint(row.term.reaches):
            untrained.append(Untrained(name, "cleared"))
        elif row.term and not leaves.isdisjoint(connected):
            stops = (stop.value.site for stop in row.term.stops if stop.value)
            untrained.append(Untrained(name, "zero", _place(next(stops, None))))
        elif cut := first_cut_from(leaves, cuts):
            untrained.append(Untrained(name, "cut", places.outermost(analysis.blame(cut).location)))
        else:
            untrained.append(Untrained(name, "unused"))
    return LossTerm(_place(row.site), [name for name in columns if name not in missed], untrained)


def _place(site: Site | None) -> Location | None:
    return places.outermost(locate(site))
