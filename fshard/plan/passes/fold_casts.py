"""Folds into each collective the casts and the fetch around it.

A weight that is only ever read in a narrower dtype is gathered in that dtype, which is exact. A
cast or fetch of its shard is left to the gather, so that it happens when the gather does. Likewise
a gradient's cast is left to its reduction, which then casts and packs it in one pass.
"""

import dataclasses

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import is_cast
from fshard.plan.ir.graph import Op, Program, Start, Value, Wait, is_comm


def fold_casts(program: Program) -> Program:
    ops, flow = list(program.ops), Flow(program)
    same: dict[Value, Value] = {}
    for i, op in enumerate(program.ops):
        if not is_comm(op, "all_gather"):
            continue
        (source,), (full,), comm = op.reads, op.outs, op.comm
        if (cast := _sole_step(source, program, flow)) and is_cast(cast):
            source = cast.reads[0]
        elif casts := _narrowing_readers(full, program, flow):
            full = casts[0].outs[0].twin()
            comm = dataclasses.replace(comm, dtype=full.dtype or comm.dtype)
            same.update((cast.outs[0], full) for cast in casts)
        if (fetch := _sole_step(source, program, flow)) and is_comm(fetch, "fetch"):
            layout = comm.layouts[0].offloaded_to(fetch.comm.layouts[0].offload)
            source, comm = fetch.reads[0], dataclasses.replace(comm, layouts=(layout,))
        ops[i] = op._replace(target=comm, reads=(source,), outs=(full,))
    return program.running(op.reading(same) for op in ops)


def fold_gradient_casts(program: Program) -> Program:
    """The collectives stay as they are, so ranks need not fold alike. CPU ranks pack nothing."""
    flow, sources = Flow(program), dict[Value, Value]()
    for op in program.ops:
        scatters = isinstance(op.target, Start) and op.kind == "reduce_scatter"
        if scatters and op.comm.mesh.device.type != "cpu":
            for full in op.reads:
                cast, only_here = _sole_step(full, program, flow), len(flow.readers[full]) == 2
                if cast and is_cast(cast) and only_here and cast.reads[0].nbytes < full.nbytes:
                    sources[full] = cast.reads[0]
    return program.running(
        op.reading(sources) if isinstance(op.target, Start | Wait) else op
        for op in program.ops
        if not (op.outs and op.outs[0] in sources)
    )


def _sole_step(value: Value, program: Program, flow: Flow) -> Op | None:
    """The operation that made `value` from one other, if neither changes afterwards."""
    if value not in flow.made or flow.is_written(value):
        return None
    op = program.ops[flow.made[value]]
    return op if len(op.reads) == 1 and not flow.is_written(op.reads[0], flow.made[value]) else None


def _narrowing_readers(full: Value, program: Program, flow: Flow) -> list[Op]:
    readers = [program.ops[i] for i in flow.readers[full]]
    if not readers or not all(map(is_cast, readers)):
        return []
    outs = [op.outs[0] for op in readers]
    alike = len({out.dtype for out in outs}) == 1 and outs[0].nbytes < full.nbytes
    shared = len(outs) > 1 and any(flow.last_use(out) == len(program.ops) - 1 for out in outs)
    return readers if alike and not shared and not any(map(flow.is_written, outs)) else []
