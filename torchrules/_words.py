"""Lists of names: written into the code, and read out in messages."""

import difflib
from collections.abc import Iterable


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def listing(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A question that suggests the nearest known name, with a space after it; or "" if none is near."""
    return "".join(
        f"Did you mean `{nearest}`? " for nearest in difflib.get_close_matches(name, list(known), n=1)
    )
