"""The graph that `jit` records, and the checks on it."""
