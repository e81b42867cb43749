"""Objects <-> their tensor leaves, and grad, vjp and jvp over them."""
