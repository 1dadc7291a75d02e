"""Writes the program that a loop runs for one tile."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch

from fshard.plan.ir.aten_ops import calling, named_arguments, viewing, writing
from fshard.plan.ir.graph import RETURN, Op, Program, Target, Value
from fshard.plan.passes.insert_frees import insert_frees
from fshard.plan.passes.tiling import rules, tiles
from fshard.plan.passes.tiling.in_place import blank_like, cheaper
from fshard.plan.passes.tiling.rules import Rows, Shared, Space, kind
from fshard.plan.passes.tiling.tiles import Slot, Step
from fshard.utils.tensors import summable

aten = torch.ops.aten

_INTO = {aten.mm.default: aten.mm.out, aten.addmm.default: aten.addmm.out}
_SUMS: dict[Target, Target] = {
    aten.mean.default: aten.sum.default,
    aten.mean.dim: aten.sum.dim_IntList,
}


def stored(slot: Slot) -> Value:
    """What a loop gives for a result: the value, or a new one if it is summed in a wider dtype."""
    dtype = slot.value.dtype
    assert dtype is not None
    if slot.role is Shared.SUM and dtype.is_floating_point and summable(dtype) != dtype:
        return dataclasses.replace(slot.value, dtype=summable(dtype))
    return slot.value


def write_body(
    steps: Sequence[Step],
    operands: Sequence[Slot],
    results: Sequence[Slot],
    heights: Mapping[Space, int],
    base: Space,
    *,
    compiled: bool,
) -> Program:
    writer = _Writer(operands, results, heights, base)
    for step in steps:
        if any(heights[space] for space in step.spaces):
            writer.write(step)
    end = steps[-1].op.sibling(RETURN, ())._replace(impure=True)
    body = Program(writer.inputs, (*writer.takes, *writer.work, *writer.puts, end))
    return insert_frees(cheaper(body, compiled=compiled))


class _Writer:
    """The `takes` and `puts` stand apart from the `work`, which Inductor can then fuse."""

    def __init__(
        self,
        operands: Sequence[Slot],
        results: Sequence[Slot],
        heights: Mapping[Space, int],
        base: Space,
    ) -> None:
        self._heights, self._base, self._tile = heights, base, Value()
        self._operands = {slot: slot.value.twin() for slot in operands}
        self._results = {slot: stored(slot).twin() for slot in results}
        self.inputs = (self._tile, *self._operands.values(), *self._results.values())
        self.takes, self.work, self.puts = list[Op](), list[Op](), list[Op]()
        self._parts = {slot: v for slot, v in self._operands.items() if slot.role is Shared.WHOLE}
        """What stands for each value in the body."""

    def write(self, step: Step) -> None:
        op, name = step.op, kind(step.op)
        reads = {slot: self._read(op, slot) for slot in step.reads if self._height(slot)}
        outs = {slot: slot.tile(self._height(slot)) for slot in step.outs if self._height(slot)}
        self._parts.update(outs)
        if name in rules.RESHAPES or name == "clone":
            self._parts[step.outs[0]] = self._reshaped(op, reads[step.reads[0]], outs[step.outs[0]])
        elif name in rules.SPLITS and _crosses_rows(step):
            self._split(step, reads[step.reads[0]], outs)
        elif name in rules.JOINS and _crosses_rows(step):
            self._join(step, reads, outs[step.outs[0]])
        else:
            tiled = op._replace(reads=tuple(reads[slot] for slot in step.reads))
            tiled = tiled._replace(outs=tuple(outs.values()))
            if step.roles[-1] is Shared.SUM and len(outs) == 1:
                self._sum(step, tiled, self._results[step.outs[0]])
                return
            self.work += _resized(tiled)
        for slot in filter(self._results.__contains__, outs):
            result, part = self._results[slot], self._parts[slot]
            if slot.role is Shared.SUM:
                self.work.append(writing(op, aten.add_.Tensor, [result, part]))
            else:
                self.puts.append(writing(op, tiles.put, [result, self._tile, slot, part]))

    def _height(self, slot: Slot) -> int:
        return self._heights[slot.role.space] if isinstance(slot.role, Rows) else 1

    def _read(self, op: Op, slot: Slot) -> Value:
        if slot not in self._parts:
            part = self._parts[slot] = slot.tile(self._height(slot))
            take = calling(op, tiles.take, [self._operands[slot], self._tile, slot], part)
            self.takes.append(take._replace(base=0 if self._is_a_view(slot) else None))
        return self._parts[slot]

    def _is_a_view(self, slot: Slot) -> bool:
        value, rows = slot.value, slot.rows
        if rows.broadcast or len(rows.space) < len(self._base):
            return False
        shape, stride = (tuple(each[d] for d in rows.dims) for each in (value.shape, value.stride))
        return tiles.can_flatten(shape, stride)

    def _reshaped(self, op: Op, x: Value, like: Value) -> Value:
        if x.shape == like.shape:
            return x
        self.work.append(viewing(op, aten.reshape.default, [x, like.shape], like))
        return like

    def _index(self, op: Op, part: Slot) -> Value:
        index = Value.dense((self._height(part),), torch.long, part.value.device)
        self.takes.append(calling(op, tiles.within, [self._tile, part], index))
        return index

    def _split(self, step: Step, x: Value, parts: Mapping[Slot, Value]) -> None:
        op, whole = step.op, step.reads[0]
        for slot, part in parts.items():
            picked = x
            if self._height(slot) < self._height(whole):
                picked = whole.tile(self._height(slot))
                args = [x, whole.rows.dims[-1], self._index(op, slot)]
                self.work.append(calling(op, aten.index_select.default, args, picked))
            self._parts[slot] = self._reshaped(op, picked, part)

    def _join(self, step: Step, reads: Mapping[Slot, Value], out: Value) -> None:
        op, (whole,) = step.op, step.outs
        parts = {slot: part for slot, part in reads.items() if isinstance(slot.role, Rows)}
        rest = parts.pop(step.reads[0]) if kind(op) in rules.OVERLAYS else None
        if [*map(self._height, parts)] == [self._height(whole)]:
            self._parts[whole] = self._reshaped(op, next(iter(parts.values())), out)
            return
        where = {"dtype": out.dtype, "device": out.device}
        if rest is None:
            self.work.append(calling(op, aten.zeros.default, [out.shape], out, **where))
        else:
            self.work.append(calling(op, aten.clone.default, [rest], out))
        for slot, part in parts.items():
            source = self._reshaped(op, part, whole.tile(self._height(slot)))
            args = [out, whole.rows.dims[-1], self._index(op, slot), source]
            self.work.append(writing(op, aten.index_copy_.default, args))

    def _sum(self, step: Step, op: Op, total: Value) -> None:
        """Adds a tile's share to `total`, without rounding it first if a kernel can do that."""
        (part,) = op.outs
        if op.target is aten.mm.default and total.dtype == part.dtype:
            self.work.append(writing(op, aten.addmm_.default, [total, *op.reads]))
        elif op.target is aten.mm.default and _adds_narrow_products(part):
            args = [total, *op.reads, total.dtype]
            self.work.append(
                calling(op, aten.addmm.dtype_out, args, out=total)._replace(writes=(3,))
            )
        elif kind(op) in rules.SUMS:
            part, options = total.twin(), named_arguments(op) | {"dtype": total.dtype}
            target = _SUMS.get(op.target, op.target)
            self.work.append(calling(op, target, [options.pop("self")], part, **options))
            if kind(op) == "mean":
                source = step.reads[0]
                self.puts.append(writing(op, tiles.add_to_mean_, [total, self._tile, source, part]))
            else:
                self.work.append(writing(op, aten.add_.Tensor, [total, part]))
        else:
            self.work += [op, writing(op, aten.add_.Tensor, [total, part])]


