"""Gathers and reduces a stacked `(layers, ...)` weight layer by layer, as if it were a list.

Autograd gives each layer's gradient the size of the whole stack, in zeros, and adds those up.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import torch

from fshard.core.comm_op import CommOp
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import arguments, calling, is_cast, viewing, writing
from fshard.plan.ir.graph import Op, Program, Value, Wait, is_comm, rearranged
from fshard.plan.passes.ordered import adds_terms
from fshard.utils.errors import leaf, warn

aten = torch.ops.aten

Layers = dict[int, Value]
"""Some of a stack's layers, by number. In a gradient, the others are zero."""

_KEEP_ZEROS = (aten.nan_to_num.default, aten.where.self, aten.div.Tensor, aten.add.Tensor)


def unstack_gathers(program: Program) -> Program:
    """Gathers each layer of a stack on its own, if the step only ever indexes the stack.

    before: all_gather() mm mm mm mm mm
    after:  all_gather([0]) all_gather([1]) mm mm mm mm mm
    """
    flow, ops = Flow(program), list[Op]()
    stacks: dict[Value, Layers] = {}
    same: dict[Value, Value] = {}
    for op in program.ops:
        if is_comm(op, "all_gather") and (used := _indexed(op.outs[0], program.ops, flow)):
            if _splits_layers(op):
                stacks[op.outs[0]] = {i: _layer(op.outs[0]) for i in sorted(used)}
                for i, full in stacks[op.outs[0]].items():
                    shard = _layer(op.reads[0], view=True)
                    ops.append(viewing(op, aten.select.int, [op.reads[0], 0, i], shard))
                    ops.append(
                        op._replace(target=_of_layer(op.comm, i), reads=(shard,), outs=(full,))
                    )
                continue
            _warn_if_stacked(op, len(used))
        if not op.reads or op.reads[0] not in stacks:
            ops.append(op.reading(same))
        elif is_cast(op):
            stacks[op.outs[0]] = _each_layer(op, stacks, ops)
        else:
            same.update((out, stacks[op.reads[0]][i]) for i, out in (_picked(op) or {}).items())
    return program.running(ops)


def _picked(op: Op) -> Layers | None:
    """The layers that `op` takes from its operand, if that is all that it does."""
    if op.target not in (aten.select.int, aten.unbind.int) or len(op.reads) > 1:
        return None
    stack, *rest = arguments(op)
    dim, *index = rest or [0]
    if dim % len(stack.shape):
        return None
    return {index[0] % stack.shape[0]: op.outs[0]} if index else dict(enumerate(op.outs))


def _indexed(stack: Value, ops: Sequence[Op], flow: Flow) -> set[int] | None:
    """The layers that are read, if nothing reads the stack as a whole."""
    used: set[int] = set()
    for op in (ops[i] for i in flow.readers[stack]):
        found = _indexed(op.outs[0], ops, flow) if is_cast(op) else _picked(op)
        if found is None:
            return None
        used.update(found)
    return None if flow.is_written(stack) or stack.symbolic else used


def _splits_layers(op: Op) -> bool:
    """Whether each rank has a shard of every layer."""
    layout = op.comm.layouts[0]
    return len((layout.parent or layout).global_tail or ()) < len(op.reads[0].shape)


def _warn_if_stacked(gather: Op, layers: int) -> None:
    layout, ndim = gather.comm.layouts[0], len(gather.reads[0].shape)
    axis = next((axis for axis, dim in layout.placements if dim == -ndim), None)
    if axis and layers > 1 and ndim > 2 and gather.comm.mesh.size > 1:
        warn(
            f"The step takes {leaf(layout.path)} apart along dim 0, which is the dim that is "
            "sharded, so all its layers are gathered at once. Shard a later dim, with a rule that "
            f"gives {{{axis!r}: 1}}, and each layer is gathered when it is used."
        )


def unstack_gradients(program: Program) -> Program:
    """Reduces each layer's gradient on its own, and stacks the shards.

    before: add reduce_scatter()
    after:  reduce_scatter([1]) reduce_scatter([0])
    """
    flow, ops = Flow(program), list[Op]()
    stacks: dict[Value, Layers] = {}
    for op in program.ops:
        plain = op.backward and len(op.outs) == 1 and not op.outs[0].symbolic
        if adds_terms(op) and op.reads[1] in stacks:
            for i, terms in stacks[op.reads[1]].items():
                total = _layer(op.reads[0], view=True)
                ops.append(viewing(op, aten.select.int, [op.reads[0], 0, i], total))
                ops.append(op._replace(reads=(total, terms)))
        elif not plain or any(flow.is_written(v) for v in op.reads):
            ops.append(op)
        elif is_comm(op, "reduce_scatter") and op.reads[0] in stacks and _splits_layers(op):
            if op.comm.ordered:  # Its result has the ranks first, and then the layers.
                ranks, depth, *rest = op.outs[0].shape
                by_layer = op._replace(outs=(_dense(op.outs[0], [depth, ranks, *rest]),))
                stacks[op.outs[0]] = _each_layer(by_layer, stacks, ops)
            else:
                ops += _stacking(op, _each_layer(op, stacks, ops))
        else:
            if layers := _layers_of(op, stacks, ops):
                stacks[op.outs[0]] = layers
            whole = layers and op.target is aten.add.Tensor and len(layers) == op.outs[0].shape[0]
            ops += _stacking(op, layers) if whole else [op]
    return program.running(ops)


