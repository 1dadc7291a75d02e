"""Drops operations that change nothing, and those whose results nothing needs."""

import torch

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import arguments
from fshard.plan.ir.graph import Op, Program, Value

aten = torch.ops.aten

_ALIASES = {aten.detach.default, aten.alias.default}
_RESHAPES = {aten.view.default, aten._unsafe_view.default}
_IDLE_IF_SAME = {*_RESHAPES, aten.expand.default, aten.slice.Tensor}


def simplify(program: Program) -> Program:
    """Drops aliases, transposes that cancel, idle reshapes, and clones that nothing could notice.

    before: t t detach sin
    after:  t sin
    """
    flow, returned = Flow(program), len(program.ops) - 1
    same: dict[Value, Value] = {}
    makers: dict[Value, Op] = {}
    ops = []
    for i, op in enumerate(program.ops):
        op = op.reading(same)
        if op.call is None or len(op.outs) != 1 or not op.reads:
            ops.append(op)
            continue
        source, out = op.reads[0], op.outs[0]
        maker = makers.get(source)
        if maker and {op.target, maker.target} <= _RESHAPES and _is_dense(maker.reads[0]):
            source = maker.reads[0]
            op = op._replace(reads=(source, *op.reads[1:]))
        if op.target in _ALIASES or (op.target in _IDLE_IF_SAME and source.meta == out.meta):
            same[out] = source
        elif maker is not None and _swapped(op) and _swapped(op) == _swapped(maker):
            same[out] = maker.reads[0]
        elif (
            op.target is aten.clone.default
            and source.meta == out.meta
            and _could_be_fresh(source, flow)
            and not (flow.is_written(out) or flow.is_written(source, i))
            and flow.last_use(out) < returned
        ):
            same[out] = source
        else:
            makers[out] = op
            ops.append(op)
    return program.running(ops)


def _could_be_fresh(value: Value, flow: Flow) -> bool:
    """A copy also starts at an aligned address, and applies a pending conjugation."""
    root = flow.root(value)
    return value.nbytes == root.nbytes and not (root.dtype and root.dtype.is_complex)


def _swapped(op: Op) -> set[int]:
    """The dims that `op` transposes, if that is what it does."""
    if op.target is aten.t.default:
        return {0, 1}
    if op.target is not aten.transpose.int or len(op.reads) > 1:
        return set()
    return {dim % max(len(op.reads[0].shape), 1) for dim in arguments(op)[1:]}


def _is_dense(value: Value) -> bool:
    return value.dtype is not None and (
        value.meta == Value.dense(value.shape, value.dtype, value.device).meta
    )


def eliminate_dead_code(program: Program) -> Program:
    """Drops operations whose results nothing needs. A draw stays, since it moves the generator.

    before: cos rand sin
    after:  rand sin
    """
    flow = Flow(program)
    needed: set[Value] = set()
    storages = set(program.inputs)
    ops = []
    for op in reversed(program.ops):
        writes_needed = op.writes and any(flow.root(v) in storages for v in op.written)
        if op.impure or writes_needed or not needed.isdisjoint(op.outs):
            needed.update(op.reads)
            storages.update(map(flow.root, op.reads))
            ops.append(op)
    return program.running(reversed(ops))


def drop_unread(program: Program, *targets: object) -> Program:
    """Removes the operations with these targets that a rewrite has left without a reader.

    Other such operations stay. A loss that is not returned still raises for a bad index.
    """
    flow = Flow(program)
    return program.running(
        op
        for op in program.ops
        if op.target not in targets or any(flow.readers[v] for v in op.outs)
    )
