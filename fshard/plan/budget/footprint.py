"""The bytes that a program needs at each position, before it has frees."""

import numpy as np
from numpy.typing import NDArray

from fshard.plan.analysis.peaks import peaks
from fshard.plan.ir.graph import Program
from fshard.plan.passes.insert_frees import insert_frees

Needs = NDArray[np.int64]
"""The bytes that a program needs at each position."""

_SCALARS = 1024
"""Python numbers that kernels wrap, and the like."""


def footprint(program: Program) -> Needs:
    """An operation with bodies counts at their peak."""
    needs = list[int]()
    for op, most in peaks(insert_frees(program)):
        if op.reads is program.ops[len(needs)].reads:  # Else it came with the frees.
            needs.append(most + _SCALARS)
    return np.array(needs, dtype=np.int64)
