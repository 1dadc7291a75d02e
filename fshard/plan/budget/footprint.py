"""The bytes that a program needs at each operation, with room for what kernels allocate."""

import numpy as np
from numpy.typing import NDArray

from fshard.plan.analysis.memory import usage
from fshard.plan.budget.workspace import workspace
from fshard.plan.ir.graph import FREE, Program
from fshard.plan.passes.insert_frees import insert_frees

_SCALARS = 1024
"""Python numbers that kernels wrap, and the like."""


def footprint(program: Program) -> NDArray[np.int64]:
    """For a program that has no frees yet. An operation with bodies counts at their peak."""
    freed, needs = insert_frees(program), list[int]()
    rows = usage(freed)
    for op in (op for op in freed.ops if op.target is not FREE):
        steps = Program((), (op,)).unrolled() if op.bodies else (op,)
        most = max(sum(next(rows)) + workspace(x) for x in steps if x.target is not FREE)
        if op.reads is program.ops[len(needs)].reads:  # Else it came with the frees.
            needs.append(most + _SCALARS)
    return np.array(needs, dtype=np.int64)


def own_peak(body: Program) -> int:
    """The most that a program with frees needs, beyond its arguments."""
    steps = (op for op in body.ops if op.target is not FREE)
    pairs = zip(usage(body), steps, strict=True)
    return max(sum(held) - held.arguments + workspace(op) for held, op in pairs)
