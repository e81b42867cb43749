"""The calls of rules and Functions, and the comparison of their derivatives with finite differences."""
