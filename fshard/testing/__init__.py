"""Differential testing: train a model with fshard and with a peer, and compare every step."""

from fshard.testing.report import Report
from fshard.testing.run import assert_matches, compare

__all__ = ["Report", "assert_matches", "compare"]
