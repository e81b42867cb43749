"""The script's leaves, rules, modules and optimizers, and its names for them."""
