"""Anything with a forward, a vjp and a jvp, carried through autograd, torch.func and tracers."""
