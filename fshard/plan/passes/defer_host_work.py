"""Puts off the host's work on offloaded shards, so that it waits for a GPU only a few times.

The host may not read what has been stored, nor overwrite what has been fetched, until it has
settled with the device. Such work, and all the host's work that follows from it, is held back until
the device needs a result or the program ends.
"""

from dataclasses import dataclass, field

from fshard.distributed.transport import transfers
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import RETURN, Op, Program, Start, Value, Wait


@dataclass
class _Backlog:
    """What has happened since the host last settled. The sets but `made` hold roots."""

    stored: set[Value] = field(default_factory=set)
    fetched: set[Value] = field(default_factory=set)
    ops: list[Op] = field(default_factory=list)
    made: set[Value] = field(default_factory=set)
    read: set[Value] = field(default_factory=set)
    written: set[Value] = field(default_factory=set)


def defer_host_work(program: Program) -> Program:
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
            ops += [op.sibling(transfers.settle, ())._replace(impure=True), *backlog.ops]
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
