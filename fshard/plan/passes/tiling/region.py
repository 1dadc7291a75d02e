"""Finds the wide values that go with one product or cast, and all that makes or reads them."""

import math
import os
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from fshard.distributed.transport import activations
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import restride
from fshard.plan.ir.graph import RETURN, Op, Value
from fshard.plan.ir.verify import name
from fshard.plan.passes.tiling.rules import PRODUCTS, Rows, kind, roles
from fshard.plan.passes.tiling.tiles import Step

_MOST_STEPS = 512
"""A head or a block has far fewer. A search that finds more is following the residual stream
through every layer, which would take a time cubic in their number."""


class Region(NamedTuple):
    """`steps` has each operation that makes or reads a `wide` value, by its first result."""

    seed: Value
    steps: Mapping[Value, Step]
    wide: Collection[Value]

    @property
    def ops(self) -> list[Op]:
        return [step.op for step in self.steps.values()]


def seed_rows(op: Op) -> Rows | None:
    """The rows of the result of `op`, if a region can start there.

    That is at a product, at a cast that widens, or at a gradient that is spread over many columns.
    """
    if not op.reads:  # A Python number can stand in for a tensor.
        return None
    if kind(op) == "_to_copy":
        before, after = op.reads[0].dtype, op.outs[0].dtype
        if not (before and after and before.is_floating_point and before.itemsize < after.itemsize):
            return None
    elif kind(op) == "bmm":
        if op.outs[0].shape[0] > 1:
            return None
    elif kind(op) == "mv" or (kind(op) not in PRODUCTS and not spreads(op)):
        return None
    shape = op.outs[0].shape
    dims = tuple(dim for dim, size in enumerate(shape[:-1]) if size > 1)
    return Rows(dims) if dims and 0 not in shape and shape[-1] > 1 else None


def projects(step: Step) -> bool:
    """Whether it is a product with a weight, or gives the gradient of one. A region ends there."""
    return kind(step.op) in PRODUCTS and not all(isinstance(role, Rows) for role in step.roles)


def spreads(op: Op) -> bool:
    """Whether `op` is the backward of taking some columns. It reads nothing wide from forward."""
    names = (
        "scatter",
        "scatter_add",
        "index_put",
        "index_add",
        "select_backward",
        "slice_backward",
    )
    return op.backward and kind(op) in names


class _Escape(NamedTuple):
    why: str
    entry: Value | None
    """The operand by which the search came there, or `None` if the seed leads there."""


def find_region(
    ops: Sequence[Op], flow: Flow, gated: Collection[Value], seed: Value
) -> Region | str:
    """The region around `seed`, or why there is none. `gated` values may be skipped in a call."""
    whole = set(gated)
    while isinstance(found := _grown(ops, flow, whole, seed), _Escape):
        if found.entry is None:
            return found.why
        whole.add(found.entry)  # Such as a teacher's logits that are returned. Tiles can read them.
    return found


def _grown(
    ops: Sequence[Op], flow: Flow, whole: Collection[Value], seed: Value
) -> Region | _Escape:
    steps, wide = dict[int, Step](), dict[Value, Rows]()
    start = seed_rows(ops[flow.made[seed]])
    assert start is not None
    is_cast = kind(ops[flow.made[seed]]) == "_to_copy"

    def is_wide(value: Value, rows: Rows) -> bool:
        assert value.dtype is not None and seed.dtype is not None
        width = math.prod(n for dim, n in enumerate(value.shape) if dim not in rows.dims)
        narrowed = is_cast and value.dtype.itemsize < seed.dtype.itemsize
        return 2 * width >= seed.shape[-1] and width > 1 and not (narrowed or rows.broadcast)

    due: deque[tuple[Value, Rows, Value | None]] = deque([(seed, start, None)])
    while due:
        value, rows, entry = due.popleft()
        if value in wide:
            continue
        maker = ops[flow.made[flow.root(value) if flow.root(value) in wide else value]]
        if value in whole or any(map(flow.is_written, ops[flow.made[value]].outs)):
            return _Escape(_changed(maker, ops, flow), entry)
        if len(steps) > _MOST_STEPS:
            return _Escape(f"more than {_MOST_STEPS} operations would share its loop", None)
        wide[value] = rows
        for i in (flow.made[value], *flow.readers[value]):
            op = ops[i]
            found = roles(op, (*op.reads, *op.outs).index(value), rows)
            if found is None or steps.setdefault(i, Step(op, tuple(found))).roles != tuple(found):
                return _Escape(_needs_whole(op, maker), entry)
            for place, slot in enumerate(steps[i].slots):
                other, role = slot.value, slot.role
                if wide.get(other, role) != role:
                    return _Escape(_needs_whole(op, maker), entry)
                if not isinstance(role, Rows) or projects(steps[i]) or not is_wide(other, role):
                    continue
                if place >= len(op.reads):  # What the seed leads to comes first.
                    (due.append if entry else due.appendleft)((other, role, entry))
                elif other in flow.made and other not in whole:
                    due.append((other, role, entry or other))
    for step in steps.values():
        if step.op.base is not None and (at := next(_by_address(step.op, ops, flow), None)):
            return _Escape(_needs_whole(at, step.op), None)
    return Region(seed, {steps[i].op.outs[0]: steps[i] for i in sorted(steps)}, wide)


def _by_address(view: Op, ops: Sequence[Op], flow: Flow) -> Iterator[Op]:
    """What reaches into the storage behind a view. A loop gives only a copy of the view."""
    for op in (ops[i] for value in view.outs for i in flow.readers[value]):
        if op.target in (torch.ops.aten.as_strided.default, restride):
            yield op
        elif op.base is not None:
            yield from _by_address(op, ops, flow)


def _needs_whole(op: Op, maker: Op) -> str:
    if op.target is RETURN:
        return f"the result of {_called(maker)} is returned"
    if op.is_random:
        return f"{_called(op)} draws random numbers"
    if isinstance(op.target, activations.Offload) or op.target is activations.wait:
        return "the budget offloads it instead"
    if not op.aten:
        return f"the result of {_called(maker)} is needed whole by {_called(op)}"
    return f"{_called(op)} does not work row by row, or fshard has no rule for it"


def _changed(maker: Op, ops: Sequence[Op], flow: Flow) -> str:
    roots = set(map(flow.root, maker.outs))
    writer = next((op for op in ops if not roots.isdisjoint(map(flow.root, op.written))), None)
    if writer is None:
        return f"{_called(maker)} is in a branch that a call may skip"
    return f"{_called(writer)} changes the result of {_called(maker)} in place"


def _called(op: Op) -> str:
    title = kind(op).lstrip("_") or name(op)
    return f"{title} at {os.path.basename(op.line)}" if op.line else title
