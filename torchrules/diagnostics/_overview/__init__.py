"""The parts of a report besides its findings, one to a module."""
