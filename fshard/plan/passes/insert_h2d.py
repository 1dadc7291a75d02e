"""Puts a fetch before each gather whose shards are offloaded."""

import dataclasses

from fshard.core import CommOp
from fshard.plan.ir.graph import Op, Program, Start, Value, Wait


def insert_h2d(program: Program) -> Program:
    ops: list[Op] = []
    started: dict[Value, Op] = {}
    for op in program.ops:
        if isinstance(op.target, Start) and op.kind == "all_gather":
            fetches, op = _fetching(op)
            ops += fetches
            started[op.outs[0]] = op
        elif isinstance(op.target, Wait) and op.reads[0] in started:
            start = started[op.reads[0]]
            op = op._replace(target=Wait(start.comm), reads=(*start.outs, *start.reads))
        ops.append(op)
    return program.running(ops)


def _fetching(start: Op) -> tuple[list[Op], Op]:
    gather, reads = start.comm, list(start.reads)
    offloaded = [i for i, layout in enumerate(gather.layouts) if layout.offload is not None]
    fetches = []
    for dtype in dict.fromkeys(reads[i].dtype for i in offloaded):
        assert dtype is not None
        places = [i for i in offloaded if reads[i].dtype == dtype]
        for i in places:
            reads[i] = Value.dense(reads[i].shape, dtype, gather.mesh.device)
        comm = CommOp("fetch", gather.mesh, tuple(gather.layouts[i] for i in places), dtype)
        sources, outs = [start.reads[i] for i in places], [reads[i] for i in places]
        fetches.append(start.sibling(comm, sources, outs))
    layouts = tuple(at.offloaded_to(None) for at in gather.layouts)
    gather = dataclasses.replace(gather, layouts=layouts)
    return fetches, start._replace(target=Start(gather), reads=tuple(reads))
