"""One application of a rule, as a primitive. It serves every kind of argument and every mode."""
