"""The former paths, until `_overview` imports the new ones."""
