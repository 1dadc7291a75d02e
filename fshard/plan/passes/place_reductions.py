"""Starts each reduction as soon as its gradient exists, in an order that all ranks share.

Ranks record batches of different sizes, and torch then picks different kernels, which finish a
layer's gradients in different orders. The order in which weights are used does not vary. So a
reduction is placed just before the next use of a weight, and never before its own layer is done.
"""

import bisect
from collections import defaultdict

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.analysis.param_uses import find_weights, is_vector
from fshard.plan.ir.graph import Op, Program, is_comm, rearranged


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
    layout = op.comm.layouts[0]
    return layout.path, layout.tree_id
