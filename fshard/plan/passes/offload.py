"""Schedules the fetches of offloaded shards, and the work that the host does on them."""

import dataclasses
from dataclasses import dataclass, field

from fshard.core.comm_op import CommOp
from fshard.distributed.transport import transfers
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import RETURN, Op, Program, Start, Value, Wait


def insert_fetches(program: Program) -> Program:
    """Puts a fetch before each gather whose shards are offloaded.

    before: all_gather.start(a) all_gather.start(b)
    after:  fetch(a) all_gather.start(a) fetch(b) all_gather.start(b)
    """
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


@dataclass
class _Backlog:
    """What has happened since the host last synchronized. The sets but `made` hold roots."""

    stored: set[Value] = field(default_factory=set)
    fetched: set[Value] = field(default_factory=set)
    ops: list[Op] = field(default_factory=list)
    made: set[Value] = field(default_factory=set)
    read: set[Value] = field(default_factory=set)
    written: set[Value] = field(default_factory=set)


def defer_host_work(program: Program) -> Program:
    """Puts off the host's work on offloaded shards, so that it waits for a GPU only a few times.

    The host may not read what has been stored, nor overwrite what has been fetched, until it has
    synchronized with the device. Such work, and all the host's work that follows from it, is held
    back until the device needs a result or the program ends.

        before: store.wait(a) adamw store.wait(b) adamw
        after:  store.wait(a) store.wait(b) synchronize adamw adamw
    """
    if not any(map(_crosses, program.ops)):
        return program
    flow, ops, backlog = Flow(program), list[Op](), _Backlog()
    for op in program.ops:
        read, written = set(map(flow.root, op.reads)), set(map(flow.root, op.written))
        touches = op.base is None and not isinstance(op.target, Wait)
        too_early = touches and (read & backlog.stored or written & backlog.fetched)
        follows = backlog.made & {*op.reads} or read & backlog.written or written & backlog.read
        if (too_early or follows) and _is_host_work(op):
            backlog.ops.append(op)
            backlog.made.update(op.outs)
            backlog.read |= read
            backlog.written |= written
            continue
        if too_early or follows or op.target is RETURN:
            ops += [op.sibling(transfers.synchronize, ())._replace(impure=True), *backlog.ops]
            backlog = _Backlog()
        ops.append(op)
        if _crosses(op) and op.kind == "store":
            backlog.stored.update(op.outs)
        elif _crosses(op):
            backlog.fetched |= read
    return program.running(ops)


def _crosses(op: Op) -> bool:
    """Whether `op` waits for a transfer between the host and another device."""
    return isinstance(op.target, Wait) and op.comm.is_transfer and not _is_host_work(op)


def _is_host_work(op: Op) -> bool:
    if isinstance(op.target, Start | Wait):
        comm = op.comm
        if comm.kind != "store" and comm.mesh.device.type != "cpu":
            return False
    devices = (value.device for value in (*op.reads, *op.outs))
    return not op.impure and all(at is None or at.type == "cpu" for at in devices)
