"""Backward passes: counting each, and checking some."""
