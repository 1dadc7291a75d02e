"""One tile of a loop's rows: which part of each tensor it is, and how that is read and written."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.plan.analysis.cost_model import with_traffic, with_workspace
from fshard.plan.ir.aten_ops import arguments, dim_order
from fshard.plan.ir.graph import Op, Value
from fshard.plan.passes.tiling.rules import Pick, Role, Rows, Space


@dataclass(frozen=True)
class Slot:
    """A value in one role. `like` has its rows: it is the value, unless that is broadcast."""

    value: Value
    role: Role
    like: Value

    @property
    def rows(self) -> Rows:
        assert isinstance(self.role, Rows)
        return self.role

    def shape(self, height: int) -> tuple[int, ...]:
        """That of a tile. Rows (batch, length) become (1, height), so dims keep their numbers."""
        if not isinstance(self.role, Rows):
            return self.value.shape
        shape = [1] * (len(self.like.shape) - len(self.value.shape)) + list(self.value.shape)
        for dim in self.role.dims:
            shape[dim] = height if dim == self.role.dims[-1] else 1
        return tuple(shape)

    def tile(self, height: int) -> Value:
        """A new value for a tile of it, with its dims in the same order in memory."""
        if not isinstance(self.role, Rows):
            return self.value.twin()
        shape = self.shape(height)
        order = dim_order(self.like.stride) if 0 not in self.like.stride else range(len(shape))
        stride, step = [0] * len(shape), 1
        for dim in reversed(order):
            stride[dim], step = step, step * shape[dim]
        return Value(shape, tuple(stride), self.value.dtype, self.value.device)


class Step(NamedTuple):
    """An operation that can run on a tile, and the role of each read and then each result."""

    op: Op
    roles: tuple[Role, ...]

    @property
    def slots(self) -> list[Slot]:
        pairs = zip((*self.op.reads, *self.op.outs), self.roles, strict=True)
        return [
            Slot(v, role, self.op.outs[0] if isinstance(role, Rows) and role.broadcast else v)
            for v, role in pairs
        ]

    @property
    def reads(self) -> list[Slot]:
        return self.slots[: len(self.op.reads)]

    @property
    def outs(self) -> list[Slot]:
        return self.slots[len(self.op.reads) :]

    @property
    def spaces(self) -> list[Space]:
        return [role.space for role in self.roles if isinstance(role, Rows)]


class Sizes(NamedTuple):
    """What one call has in place of the recorded values and picks, if sizes are dynamic."""

    values: Mapping[Value, Value] = {}
    picks: Mapping[Pick, Pick] = {}

    def shape(self, value: Value) -> tuple[int, ...]:
        return self.values.get(value, value).shape

    def pick(self, pick: Pick) -> Pick:
        return self.picks.get(pick, pick)


@dataclass(frozen=True)
class Tile:
    """A `run` of the rows of the space `base`.

    In a space that is picked from `base`, it has those of its rows that were picked, which are a
    run there too. In a space that `base` is picked from, it has the same rows, wherever they lie.
    """

    run: range
    base: Space
    sizes: Sizes
    _indices: dict[object, Any] = dataclasses.field(default_factory=dict)

    def span(self, space: Space) -> range:
        start, stop = self.run.start, self.run.stop
        for pick in map(self.sizes.pick, space[len(self.base) :]):
            start, stop = _picked_before(pick, start), _picked_before(pick, stop)
        return range(start, stop)

    def rows(self, space: Space, device: torch.device) -> slice | Tensor:
        """Which rows of a tensor of that space it has."""
        span, picks = self.span(space), self.base[len(space) :]
        first, last = (self._source(picks, row) for row in (span.start, span.stop - 1))
        if last - first == len(span) - 1:
            return slice(first, last + 1)
        if (space, device) not in self._indices:
            rows = torch.arange(span.start, span.stop, device=device)
            self._indices[space, device] = self._source(picks, rows)
        found: Tensor = self._indices[space, device]
        return found

    def within(self, space: Space, device: torch.device) -> Tensor:
        """Where its rows of `space` are among its rows before the last pick."""
        span = self.span(space)
        rows: Tensor = self._source(space[-1:], torch.arange(span.start, span.stop, device=device))
        return rows - self.span(space[:-1]).start

    def _source(self, picks: Space, row: Any) -> Any:
        """The number, or the tensor of numbers, that a row had before `picks`."""
        for _, size, inner, kept in map(self.sizes.pick, reversed(picks)):
            outer, place = row // inner // len(kept), row // inner % len(kept)
            row = (outer * size + kept.start + place * kept.step) * inner + row % inner
        return row


def _picked_before(pick: Pick, row: int) -> int:
    outer, rest = divmod(row, pick.size * pick.inner)
    place, inner = divmod(rest, pick.inner)
    earlier = len(range(pick.kept.start, min(place, pick.kept.stop), pick.kept.step))
    return (outer * len(pick.kept) + earlier) * pick.inner + (inner if place in pick.kept else 0)


# What a loop's body calls to reach the whole tensors.


def _few_numbers_a_row(op: Op) -> int:
    part, slot = (*op.outs, *op.reads[2:])[0], arguments(op)[2]
    return int(32 * part.shape[slot.rows.dims[-1]])


@with_workspace(_few_numbers_a_row)
@with_traffic(lambda op: 2 * op.outs[0].nbytes)
def take(x: Tensor, tile: Tile, slot: Slot) -> Tensor:
    """The tile's part of an operand. It is a view if it can be."""
    dims = slot.rows.dims
    if slot.rows.broadcast:
        shape = tile.sizes.shape(slot.like)
        x = x[(None,) * (len(shape) - x.ndim)]
        x = x.expand([size if dim in dims else -1 for dim, size in enumerate(shape)])
    x, index = _located(x, tile, slot.rows)
    return x[index][(None,) * (len(dims) - 1)].movedim(tuple(range(len(dims))), dims)


@with_workspace(_few_numbers_a_row)
@with_traffic(lambda op: 2 * op.reads[-1].nbytes)
def put(result: Tensor, tile: Tile, slot: Slot, part: Tensor) -> None:
    dims = slot.rows.dims
    result, index = _located(result, tile, slot.rows)
    result[index] = part.movedim(dims, tuple(range(len(dims))))[(0,) * (len(dims) - 1)]


def _located(x: Tensor, tile: Tile, rows: Rows) -> tuple[Tensor, Any]:
    """A view of `x` with the rows first, and the index of the tile in it."""
    index, count = tile.rows(rows.space, x.device), len(rows.dims)
    x = x.movedim(rows.dims, tuple(range(count)))
    if can_flatten(x.shape[:count], x.stride()[:count]):
        return x.flatten(0, count - 1), index
    if isinstance(index, slice):
        index = torch.arange(index.start, index.stop, device=x.device)
    return x, tuple(index // math.prod(x.shape[d + 1 : count]) % x.shape[d] for d in range(count))


def can_flatten(shape: tuple[int, ...], stride: tuple[int, ...]) -> bool:
    return all(stride[dim - 1] == stride[dim] * shape[dim] for dim in range(1, len(shape)))


@with_workspace(lambda op: 32 * op.outs[0].shape[0])
def within(tile: Tile, slot: Slot) -> Tensor:
    assert slot.value.device is not None
    return tile.within(slot.rows.space, slot.value.device)


@with_workspace(lambda op: 0)
def add_to_mean_(mean: Tensor, tile: Tile, source: Slot, part: Tensor) -> None:
    """Adds the sum of one tile of `source`."""
    mean.add_(part, alpha=mean.numel() / math.prod(tile.sizes.shape(source.value)))
