"""Records a body that is repeated, such as a microbatch, only once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import RETURN, Op, Program, Value
from fshard.plan.trace.graph_builder import Tape
from fshard.sharding import pytree


def repeat(tape: Tape, body: Callable[..., Any], rows: Sequence[Any]) -> list[Any]:
    """`[body(row) for row in rows]`, as calls of one subroutine for rows that look alike."""
    known: dict[object, Any] = {}
    results = []
    for row in rows:
        leaves, structure = pytree.flatten(row)
        key = structure, *(_outline(x) for x in leaves)
        routine, shared, output = known.pop(key, None) or _subroutine(tape, body, row)
        if not any(v.symbolic for v in routine.outputs):
            known[key] = routine, shared, output
        reads = [tape.value(x) for x in leaves if isinstance(x, Tensor)] + shared
        output = _blanks_like(tape, output)
        made = [x for x in pytree.leaves(output) if isinstance(x, Tensor)]
        flow = Flow(routine)
        writes = tuple(i for i, v in enumerate(routine.inputs) if flow.is_written(v))
        outs = [tape.value(x) for x in made]
        tape.emit(routine, reads, outs, None, writes=writes, essential=True)
        for x in made:
            tape.bind_sizes(x)
        results.append(output)
    return results


def _subroutine(tape: Tape, body: Callable[..., Any], row: Any) -> tuple[Program, list[Value], Any]:
    """`body` as a program of the row's tensors and the outer values it uses; its result."""
    outer = tape.ops, tape.numbers, tape.masks
    tape.ops, tape.numbers, tape.masks = [], dict(tape.numbers), dict(tape.masks)
    try:
        row = _blanks_like(tape, row)
        own = [tape.value(x) for x in pytree.leaves(row) if isinstance(x, Tensor)]
        # Copies, so that no result is a view of something outside.
        output = pytree.replace(body(row), torch.is_tensor, lambda xs: map(torch.clone, xs))
        made = [tape.value(x) for x in pytree.leaves(output) if isinstance(x, Tensor)]
        ops = (*tape.ops, Op(RETURN, tuple(made), essential=True, span=tape.span))
    finally:
        tape.ops, tape.numbers, tape.masks = outer
    inside = {*own, *(v for op in ops for v in op.outs)}
    shared = list(dict.fromkeys(v for op in ops for v in op.reads if v not in inside))
    return Program((*own, *shared), ops), shared, output


def _blanks_like(tape: Tape, tree: Any) -> Any:
    return pytree.replace(tree, torch.is_tensor, lambda xs: [tape.blank(x, x.stride()) for x in xs])


def _outline(x: Any) -> object:
    return str((x.shape, x.stride(), x.dtype, x.device)) if isinstance(x, Tensor) else id(x)
