"""Places in running code, and stacks of them, as the facts hold them. `sites` makes them from frames."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Literal

#: Whose code something is. Python's own library counts as torch's.
Whose = Literal["user", "library", "torch"]


@dataclass(eq=False, slots=True)
class Site:
    """One instruction of Python code. Sites are interned, so the same place is the same object."""

    code: CodeType
    #: The instruction's offset, or -1 where only the line is known.
    offset: int
    line: int
    whose: Whose
    #: Where the user's line calls a library, the innermost line that was running there.
    inside: Site | None = None
    _pairs: dict[Site, Site] = field(default_factory=dict)

    def over(self, inside: Site | None) -> Site:
        """This site, paired with the line of a library that is running beneath it."""
        if inside is None:
            return self
        return self._pairs.get(inside) or self._pairs.setdefault(inside, replace(self, inside=inside))


#: The sites of the running frames, innermost first.
Stack = tuple[Site, ...]


def user_sites(stack: Stack) -> list[Site]:
    return [site for site in stack if site.whose == "user"]


def user_site(stack: Stack) -> Site | None:
    """The user's innermost site in a stack, paired with a library's beneath it. Without one, the library's alone."""
    inside = None
    for site in stack:
        if site.whose == "user":
            return site.over(inside)
        if site.whose == "library":
            inside = inside or site
    return inside
