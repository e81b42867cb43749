"""The library's one exception."""


class RuleError(RuntimeError):
    """A rule is mistaken, or was used where it cannot give the right gradient."""

    __module__ = "torchrules"
