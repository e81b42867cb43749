"""Places in code, and the events that are known by their place alone."""

from dataclasses import dataclass
from types import CodeType
from typing import Literal


@dataclass(eq=False, slots=True)
class Site:
    """One instruction of Python code. Sites are interned, so the same place is the same object."""

    code: CodeType
    #: The instruction's offset, or -1 where only the line is known.
    offset: int
    line: int
    whose: Literal["user", "library", "torch"]


#: Innermost first.
Stack = tuple[Site, ...]


def user_sites(stack: Stack) -> list[Site]:
    return [site for site in stack if site.whose == "user"]


def user_site(stack: Stack) -> Site | None:
    return next((site for site in stack if site.whose == "user"), None)


@dataclass(eq=False, slots=True)
class GradSwitch:
    """Where `no_grad`, `inference_mode` or `set_grad_enabled` took effect."""

    site: Site | None
    kind: Literal["no_grad", "inference_mode", "set_grad_enabled"]
    #: The function that it decorates.
    decorated: CodeType | None = None


@dataclass(eq=False, slots=True)
class Clearing:
    site: Site | None
    after_pass: int
    #: The script's own line set this one `.grad`, and did not call `zero_grad`.
    by_hand: bool = False


@dataclass(eq=False)
class Dropping:
    """A tool traced through a Function's forward and left its backward behind."""

    tool: Literal["compile", "export", "fx"]
    applied: Site | None
    traced: Site | None
    epoch: int
