"""Gives a body that is repeated, such as a microbatch, one subgraph to record, plan and compile.

To record is to run the body's Python, which is slow, and which may do something else each time:
it can count its calls, append to a list or advance an iterator. So a recording is watched, as the
whole step is for its guards. If it left all older Python state as it found it, the next would
start from the same state and do the same. It then serves every later row of the same shapes.

Any other row is recorded anew. If it ran the same operations, it still shares the subgraph.
Draws need no care, since they are operations, which each call of the subgraph runs again.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.core.context import Recorder
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.compare import first_difference
from fshard.plan.ir.graph import RETURN, Op, Program, Value
from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.plan.trace.guards.closure import Effects
from fshard.plan.trace.guards.places import is_value
from fshard.plan.trace.higher_order import check_joined
from fshard.sharding import adjoints, pytree


class _Body(NamedTuple):
    """One recording of a body."""

    subgraph: Program
    """A program of the row's tensors, followed by the `shared` values from outside."""
    shared: list[Value]
    writes: tuple[int, ...]
    output: Any
    collectives: range
    """The numbers that its plain collectives were given."""
    adjoints: list[str]


def repeat(
    graph: GraphBuilder,
    tracer: Recorder,
    effects: Effects,
    body: Callable[..., Any],
    rows: Sequence[Any],
) -> Iterator[Any]:
    """`map(body, rows)`, as calls of one subgraph for rows that run alike."""
    known: list[Program] = []
    reusable: dict[object, _Body] = {}
    for row in rows:
        if found := reusable.get(_outline(row)):
            adjoints.repeat(tracer, found.collectives, found.adjoints)
        else:
            record = functools.partial(_record, graph, tracer, body, row, known)
            found, changed_state = effects.watching(record)
            if changed_state:
                reusable.clear()
            elif not tracer.forced_adjoints and _can_repeat(graph, found):
                reusable[_outline(row)] = found
        output = _fakes_like(graph, found.output)
        reads, outs = _values(graph, row) + found.shared, _values(graph, output)
        graph.emit(found.subgraph, reads, outs, None, writes=found.writes, impure=True)
        for x in filter(torch.is_tensor, pytree.leaves(output)):
            graph.bind_sizes(x)
        yield output


def _record(
    graph: GraphBuilder, tracer: Recorder, body: Callable[..., Any], row: Any, known: list[Program]
) -> _Body:
    """Takes its subgraph from those that are `known`, or else adds it to them."""
    outer = graph.ops, graph.outer_ops, graph.numbers, graph.masks
    graph.outer_ops += tuple(graph.ops)
    graph.ops, graph.numbers, graph.masks = [], dict(graph.numbers), dict(graph.masks)
    ranges, graph.ranges = graph.ranges, ()
    collectives_before, adjoints_before = tracer.collectives, len(tracer.adjoints)
    try:
        row = _fakes_like(graph, row)
        own = _values(graph, row)
        # Copies, so that no result is a view of something outside.
        output = pytree.replace(body(row), torch.is_tensor, lambda xs: map(torch.clone, xs))
        made = _values(graph, output)
        ops = (*graph.ops, Op(RETURN, tuple(made), impure=True, phase=graph.phase))
    finally:
        graph.ops, graph.outer_ops, graph.numbers, graph.masks = outer
        graph.ranges = ranges
    check_joined(ops)
    inside = {*own, *(v for op in ops for v in op.outs)}
    shared = list(dict.fromkeys(v for op in ops for v in op.reads if v not in inside))
    fresh = Program((*own, *shared), ops)
    subgraph = next((earlier for earlier in known if _same(earlier, fresh)), fresh)
    if subgraph is fresh and not any(v.symbolic for v in made):
        known.append(fresh)
    flow = Flow(fresh)
    writes = tuple(i for i, v in enumerate(fresh.inputs) if flow.is_written(v))
    collectives = range(collectives_before, tracer.collectives)
    return _Body(subgraph, shared, writes, output, collectives, tracer.adjoints[adjoints_before:])


def _can_repeat(graph: GraphBuilder, body: _Body) -> bool:
    """Whether the recorder's own state, too, would have the body run alike next time.

    It knows the value of a small constant, and takes shortcuts with a tensor that nothing has
    written to so far. Both change if the body writes to a tensor from outside.
    """
    subgraph, flow = body.subgraph, Flow(body.subgraph)
    first_shared = len(subgraph.inputs) - len(body.shared)
    for place in (place for place in body.writes if place >= first_shared):
        value, fake = subgraph.inputs[place], graph.original(body.shared[place - first_shared])
        only_written = all(value in subgraph.ops[i].written for i in flow.readers[value])
        if not only_written or fake.constant is not None:
            return False
    others = (x for x in pytree.leaves(body.output) if not isinstance(x, Tensor))
    return all(map(is_value, others)) and not any(v.symbolic for v in subgraph.outputs)


def _outline(row: Any) -> object:
    """Equal for rows that a body cannot tell apart. Symbolic sizes are compared as formulas."""

    def of_leaf(x: Any) -> object:
        if isinstance(x, Tensor):
            return str(x.shape), str(x.stride()), x.dtype, x.device
        return str(x) if type(x) is int else id(x)

    leaves, structure = pytree.flatten(row)
    return structure, tuple(map(of_leaf, leaves))


def _values(graph: GraphBuilder, tree: Any) -> list[Value]:
    return [graph.value(x) for x in pytree.leaves(tree) if isinstance(x, Tensor)]


def _fakes_like(graph: GraphBuilder, tree: Any) -> Any:
    return pytree.replace(
        tree, torch.is_tensor, lambda xs: [graph.new_fake(x, x.stride()) for x in xs]
    )


def _same(a: Program, b: Program) -> bool:
    return len(a.inputs) == len(b.inputs) and first_difference(a, b, id) is None
