"""Turns what `_analysis` found into findings, with the names and places that they show."""
