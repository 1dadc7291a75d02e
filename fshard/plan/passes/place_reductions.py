"""Starts each reduction as soon as its gradient exists, in an order that all ranks share.

Ranks record batches of different sizes, and torch then picks different kernels, which finish a
layer's gradients in different orders. The order in which weights are used does not vary. So a
reduction is placed just before the next use of a weight, and never before its own layer is done.
"""

import bisect
from collections import defaultdict

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.analysis.param_uses import find_weights, is_vector
from fshard.plan.ir.graph import Op, Program, is_comm, rearranged, split


def place_reductions(program: Program) -> Program:
    ops, flow = program.ops, Flow(program)
    recipes, _, uses = find_weights(program, flow)
    last_use: dict[tuple[object, int], int] = {}
    layer: dict[object, object] = {}
    matrix = None
    for at, weight in uses:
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
    layout = op.target.layouts[0]
    return layout.path, layout.tree_id


def overlap(program: Program, kind: str) -> Program:
    """Lets each collective of `kind` run until the next one starts, or until its result is needed.

    If nothing is computed before the next, it runs until the one after. So at most two are in
    flight, which bounds the full gradients that are held. Where gradients go on to be stored,
    none is left in flight past its pass: a full disk must show before any parameter is updated.
    """
    ops, flow, end = list(program.ops), Flow(program), len(program.ops) - 1
    places = [i for i, op in enumerate(ops) if is_comm(op, kind)]
    later = [*places, end, end]
    stores = kind != "store" and any(is_comm(op, "store") for op in ops)
    turns = [i for i in range(1, end) if stores and ops[i].phase != ops[i - 1].phase] + [end]
    before: dict[int, list[Op]] = defaultdict(list)
    for number, i in enumerate(places):
        idle = not any(op.call is not None and op.base is None for op in ops[i : later[number + 1]])
        limit = min(later[number + 1 + idle], turns[bisect.bisect_right(turns, i)])
        deadline = min(flow.deadline(ops[i], i) or limit, limit)
        ops[i], wait = split(ops[i])
        before[deadline].append(wait)
    return program.running(rearranged(ops, before))
