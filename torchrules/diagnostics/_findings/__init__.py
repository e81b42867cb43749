"""One file a cause."""

CODES = {}
