"""The script's leaves, rules, modules and optimizers, and its names for them."""

from torchrules.diagnostics._record.facts import RunFacts
from torchrules.diagnostics._record.inventory.journal import Journal
from torchrules.diagnostics._record.inventory.leaves import Leaves
from torchrules.diagnostics._record.inventory.modules import Modules
from torchrules.diagnostics._record.inventory.names import Names
from torchrules.diagnostics._record.inventory.optimizers import Optimizers
from torchrules.diagnostics._record.inventory.rule_book import RuleBook
from torchrules.diagnostics._record.inventory.ties import Ties
from torchrules.diagnostics._record.measuring import Meter
from torchrules.diagnostics._record.patches.counting import RunCounter
from torchrules.diagnostics._record.schedule import Schedule


class Inventory:
    """What all parts of a recorder share: the run, and the tables from the script's live objects to its facts."""

    def __init__(self, run: RunFacts, schedule: Schedule, counter: RunCounter) -> None:
        self.run = run
        self.schedule = schedule
        self.meter = Meter()
        self.leaves = Leaves(run)
        self.ties = Ties(self.leaves)
        self.rules = RuleBook(run, counter)
        self.modules = Modules(run, self.leaves, self.rules)
        self.optimizers = Optimizers(run, self.leaves, schedule)
        self.names = Names(self.leaves, self.modules, self.optimizers)
        self.journal = Journal(run, self.leaves, self.optimizers, schedule, self.meter)
