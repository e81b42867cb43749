"""The records that the recorder writes and the findings read. They hold no tensor, and need no torch."""

from torchrules.diagnostics._record.facts.log import Events, Log
from torchrules.diagnostics._record.facts.places import (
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
    "Comparison",
    "Crash",
    "Derivative",
    "Dropping",
    "Events",
    "Foreign",
    "GradSwitch",
    "Health",
    "Leaf",
    "Log",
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
