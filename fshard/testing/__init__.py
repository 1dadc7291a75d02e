"""Differential testing: train a model with fshard and with a peer, and compare every step."""

from fshard.testing.comparison import assert_matches, compare
from fshard.testing.report import Report

__all__ = ["Report", "assert_matches", "compare"]
