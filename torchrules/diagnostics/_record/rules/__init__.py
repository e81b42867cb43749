"""The calls of rules and Functions, and `--verify`."""
