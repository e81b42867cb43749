"""The records that the recorder writes and the findings read. They hold no tensor, and need no torch."""

from torchrules.diagnostics._record.facts.places import (
    Clearing,
    Dropping,
    GradSwitch,
    Site,
    Stack,
    user_site,
    user_sites,
)
from torchrules.diagnostics._record.facts.readings import Comparison, Health, Reading
from torchrules.diagnostics._record.facts.records import (
    Bypass,
    Derivative,
    Foreign,
    Leaf,
    Mention,
    ModuleFacts,
    OptimizerFacts,
    Origin,
    Pass,
    RuleCall,
    RuleFacts,
    Tally,
    Value,
)
from torchrules.diagnostics._record.facts.run import Crash, Run

__all__ = [
    "Bypass",
    "Clearing",
    "Comparison",
    "Crash",
    "Derivative",
    "Dropping",
    "Foreign",
    "GradSwitch",
    "Health",
    "Leaf",
    "Mention",
    "ModuleFacts",
    "OptimizerFacts",
    "Origin",
    "Pass",
    "Reading",
    "RuleCall",
    "RuleFacts",
    "Run",
    "Site",
    "Stack",
    "Tally",
    "Value",
    "user_site",
    "user_sites",
]
