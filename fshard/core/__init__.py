"""Meshes, sharded values, differentiable collectives and the wire: what a program means."""
