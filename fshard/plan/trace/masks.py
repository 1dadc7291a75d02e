"""Finds out whether a boolean attention mask hides nothing, or just the future."""

import enum
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Op, Program, Ref, Value
from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.utils import torch_compat

aten = torch.ops.aten

_BLOCK = 2**24
"""A mask is compared this many entries at a time, since a long one may not fit in memory twice."""

examining = ContextVar("fshard.examining_masks", default=True)
"""A caller turns this off if masks that depend on the call hide more than the future. Then the
host need not wait for the device to find that out."""


class Pattern(enum.IntEnum):
    OTHER = 0
    FULL = 1
    CAUSAL = 2


def pattern(graph: GraphBuilder, mask: Tensor, square: bool) -> Pattern | Value:
    """The pattern of a recorded `mask`; or, if that depends on the call, the value that holds it.

    It is causal only if attention is `square`, with as many queries as keys.
    """
    value, flow = graph.value(mask), Flow(Program((), tuple(graph.ops)))
    if _is_constant(value, graph.ops, flow):
        with (
            torch_compat.no_dispatch_modes(),
            torch_compat.no_transforms(),
            torch_compat.no_autocast(),
        ):
            return _classify(_rows_of(value, graph.ops, flow), value.shape, square)
    if not examining.get():
        return Pattern.OTHER
    found = Value()
    graph.emit(functools.partial(_classify_now, square), [value], [found], None)
    return found


def _classify_now(square: bool, mask: Tensor) -> list[Pattern]:
    return [_classify(lambda rows: mask[..., rows, :], mask.shape, square)]


def _classify(rows_of: Callable[[slice], Tensor], shape: Sequence[int], square: bool) -> Pattern:
    """This waits for the device once."""
    *_, queries, keys = shape
    if 0 in shape:
        return Pattern.OTHER
    verdicts, step = [], max(_BLOCK // keys, 1)
    for start in range(0, queries, step):
        block = rows_of(slice(start, start + step))
        past = block.new_ones(min(step, queries - start), keys).tril_(start)
        verdicts.append(torch.stack([block.all(), (block == past).all()]))
    full, causal = torch.stack(verdicts).all(0).cpu()
    if full:
        return Pattern.FULL
    return Pattern.CAUSAL if causal and square and queries == keys else Pattern.OTHER


def _is_constant(value: Value, ops: Sequence[Op], flow: Flow) -> bool:
    """Whether `value` comes from pure operators alone: no input, size, draw or collective."""
    seen, stack = {value}, [value]
    while stack:
        value = stack.pop()
        if value not in flow.made or value.symbolic or flow.is_written(value):
            return False
        op = ops[flow.made[value]]
        if not op.aten or op.impure or len(op.outs) > 1:
            return False
        stack += set(op.reads) - seen
        seen.update(op.reads)
    return True


def _rows_of(mask: Value, ops: Sequence[Op], flow: Flow) -> Callable[[slice], Tensor]:
    """Computes some rows of a constant mask, up to broadcasting, without computing the others."""

    @functools.cache
    def full(value: Value) -> Any:
        op = ops[flow.made[value]]
        return _run(op, list(map(full, op.reads)))

    def part(value: Value, rows: slice) -> Any:
        if len(value.shape) < 2 or value.shape[-2] == 1:
            return full(value)
        op = ops[flow.made[value]]
        if op.target in (aten.expand.default, aten.alias.default, aten.detach.default):
            return part(op.reads[0], rows)
        if (op.aten and torch.Tag.pointwise in op.aten.tags) or op.target is aten._to_copy.default:
            return _run(op, [part(operand, rows) for operand in op.reads])
        return full(value)[..., rows, :]

    return functools.partial(part, mask)


def _run(op: Op, operands: Sequence[Any]) -> Any:
    def bound(x: Any) -> Any:
        if isinstance(x, Ref):
            return operands[x.place]
        if isinstance(x, list | tuple):
            return list(map(bound, x))
        return torch.device("cpu") if isinstance(x, torch.device) and x.type == "meta" else x

    assert op.call is not None and op.aten
    result = op.aten(*bound(op.call.args), **{k: bound(x) for k, x in op.call.kwargs.items()})
    return result if isinstance(result, Tensor) else result[0]
