"""One act of communication, described apart from the tensors that it will carry."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from fshard.core.layout import Layout
from fshard.core.mesh import Mesh
from fshard.core.trace_state import Blank
from fshard.distributed.consistency import Fact
from fshard.utils.errors import dtype_name, leaf

Kind = Literal[
    "all_gather", "reduce_scatter", "all_reduce", "all_to_all", "ppermute", "fetch", "store"
]

_MIB = 2**20
CPU_BUCKET_BYTES = 4 * _MIB


@dataclass(frozen=True, eq=False)
class Move:
    """A collective over `mesh`, or a transfer between the device and where shards rest.

    It takes and gives one tensor per layout, all of `dtype` on the wire. `mean` divides a reduction
    by the size of the mesh, and `pairs` are a permutation's sources and destinations.
    """

    kind: Kind
    mesh: Mesh
    layouts: tuple[Layout, ...]
    dtype: torch.dtype
    mean: bool = False
    pairs: tuple[tuple[int, int], ...] = ()

    @property
    def is_transfer(self) -> bool:
        return self.kind in ("fetch", "store")

    @property
    def is_plain(self) -> bool:
        """Whether it carries a plain tensor, whose size may depend on the batch."""
        return self.layouts[0].tail is None

    @property
    def family(self) -> tuple[object, ...]:
        """Moves of one family can be merged."""
        return self.kind, self.mesh, self.dtype, self.mean, self.pairs

    def wholes(self, operands: Sequence[Any]) -> list[tuple[int, ...]]:
        """The shape of each whole tensor, given what goes in."""
        if self.kind == "reduce_scatter" or (self.is_plain and self.kind != "all_gather"):
            return [tuple(x.shape) for x in operands]
        return [at.whole_shape(x.shape) for at, x in zip(self.layouts, operands, strict=True)]

    def sizes(self, operands: Sequence[Any]) -> list[int]:
        """The bytes of each whole tensor, which are the same on every rank."""
        return [math.prod(shape) * self.dtype.itemsize for shape in self.wholes(operands)]

    def results(self, operands: Sequence[Any]) -> list[Blank]:
        def result(layout: Layout, shape: tuple[int, ...]) -> Blank:
            if self.kind == "all_gather":
                shape = layout.whole_shape(shape)
            elif self.kind == "reduce_scatter":
                shape = layout.local_shape(shape)
            device = layout.device if self.kind == "store" else self.mesh.device
            return Blank(shape, self.dtype, device)

        return [result(at, tuple(x.shape)) for at, x in zip(self.layouts, operands, strict=True)]

    def facts(self, operands: Sequence[Any] | None) -> Iterator[Fact]:
        """What ranks must agree on. Without `operands`, all but the shapes."""
        how = "".join([" (mean)" if self.mean else "", f" {self.pairs}" if self.pairs else ""])
        act = f"{self.kind}{how} over {' and '.join(a for a, _ in self.mesh.axes)}"
        shapes = ["any size"] * len(self.layouts) if operands is None else self.wholes(operands)
        for layout, shape in zip(self.layouts, shapes, strict=True):
            cut = f", cut as {dict(layout.splits)}" if layout.splits else ""
            source = "shard call" if layout.origin > 0 else "argument leaf"
            tree = f", from {source} {abs(layout.origin)}" if layout.origin else ""
            form = f"{dtype_name(self.dtype)} {shape}{cut}{tree}"
            yield (
                f"{leaf(layout.path)} in {act}",
                form,
                self.mesh.members[0] if self.is_plain else 0,
            )


def default_bucket_bytes(sized: Iterable[tuple[Move, int]]) -> int:
    """The bucket for some moves of sharded leaves, each given with its size.

    On GPUs it is about a layer of a large model, as in FSDP2. It is never so small that the cost of
    launching it dominates, nor a ring's latency, which grows with the ranks.
    """
    leaves: dict[object, int] = {}
    ranks = 0
    for move, size in sized:
        if move.mesh.device.type != "cpu" and not move.is_plain:
            name = move.layouts[0].path, move.layouts[0].origin
            leaves[name], ranks = min(size, leaves.get(name, size)), max(ranks, move.mesh.size)
    if not ranks:
        return CPU_BUCKET_BYTES
    layer = min(sum(leaves.values()) // 32, 512 * _MIB)
    return max(32 * _MIB, layer, min(ranks * _MIB // 2, 1024 * _MIB))


def buckets(
    moves: Iterable[tuple[int, Move, int]],
    most: float,
    fits: Callable[[Sequence[int], int], bool] = lambda bucket, place: True,
) -> list[list[int]]:
    """Groups moves, each given with its place and size, by family and in order, up to `most`."""
    found: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for place, move, size in moves:
        bucket, held = filling.get(move.family, ([], 0))
        if not bucket or held + size > most or not fits(bucket, place):
            bucket, held = [], 0
            found.append(bucket)
        bucket.append(place)
        filling[move.family] = bucket, held + size
    return found


def merged(moves: Sequence[Move]) -> Move:
    """One move that does the work of several of one family."""
    return replace(moves[0], layouts=tuple(at for move in moves for at in move.layouts))