def _crosses_rows(step: Step) -> bool:
    whole = step.slots[rules.whole_place(step.op)]
    return not set(whole.rows.dims).isdisjoint(rules.worked_dims(step.op) or ())


def _resized(op: Op) -> list[Op]:
    """An operation on tiles, with the shape of its result among its arguments if it takes that."""
    out, args = op.outs[0], named_arguments(op)
    if op.call and op.target in _INTO and out.device == torch.device("cpu"):
        product = calling(op, _INTO[op.target], op.reads, **op.call.kwargs, out=out)
        return [blank_like(op, out), product._replace(writes=(len(op.reads),))]
    name = next((name for name in ("size", "input_sizes") if name in args), None)
    if name is None:
        return [op]
    args[name] = out.shape
    if "stride" in args:
        args["stride"] = out.stride
    first = [args.pop("self")] if "self" in args else []
    return [calling(op, op.target, first, out, **args)._replace(base=op.base)]


def _adds_narrow_products(product: Value) -> bool:
    """Whether the device can add a product of 16-bit factors straight to a float32 sum.

    A plan on meta tensors is one for a recent GPU.
    """
    device = product.device
    assert device is not None
    if device.type != "cuda" or not torch.cuda.is_available():
        return device.type in ("cuda", "meta")
    return not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
