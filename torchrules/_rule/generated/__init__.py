"""Code written out for one rule and its common calls, which hands the rest to `general`."""
