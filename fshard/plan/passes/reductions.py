"""Moves each gradient's reduction, and the cheap work around it, as early as they can go."""

import bisect
from collections import defaultdict
from collections.abc import Collection

import torch

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import is_rearrangement
from fshard.plan.ir.graph import Op, Program, Value, Wait, is_comm, rearranged
from fshard.plan.passes.weights import find_weights, is_vector

aten = torch.ops.aten

GRAD_COMMS = ("reduce_scatter", "all_reduce", "store")
"""The collectives that take a gradient to where it came from, in the order that it meets them."""

_ELEMENTWISE = {aten.add.Tensor, aten.where.self, aten.nan_to_num.default, aten.div.Tensor}


def place_reductions(program: Program) -> Program:
    """Moves each reduction up to where its gradient exists, in an order that all ranks share.

    Ranks record batches of different sizes, and torch then picks different kernels, which finish a
    layer's gradients in different orders. The order in which weights are used does not vary. So a
    reduction goes just before the next use of a weight, and never before its own layer is done.

        before: cos cos cos reduce_scatter(c)
        after:  cos cos reduce_scatter(c) cos
    """
    ops, flow = program.ops, Flow(program)
    recipes, _, uses = find_weights(program, flow)
    last_use: dict[tuple[object, int], int] = {}
    layer: dict[object, object] = {}
    matrix = None
    for at, weight, _ in uses:
        name = _leaf(recipes[weight])
        matrix = matrix if is_vector(weight) else name
        layer.setdefault(name, matrix)
        last_use[name, ops[at].phase] = at

    reductions = [i for i, op in enumerate(ops) if is_comm(op, "reduce_scatter", "all_reduce")]
    stops = sorted({*reductions, *(use.at for use in uses)})
    before: dict[int, list[Op]] = defaultdict(list)
    for i in reductions:
        op, name = ops[i], _leaf(ops[i])
        done = max(last_use.get((key, op.phase), -1) for key in (name, layer.get(name)))
        ready = min(max(flow.ready(op, i), done + 1), i)
        before[stops[bisect.bisect_left(stops, ready)]].append(op)
    return program.running(rearranged(ops, before, reductions))


def _leaf(op: Op) -> object:
    layout = op.comm.layouts[0]
    return layout.path, layout.tree_id


def _is_cheap(op: Op) -> bool:
    return op.call is not None and (is_rearrangement(op) or op.target in _ELEMENTWISE)


def _is_accumulation(op: Op, inputs: set[Value], flow: Flow, at: int) -> bool:
    """Whether `op` adds to an input that nothing else in the program touches."""
    if op.target is not aten.add_.Tensor or op.reads[0] not in inputs:
        return False
    return flow.readers[op.reads[0]] == [at]


def hoist_producers(program: Program) -> Program:
    """Moves the cheap work that leads to a reduction or an accumulator up to its operands.

    Autograd leaves the casts of all gradients to the very end of backward, so no reduction could
    start before then.

        before: cos cos cast cast
        after:  cos cast cos cast
    """
    flow, inputs = Flow(program), set(program.inputs)
    chosen, leaving = set[int](), set[int]()
    for i, op in reversed(list(enumerate(program.ops))):
        if is_comm(op, *GRAD_COMMS):
            leaving.add(i)
        elif _is_accumulation(op, inputs, flow, i) or (
            _is_cheap(op) and all(j in leaving for v in op.outs for j in flow.readers[v])
        ):
            leaving.add(i)
            chosen.add(i)
    return hoisted(program, flow, chosen)


def hoist_consumers(program: Program, kind: str) -> Program:
    """Moves what follows a finished reduction up to its wait, so that its result can be freed.

    That is cheap work such as a cast, and the collectives that come after `kind`.

        before: reduce_scatter.wait(c) reduce_scatter.start(b) cast cast cast
        after:  reduce_scatter.wait(c) cast reduce_scatter.start(b) cast cast
    """
    kinds = GRAD_COMMS[GRAD_COMMS.index(kind) + 1 :]
    flow, inputs = Flow(program), set(program.inputs)
    chosen, reduced = set[int](), set[Value]()
    for i, op in enumerate(program.ops):
        if isinstance(op.target, Wait) and op.kind in GRAD_COMMS:
            reduced.update(op.outs)
        elif not reduced.isdisjoint(op.reads) and (
            is_comm(op, *kinds) or _is_cheap(op) or _is_accumulation(op, inputs, flow, i)
        ):
            chosen.add(i)
            reduced.update(op.outs if op.call is not None else ())
    return hoisted(program, flow, chosen)


def hoist_selections(program: Program, donated: Collection[Value]) -> Program:
    """Moves up each `where(keep, new, old)` on a donated leaf, as in a step that may be skipped.

    Otherwise all new values would be made before the first old one could be overwritten.

        before: sin cos where where
        after:  sin where cos where
    """
    selections = (i for i, op in enumerate(program.ops) if op.target is aten.where.self)
    chosen = {
        i for i in selections if any(v in donated and v.shape for v in program.ops[i].reads[1:])
    }
    return hoisted(program, Flow(program), chosen)


def hoisted(program: Program, flow: Flow, chosen: set[int]) -> Program:
    """Moves the `chosen` operations up to where their operands exist."""
    before: dict[int, list[Op]] = defaultdict(list)
    moved: dict[Value, int] = {}
    for i in sorted(chosen):
        op = program.ops[i]
        settled = op._replace(reads=tuple(v for v in op.reads if v not in moved))
        place = max([flow.ready(settled, i), *(moved[v] for v in op.reads if v in moved)])
        if any(v in moved and flow.is_written(v) for v in op.reads):
            place = i
        before[place].append(op)
        moved.update(dict.fromkeys(op.outs, place))
    return program.running(rearranged(program.ops, before, chosen))
