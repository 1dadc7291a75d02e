"""Processes and bytes. Nothing here is differentiable."""
