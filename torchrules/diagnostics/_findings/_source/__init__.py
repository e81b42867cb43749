"""Reads the user's source, to point at it and to fill in what no op shows."""
