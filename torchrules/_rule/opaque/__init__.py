"""Running a method as Python on plain tensors: one that is marked opaque, or in a graph one that is not pure."""
