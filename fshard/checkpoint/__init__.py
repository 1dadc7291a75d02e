"""Checkpoints that load at any world size."""
