"""Tracing a function on fake tensors."""
