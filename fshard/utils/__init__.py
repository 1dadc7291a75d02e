"""Helpers that know nothing of ranks."""
