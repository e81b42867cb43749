"""From a `Rule` subclass to a derivative in every mode.

Stored files name `base`, `keys`, `markers` and `module`, so those cannot move.
"""
