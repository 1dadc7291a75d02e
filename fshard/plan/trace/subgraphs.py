"""Gives a body that is repeated, such as a microbatch, one subgraph to plan and compile.

It is recorded every time even so, since its Python may read something else each time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.compare import first_difference
from fshard.plan.ir.graph import RETURN, Op, Program, Value
from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.plan.trace.higher_order import check_joined
from fshard.sharding import pytree


def repeat(graph: GraphBuilder, body: Callable[..., Any], rows: Sequence[Any]) -> list[Any]:
    """`[body(row) for row in rows]`, as calls of one subgraph for rows that run alike."""
    known: list[Program] = []
    results = []
    for row in rows:
        leaves = pytree.leaves(row)
        fresh, shared, output = _subgraph(graph, body, row)
        subgraph = next((earlier for earlier in known if _same(earlier, fresh)), fresh)
        if subgraph is fresh and not any(v.symbolic for v in fresh.outputs):
            known.append(fresh)
        reads = [graph.value(x) for x in leaves if isinstance(x, Tensor)] + shared
        output = _fakes_like(graph, output)
        made = [x for x in pytree.leaves(output) if isinstance(x, Tensor)]
        flow = Flow(subgraph)
        writes = tuple(i for i, v in enumerate(subgraph.inputs) if flow.is_written(v))
        outs = [graph.value(x) for x in made]
        graph.emit(subgraph, reads, outs, None, writes=writes, impure=True)
        for x in made:
            graph.bind_sizes(x)
        results.append(output)
    return results


def _subgraph(
    graph: GraphBuilder, body: Callable[..., Any], row: Any
) -> tuple[Program, list[Value], Any]:
    """`body` as a program of the row's tensors and the outer values it uses; its result."""
    outer = graph.ops, graph.outer_ops, graph.numbers, graph.masks
    graph.outer_ops += tuple(graph.ops)
    graph.ops, graph.numbers, graph.masks = [], dict(graph.numbers), dict(graph.masks)
    ranges, graph.ranges = graph.ranges, ()
    try:
        row = _fakes_like(graph, row)
        own = [graph.value(x) for x in pytree.leaves(row) if isinstance(x, Tensor)]
        # Copies, so that no result is a view of something outside.
        output = pytree.replace(body(row), torch.is_tensor, lambda xs: map(torch.clone, xs))
        made = [graph.value(x) for x in pytree.leaves(output) if isinstance(x, Tensor)]
        ops = (*graph.ops, Op(RETURN, tuple(made), impure=True, phase=graph.phase))
    finally:
        graph.ops, graph.outer_ops, graph.numbers, graph.masks = outer
        graph.ranges = ranges
    check_joined(ops)
    inside = {*own, *(v for op in ops for v in op.outs)}
    shared = list(dict.fromkeys(v for op in ops for v in op.reads if v not in inside))
    return Program((*own, *shared), ops), shared, output


def _fakes_like(graph: GraphBuilder, tree: Any) -> Any:
    return pytree.replace(
        tree, torch.is_tensor, lambda xs: [graph.new_fake(x, x.stride()) for x in xs]
    )


def _same(a: Program, b: Program) -> bool:
    return len(a.inputs) == len(b.inputs) and first_difference(a, b, id) is None
