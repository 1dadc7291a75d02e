"""Scales each argument of an update where it is used, so that no scaled copy of all is held.

Unscaling and clipping copy every gradient before the first is needed, and the caller keeps the
originals. A step with its own backward frees those as it goes, and is left alone.
"""

from collections.abc import Collection

import torch

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import RETURN, Op, Program, Start, Value, Wait

_SCALINGS = (torch.ops.aten.mul.Tensor, torch.ops.aten.div.Tensor)
_MOST_READS = 3
"""A norm reads a gradient twice, and the update once. Each reader scales it afresh."""


def rescale_on_use(program: Program, donated: Collection[Value]) -> Program:
    if any(op.backward or op.bodies for op in program.ops):
        return program
    flow, inputs = Flow(program), set(program.inputs)
    recipes: dict[Value, Op] = {}
    ops: list[Op] = []

    def is_put_off(op: Op) -> bool:
        if op.target not in _SCALINGS or not (op.reads[0] in inputs or op.reads[0] in recipes):
            return False
        readers = [program.ops[i].target for i in flow.readers[op.outs[0]]]
        pinned = len(readers) > _MOST_READS or any(
            target is RETURN or isinstance(target, Start | Wait) for target in readers
        )
        by_scalar = op.reads[0].shape and not any(v.shape for v in op.reads[1:])
        return bool(by_scalar) and not pinned and not any(map(flow.is_written, op.reads + op.outs))

    def emit(op: Op) -> None:
        copies = {v: v.twin() for v in op.reads if v in recipes}
        for value, copy in copies.items():
            emit(recipes[value]._replace(outs=(copy,)))
        ops.append(op.reading(copies))

    for op in program.ops:
        if is_put_off(op):
            recipes[op.outs[0]] = op
        else:
            emit(op)
    return program.running(ops)
