"""Processes and bytes. Nothing here is differentiable.

`job` makes a mesh. Before each collective, `agreement` has its ranks compare what they are about to
do, and `transport` then moves the data. `eager.py` puts the two together.
"""
