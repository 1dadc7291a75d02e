"""Which tensors a plan holds at its peak, and which of the user's lines made them."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.analysis.summary import Summary
from fshard.plan.ir.graph import FREE, Op, Program, Value, Wait
from fshard.plan.ir.verify import short_name
from fshard.plan.passes.tiling.tile_rows import why_not_tiled
from fshard.utils.errors import dtype_name

_LISTED = 5
_EXPLAINED = 0.1
"""A group with this share of the peak says why it was not tiled."""
_Group = list[tuple[Value, Op]]
"""Tensors of one shape from one line, as in each layer, and the operations that made them."""


def largest(plan: Summary) -> list[dict[str, Any]]:
    """The groups of like tensors that take the most bytes at the peak. Arguments are left out."""
    if plan._program is None:  # It was pickled.
        return list(plan._largest)
    bytes_held = [sum(step.memory) for step in plan._steps]
    on_gpu = any(v.device and v.device.type != "cpu" for v in plan._program.inputs)
    groups: dict[object, _Group] = defaultdict(list)
    for value, maker in _held(plan._program, bytes_held.index(plan.peak_bytes)):
        if not (on_gpu and str(value.device) == "cpu"):
            groups[value.shape, value.dtype, _title(maker), maker.line].append((value, maker))
    entries = []
    for group in sorted(groups.values(), key=_nbytes, reverse=True)[:_LISTED]:
        entries.append(_described(group))
        matters = _nbytes(group) >= _EXPLAINED * plan.peak_bytes
        if matters and (why := why_not_tiled(plan._program, group[0][0])):
            entries[-1]["not_tiled"] = why
    return entries


def _nbytes(group: _Group) -> int:
    return sum(value.nbytes for value, _ in group)


def _held(program: Program, step: int) -> Iterator[tuple[Value, Op]]:
    """Each storage that is alive during `step` of the unrolled program, and what made it."""
    for at, op in enumerate(program.ops):  # noqa: B007
        if step < (length := _length(op)):
            break
        step -= length
    flow = Flow(program)
    for value, made in flow.made.items():
        maker = program.ops[made]
        if isinstance(maker.target, Wait):  # The result is allocated when the collective starts.
            made = flow.made[maker.reads[0]]
        elif isinstance(maker.target, Program):  # Until it returns, its results are its own.
            made, result = made + 1, maker.target.outputs[maker.outs.index(value)]
            maker = next(x for x in maker.target.ops if result in x.outs)
        owns_memory = flow.root(value) is value and value.nbytes and not value.offload
        if owns_memory and made <= at <= flow.last_use(value):
            yield value, maker
    for body in op.bodies:
        if step < (length := sum(map(_length, body.ops))):
            yield from _held(body, step)
            return
        step -= length


def _length(op: Op) -> int:
    return sum(x.target is not FREE for x in Program((), (op,)).unrolled())


def _title(maker: Op) -> str:
    return short_name(maker).lstrip("_")


def _described(group: _Group) -> dict[str, Any]:
    value, maker = group[0]
    assert value.dtype is not None
    modules = {op.modules[-1] if op.modules else "" for _, op in group}
    return {
        "nbytes": _nbytes(group),
        "count": len(group),
        "dtype": dtype_name(value.dtype),
        "shape": list(value.shape),
        "operation": _title(maker),
        "line": maker.line,
        "module": modules.pop() if len(modules) == 1 else "",
    }
