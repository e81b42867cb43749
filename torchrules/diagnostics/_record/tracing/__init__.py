"""The traced forward pass: the `Value` that each op makes, and what that came from."""
