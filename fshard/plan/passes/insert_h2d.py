"""Puts a fetch before each gather whose shards rest off the device."""

import dataclasses

from fshard.core.comm_op import Move
from fshard.plan.ir.graph import Op, Program, Start, Value, Wait


def stage(program: Program) -> Program:
    ops: list[Op] = []
    started: dict[Value, Op] = {}
    for op in program.ops:
        if isinstance(op.target, Start) and op.target.move.kind == "all_gather":
            fetches, op = _fetching(op)
            ops += fetches
            started[op.outs[0]] = op
        elif isinstance(op.target, Wait) and op.reads[0] in started:
            start = started[op.reads[0]]
            op = op._replace(target=Wait(start.target.move), reads=(*start.outs, *start.reads))
        ops.append(op)
    return program.running(ops)


def _fetching(start: Op) -> tuple[list[Op], Op]:
    gather, reads = start.target.move, list(start.reads)
    resting = [i for i, layout in enumerate(gather.layouts) if layout.rest is not None]
    fetches = []
    for dtype in dict.fromkeys(reads[i].dtype for i in resting):
        assert dtype is not None
        places = [i for i in resting if reads[i].dtype == dtype]
        for i in places:
            reads[i] = Value.dense(reads[i].shape, dtype, gather.mesh.device)
        move = Move("fetch", gather.mesh, tuple(gather.layouts[i] for i in places), dtype)
        sources, outs = [start.reads[i] for i in places], [reads[i] for i in places]
        fetches.append(start.beside(move, sources, outs))
    gather = dataclasses.replace(gather, layouts=tuple(at.resting(None) for at in gather.layouts))
    return fetches, start._replace(target=Start(gather), reads=tuple(reads))
