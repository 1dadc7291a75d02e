"""What a sharded program means: differentiable gathers, reductions and collectives.

`sharded.py` has the value, `primitives.py` the linear maps on it, and `autograd.py` their rules.
"""
