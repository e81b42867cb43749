"""`check`: a rule against finite differences, and each of its modes against the others."""

from torchrules.testing._check.run import check

__all__ = ["check"]
