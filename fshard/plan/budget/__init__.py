"""Fits a step into `Schedule(memory=...)`."""
