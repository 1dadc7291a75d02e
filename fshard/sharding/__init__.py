"""What a sharded program means: differentiable gathers, reductions and collectives."""
