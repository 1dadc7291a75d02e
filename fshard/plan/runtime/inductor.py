"""Hands each region of computation to Inductor."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fshard.plan.analysis.dataflow import Flow, regions
from fshard.plan.analysis.peaks import workspace
from fshard.plan.ir.graph import FREE, Op, Program, Value, rearranged
from fshard.plan.runtime.codegen import Source

_FEWEST = 4
"""A region with fewer operations than this, views aside, gains less than a compiled call costs."""
_BULKY = 2**20
"""Two operations with results of so many bytes are enough."""


def compile_regions(program: Program, room: Sequence[float], cache: dict[object, Any]) -> list[Op]:
    """`room` has the bytes that a budget leaves at each position."""
    flow = Flow(program)
    spans = (part for span in regions(program) for part in _fitting(span, program.ops, room))
    runs = {span: program.ops[span.start : span.stop] for span in spans}
    runs = {span: run for span, run in runs.items() if _pays(run)}
    calls = {span.start: _fused(run, flow, span.stop, cache) for span, run in runs.items()}
    return rearranged(program.ops, calls, (i for span in runs for i in span))


def _fitting(region: range, ops: Sequence[Op], room: Sequence[float]) -> Iterator[range]:
    """Cuts a region into parts that stay within a budget.

    A plan counts on each value being freed after its last use. But a region holds its inputs to its
    end, and Inductor reorders its work. So a part must fit with all that it makes alive at once.
    """
    starts, left = list[int](), -1.0
    for i in (i for i in region if ops[i].target is not FREE):
        made = sum(v.nbytes for v in ops[i].outs if ops[i].base is None)
        if (left := left - made - workspace(ops[i])) < 0:
            starts.append(i)
            left = room[i]
    return itertools.starmap(range, itertools.pairwise([*starts, region.stop]))


def _pays(region: Sequence[Op]) -> bool:
    work = [op for op in region if op.target is not FREE and op.base is None]
    return len(work) >= _FEWEST or sum(op.outs[0].nbytes >= _BULKY for op in work if op.outs) > 1


def _fused(region: Sequence[Op], flow: Flow, end: int, cache: dict[object, Any]) -> list[Op]:
    work, views = _apart(region)
    made = dict.fromkeys(v for op in work for v in op.outs)
    inputs = list(dict.fromkeys(v for op in work for v in op.reads if v not in made))
    viewed = {v for op in views for v in op.reads}
    outputs = [v for v in made if flow.readers[v][-1] >= end or v in viewed]
    written = {flow.root(v) for op in work for v in op.written}

    source = Source()
    source.names(inputs)
    lines = [source.line(op, bare=False) for op in work]
    text = source.function(inputs, [*lines, f"return [{', '.join(source.names(outputs))}]"])
    # Layers that look alike share one compilation.
    key = text, str(source.scope), tuple(v.meta for v in inputs)
    if key not in cache:
        cache[key] = _compiled(source.define(text), inputs)
    writes = tuple(i for i, v in enumerate(inputs) if flow.root(v) in written)
    call = work[0].sibling(cache[key], inputs, outputs)._replace(writes=writes)
    inside = made.keys() - outputs
    freed = [v for op in region if op.target is FREE for v in op.reads if v not in inside]
    return [call, *views, call.sibling(FREE, freed)] if freed else [call, *views]


def _apart(region: Sequence[Op]) -> tuple[list[Op], list[Op]]:
    """What to compile, and the views that none of it reads, which cost the host less outside."""
    work, views, read = list[Op](), list[Op](), set[Value]()
    for op in reversed(region):
        if op.is_view and read.isdisjoint(op.outs):
            views.append(op)
        elif op.target is not FREE:
            work.append(op)
            read.update(op.reads)
    return work[::-1], views[::-1]


def _compiled(fn: Callable[..., Any], inputs: Sequence[Value]) -> Callable[..., Any]:
    symbolic = any(v.symbolic or v.dtype is None for v in inputs)
    # Without the option, Inductor skips the rounding of a cast to a narrow dtype and back.
    options: dict[str, Any] = {"emulate_precision_casts": True}
    return torch.compile(fn, dynamic=symbolic, options=options)
