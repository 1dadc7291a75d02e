"""Runs each in-place update as soon as its gradient has been reduced, which then need not be held.

With clipping, updates depend on the norm of all gradients and stay where they are.
"""

from collections import defaultdict
from collections.abc import Collection

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Op, Program, Start, Value, Wait, rearranged


def optimizer_in_backward(program: Program, donated: Collection[Value]) -> Program:
    # A store can find the disk full, and that must leave the parameters intact.
    if any(isinstance(op.target, Start) and op.kind == "store" for op in program.ops):
        return program
    program = _scalars_first(program)
    flow, inputs = Flow(program), set(program.inputs)
    before: dict[int, list[Op]] = defaultdict(list)
    moved, touched, arrived, barrier = [], dict[Value, int](), set[Value](), 0
    for i, op in enumerate(program.ops):
        if op.call is None and op.writes and not op.impure and not op.outs:
            homes = list(op.written)
            if inputs.issuperset(homes) and not arrived.isdisjoint(op.reads):
                free_from = (touched.get(home, -1) + 1 for home in homes)
                before[max(flow.ready(op, i), barrier, *free_from)].append(op)
                moved.append(i)
        touched.update((flow.root(value), i) for value in op.reads)
        arrived.update(op.outs if isinstance(op.target, Wait) else ())
        barrier = i + 1 if op.impure else barrier
    return program.running(rearranged(program.ops, before, moved))


def _scalars_first(program: Program) -> Program:
    """Moves work on scalar inputs alone, such as the learning rate's schedule, to the front."""
    flow = Flow(program)
    known = {v for v in program.inputs if v.shape == () and not flow.is_written(v)}
    moved = []
    for i, op in enumerate(program.ops):
        scalar = op.outs and all(v.shape == () and not flow.is_written(v) for v in op.outs)
        if op.call is not None and scalar and not op.impure and known.issuperset(op.reads):
            known.update(op.outs)
            moved.append(i)
    return program.running(rearranged(program.ops, {0: [program.ops[i] for i in moved]}, moved))
