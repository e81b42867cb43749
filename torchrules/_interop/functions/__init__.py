"""Running an `autograd.Function` outside autograd, for `from_function`."""
