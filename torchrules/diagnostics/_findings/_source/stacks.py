"""Whose code asked torch for something."""

from torchrules.diagnostics._record.facts import Site, Stack


def caller_of_torch(stack: Stack) -> Site | None:
    """The innermost line outside torch, be it the user's or a library's."""
    return next((site for site in stack if site.whose != "torch"), None)
