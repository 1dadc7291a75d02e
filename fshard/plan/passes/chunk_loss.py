"""Runs a projection and its cross-entropy in chunks of rows, so that the logits never exist whole.

Each chunk goes forward and at once backward, so no product is computed twice. The loop stands where
backward was, and what reads the loss is put off until then. If that cannot be, as when a collective
reads it, the loop stands where the loss was.
"""

from collections.abc import Sequence

import torch

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.analysis.logits import Head, find_head
from fshard.plan.ir import branches
from fshard.plan.ir.graph import Op, Program, Value, rearranged
from fshard.plan.passes.gather_as_nll import as_nll, picks_one_class
from fshard.plan.passes.loss_loop import LossLoop, loss_loop
from fshard.plan.schedule import Schedule

_NLL = torch.ops.aten.nll_loss_forward.default

FEWEST_ROWS = 16
_CPU_ROWS, _GPU_ROWS = 256, 2048
"""With fewer rows, reading the weight again for each chunk slows its products."""
_LEAST_BYTES = 2**22
_WIDE = 8192
"""So many classes are chunked for a dynamic batch, however small it was when recorded."""
_COPIES = 3
"""How many tensors like the logits torch's cross-entropy holds in backward."""


def chunk_loss(program: Program, schedule: Schedule) -> Program:
    """Turns a head and its cross-entropy into a loop over chunks of rows.

    before: mm nll_loss_forward nll_loss_backward mm
    after:  row_loop
    """
    for op in [op for op in program.ops if op.target is _NLL or picks_one_class(op)]:
        if op.outs[0] in branches.cases(program.ops):
            continue  # A loop cannot be skipped with its branch.
        tried, loss = (program, op) if op.target is _NLL else as_nll(program, op)
        at = (flow := Flow(tried)).made.get(loss.outs[0])
        head = None if at is None else find_head(tried.ops, flow, at)
        if head is not None and (rows := _rows(tried.ops, head, schedule)):
            program = _chunked(tried, flow, head, rows) or program
    return program


def _rows(ops: Sequence[Op], head: Head, schedule: Schedule) -> int | None:
    """The rows in a chunk, if the loop is worth its while. A budget may make them fewer."""
    weight, scores = ops[head.places[0]].reads[-1], ops[head.loss].reads[0]
    assert scores.dtype is not None and weight.dtype is not None
    (count, width), on_cpu = scores.shape, scores.device == torch.device("cpu")
    row_bytes = width * scores.dtype.itemsize
    rows = max(_CPU_ROWS if on_cpu else _GPU_ROWS, _LEAST_BYTES // row_bytes)
    if schedule.memory is None and scores.symbolic and width >= _WIDE:
        return rows
    least = rows if schedule.memory is None else FEWEST_ROWS
    wide_sum = 2 * weight.nbytes * (weight.dtype.itemsize < 4)
    saves = _COPIES * (count - least) * row_bytes > wide_sum
    in_place = not wide_sum and count * row_bytes > _LEAST_BYTES  # Even one chunk is a gain.
    return rows if saves or in_place else None


def _chunked(program: Program, flow: Flow, head: Head, rows: int) -> Program | None:
    for early, at in ((False, head.places[-1]), (True, head.loss)):
        loop = loss_loop(program.ops, flow, head, rows, early)
        put_off = None if loop is None else _put_off(program.ops, flow, head, loop, at)
        if loop is not None and put_off is not None:
            before = {**loop.later, at: [*loop.ops, *(program.ops[i] for i in put_off)]}
            return program.running(rearranged(program.ops, before, [*head.places, *put_off]))
    return None


def _put_off(
    ops: Sequence[Op], flow: Flow, head: Head, loop: LossLoop, at: int
) -> list[int] | None:
    """The operations that must follow the loop if it runs `at` that position, provided they can."""
    late: set[Value] = {v for op in loop.ops for v in op.outs}
    moved, own, reads = [], set(head.places), list(loop.reads)

    def is_late(value: Value) -> bool:
        return value in late or flow.root(value) in late

    for i, op in enumerate(ops[head.places[0] : at], head.places[0]):
        if i in own or not any(map(is_late, op.reads)):
            continue
        if op.call is None or op.impure or not late.issuperset(map(flow.root, op.written)):
            return None
        moved.append(i)
        reads += [(v, i) for v in op.reads if not is_late(v)]
        late.update(op.outs)
    same = (flow.ready(Op(ops[i].target, (v,)), max(i, at)) <= min(i, at) for v, i in reads)
    return moved if all(same) and not any(is_late(v) for v, _ in reads) else None
