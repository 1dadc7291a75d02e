"""Moves collectives and updates out of runs of elementwise work, which Inductor can then fuse.

A norm's weight is awaited in the middle of the norm. Here that wait moves up to the last matrix
product, and what cannot move up moves down to the next. They keep their order among themselves.
"""

from fshard.plan.analysis.cost_model import flops
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Op, Program, Value


class _Group:
    """Operations that stay together, and the storages that they read and set."""

    def __init__(self, flow: Flow) -> None:
        self._flow, self.ops = flow, list[Op]()
        self._made, self._read, self._written = set[Value](), set[Value](), set[Value]()

    def add(self, op: Op) -> None:
        self.ops.append(op)
        self._made.update(op.outs)
        self._read.update(map(self._flow.root, op.reads))
        self._written.update(map(self._flow.root, op.written))

    def precedes(self, op: Op) -> bool:
        """Whether `op` must come after these."""
        needs = any(v in self._made or self._flow.root(v) in self._written for v in op.reads)
        return needs or any(self._flow.root(v) in self._read for v in op.written)


def widen_regions(program: Program, compiled: bool) -> Program:
    flow, ops = Flow(program), list[Op]()
    up, run, down = (_Group(flow) for _ in range(3))
    for op in program.ops:
        fixed = (op.impure and not op.is_random) or bool(op.bodies) or flops(op) > 0
        fusible = op.call is not None and not op.impure
        if fixed or (fusible and down.precedes(op)):
            ops += up.ops + run.ops + down.ops
            up, run, down = (_Group(flow) for _ in range(3))
        if fixed:
            ops.append(op)
        elif fusible:
            run.add(op)
        else:
            (down if down.ops or op.writes or run.precedes(op) else up).add(op)
    return program.running(ops)
