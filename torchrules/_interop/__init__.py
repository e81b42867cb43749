"""Rules for code that somebody else wrote: torch's built-in ops, and existing `autograd.Function`s."""
