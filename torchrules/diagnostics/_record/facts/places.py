"""Places in code, and the events that are known by their place alone."""

from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Literal


@dataclass(eq=False, slots=True)
class Site:
    """One instruction of Python code. Sites are interned, so the same place is the same object."""

    code: CodeType
    #: The instruction's offset, or -1 where only the line is known.
    offset: int
    line: int
    #: Python's own library counts as torch's.
    whose: Literal["user", "library", "torch"]
    #: Where the user's line calls a library, the innermost line that was running there.
    inside: "Site | None" = None
    _pairs: "dict[Site, Site]" = field(default_factory=dict)

    def over(self, inside: "Site | None") -> "Site":
        """This place, with a library's line running beneath it."""
        if inside is None:
            return self
        return self._pairs.get(inside) or self._pairs.setdefault(inside, replace(self, inside=inside))


#: Innermost first.
Stack = tuple[Site, ...]


def user_sites(stack: Stack) -> list[Site]:
    return [site for site in stack if site.whose == "user"]


def user_site(stack: Stack) -> Site | None:
    """The user's innermost line, over a library's. With no line of the user's, the library's alone."""
    inside = None
    for site in stack:
        if site.whose == "user":
            return site.over(inside)
        if site.whose == "library":
            inside = inside or site
    return inside


@dataclass(eq=False, slots=True)
class GradSwitch:
    """Where `no_grad`, `inference_mode` or `set_grad_enabled` took effect."""

    site: Site | None
    kind: Literal["no_grad", "inference_mode", "set_grad_enabled"]
    #: The first line of the function that it decorates.
    decorated: Site | None = None


@dataclass(eq=False)
class Dropping:
    """A tool traced through a Function's forward and left its backward behind."""

    tool: Literal["compile", "export", "fx"]
    applied: Site | None
    traced: Site | None
    epoch: int