def _layers_of(op: Op, stacks: dict[Value, Layers], ops: list[Op]) -> Layers:
    """The layers of the result of `op`, if they are known. What computes them is added to `ops`."""
    (out,), args = op.outs, arguments(op)
    if out.dtype is None or not out.shape or out.meta != _dense(out, out.shape).meta:
        return {}
    if op.target is aten.select_backward.default and len(op.reads) == 1:
        return (
            {} if args[2] % len(out.shape) else {args[3] % out.shape[0]: _packed(op, args[0], ops)}
        )
    if op.target is aten.stack.default and args[1:] in ([], [0]):
        alike = all(v.dtype == out.dtype for v in op.reads)
        return {i: _packed(op, v, ops) for i, v in enumerate(args[0])} if alike else {}
    if not (op.target in _KEEP_ZEROS or is_cast(op)):
        return {}
    # The condition of `where` is the one operand that may be no stack.
    if op.target is aten.where.self:
        terms = args[1:]
    else:
        terms = args[:2] if op.target is aten.add.Tensor else args[:1]
    if not all(v in stacks and v.shape == out.shape for v in terms) or any(
        v.shape for v in op.reads if v not in terms
    ):
        return {}
    if op.target is aten.add.Tensor:
        plain = (
            op.call is not None and not op.call.kwargs and {v.dtype for v in terms} == {out.dtype}
        )
        return stacks[terms[0]] | stacks[terms[1]] | _each_layer(op, stacks, ops) if plain else {}
    by_number = op.target is not aten.div.Tensor or (len(op.reads) == 1 and args[1] != 0)
    alike = len({frozenset(stacks[v]) for v in terms}) == 1
    return _each_layer(op, stacks, ops) if alike and by_number else {}


def _each_layer(op: Op, stacks: dict[Value, Layers], ops: list[Op]) -> Layers:
    """Adds `op` to `ops` for each layer that all its stacked operands have, last layer first."""
    shared = set.intersection(*(set(stacks[v]) for v in op.reads if v in stacks))
    layers = {i: _layer(op.outs[0]) for i in sorted(shared, reverse=True)}
    for i, out in layers.items():
        reads = tuple(stacks[v][i] if v in stacks else v for v in op.reads)
        target = _of_layer(op.target, i) if isinstance(op.target, CommOp) else op.target
        ops.append(op._replace(target=target, reads=reads, outs=(out,)))
    return layers


def _stacking(op: Op, layers: Layers) -> list[Op]:
    (out,), zeros = op.outs, _layer(op.outs[0])
    every = [layers.get(i, zeros) for i in range(out.shape[0])]
    blank = calling(
        op, aten.zeros.default, [zeros.shape], zeros, dtype=out.dtype, device=out.device
    )
    return [blank, calling(op, aten.stack.default, [every], out)]


def _packed(like: Op, layer: Value, ops: list[Op]) -> Value:
    dense = _dense(layer, layer.shape)
    if dense.meta == layer.meta:
        return layer
    ops.append(
        calling(like, aten.clone.default, [layer], dense, memory_format=torch.contiguous_format)
    )
    return dense


def _of_layer(comm: CommOp, number: int) -> CommOp:
    """Sharded dims count from the end, so a layer has the layout of its stack."""
    (layout,) = comm.layouts
    named = dataclasses.replace(layout, path=f"{layout.path}[{number}]")
    return dataclasses.replace(comm, layouts=(named,))


def _layer(stack: Value, *, view: bool = False) -> Value:
    if view:
        return dataclasses.replace(stack, shape=stack.shape[1:], stride=stack.stride[1:])
    return _dense(stack, stack.shape[1:])


def _dense(like: Value, shape: Sequence[int]) -> Value:
    assert like.dtype is not None
    return Value.dense(shape, like.dtype, like.device)


def stack_on_arrival(program: Program) -> Program:
    """Copies each reduced layer into its stack at once, so that the gradient is not held twice.

    before: reduce_scatter.wait([1]) reduce_scatter.wait([0]) stack
    after:  reduce_scatter.wait([1]) empty put reduce_scatter.wait([0]) put
    """
    flow, ops = Flow(program), program.ops
    before: dict[int, list[Op]] = defaultdict(list)
    replaced = []
    for i, op in enumerate(ops):
        if op.target is not aten.stack.default or len(arguments(op)) > 1 or op.outs[0].symbolic:
            continue
        made = [flow.made.get(v, -1) for v in op.reads]
        reduced = (
            isinstance(ops[at].target, Wait) and ops[at].kind == "reduce_scatter" for at in made
        )
        if all(reduced) and not any(map(flow.is_written, op.reads)):
            (out,) = op.outs
            options = {"dtype": out.dtype, "device": out.device}
            before[min(made) + 1].append(
                calling(op, aten.empty.memory_format, [out.shape], out, **options)
            )
            for number, (layer, at) in enumerate(zip(op.reads, made, strict=True)):
                before[at + 1].append(writing(op, _put, [out, number, layer]))
            replaced.append(i)
    return program.running(rearranged(ops, before, replaced))


def _put(stack: torch.Tensor, number: int, layer: torch.Tensor) -> None:
    stack[number] = layer
