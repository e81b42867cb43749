"""While every op is heard: the value that each makes, and what that came from."""
