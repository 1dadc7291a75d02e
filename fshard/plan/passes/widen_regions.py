"""Moves collectives and updates out of runs of elementwise work, which Inductor can then fuse.

A norm's weight is awaited in the middle of the norm. Here that wait moves up to the last matrix
product, and what cannot move up moves down to the next. They keep their order among themselves.
"""

import itertools
from collections import defaultdict

import torch

from fshard.plan.analysis.cost_model import flops
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Op, Program, Value, rearranged

_NEARBY = 2
"""How many products an operation may pass, and keep its operands for."""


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
    program = _join_readers(program)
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


def _join_readers(program: Program) -> Program:
    """Moves elementwise work down to its one elementwise reader, as a gated activation's halves."""
    flow, ops = Flow(program), program.ops
    products = list(itertools.accumulate(flops(op) > 0 for op in ops))
    before: dict[int, list[Op]] = defaultdict(list)
    moved: set[int] = set()
    for i in reversed(range(len(ops))):
        readers = flow.readers[ops[i].outs[0]] if _is_elementwise(ops[i]) else []
        if len(readers) != 1 or (at := readers[0]) in moved or not _is_elementwise(ops[at]):
            continue
        if 0 < products[at] - products[i] <= _NEARBY and flow.ready(ops[i], at) <= i:
            before[at].append(ops[i])
            moved.add(i)
    return program.running(rearranged(ops, before, moved))


def _is_elementwise(op: Op) -> bool:
    pure = len(op.outs) == 1 and not op.writes and not op.impure
    return pure and op.aten is not None and torch.Tag.pointwise in op.aten.tags
