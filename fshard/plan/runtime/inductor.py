"""Hands each region of computation between collectives to Inductor.

Left out are draws (Inductor would draw other numbers), branches, and operators whose results'
sizes depend on data, or that write more than their schema says.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fshard.plan.analysis.cost_model import flops
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir import branches
from fshard.plan.ir.graph import FREE, Op, Program, Value
from fshard.plan.runtime.codegen import Source

_FEWEST = 4
"""A region with fewer operations than this, views aside, gains less than a compiled call costs."""
_BULKY = 2**20
"""Two operations with results of so many bytes are enough."""
_LARGE = 2**28
"""A product of so many FLOP is left out, since a region frees none of its inputs until it ends."""


def compile_regions(program: Program) -> list[Op]:
    flow, ops, cache = Flow(program), list[Op](), dict[object, Any]()
    at, is_gated = 0, branches.cases(program.ops).__contains__

    def is_fusible(op: Op) -> bool:
        return _is_fusible(op) and branches.condition(op, is_gated) is None

    for fusible, group in itertools.groupby(program.ops, is_fusible):
        region = list(group)
        at += len(region)
        if fusible and _pays(region):
            ops += _fused(region, flow, at, cache)
        else:
            ops += region
    return ops


def _pays(region: Sequence[Op]) -> bool:
    work = [op for op in region if op.target is not FREE and op.base is None]
    return len(work) >= _FEWEST or sum(op.outs[0].nbytes >= _BULKY for op in work if op.outs) > 1


def _is_fusible(op: Op) -> bool:
    if op.target is FREE:
        return True
    if not op.aten or op.impure or flops(op) >= _LARGE:
        return False
    unknown = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*op.aten.tags}
    if op.target is torch.ops.aten.index.Tensor and all(v.dtype != torch.bool for v in op.reads):
        unknown = set()
    hidden = "batch_norm" in op.aten.__name__ or "rnn" in op.aten.__name__
    return not (unknown or hidden or op.is_random)


def _fused(region: Sequence[Op], flow: Flow, end: int, cache: dict[object, Any]) -> list[Op]:
    work = [op for op in region if op.target is not FREE]
    made = dict.fromkeys(v for op in work for v in op.outs)
    inputs = list(dict.fromkeys(v for op in work for v in op.reads if v not in made))
    outputs = [v for v in made if flow.readers[v][-1] >= end]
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
    freed = [v for op in region if op.target is FREE for v in op.reads if v not in made]
    return [call, call.sibling(FREE, freed)] if freed else [call]


def _compiled(fn: Callable[..., Any], inputs: Sequence[Value]) -> Callable[..., Any]:
    symbolic = any(v.symbolic or v.dtype is None for v in inputs)
    # Without the option, Inductor skips the rounding of a cast to a narrow dtype and back.
    options: dict[str, Any] = {"emulate_precision_casts": True}
    return torch.compile(fn, dynamic=symbolic, options=options)
