"""One act of communication, described apart from the tensors that it will carry."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from fshard.core.context import TensorMeta
from fshard.core.layout import Layout
from fshard.core.mesh import Mesh
from fshard.utils.errors import dtype_name, leaf

Kind = Literal[
    "all_gather",
    "reduce_scatter",
    "all_reduce",
    "all_to_all",
    "ragged_all_to_all",
    "ppermute",
    "reshard",
    "fetch",
    "store",
]


class Fingerprint(NamedTuple):
    """One item that ranks compare before a collective, such as a leaf's dtype and shape.

    All ranks must state the same keys, in order. Values must match within a `group`, since the
    process groups of a submesh may pass tensors of different sizes. Errors quote both,
    and then the `remedy`, if values differ.
    """

    key: str
    value: str
    group: int = 0
    remedy: str = ""


FingerprintLike = Fingerprint | tuple[str, str]

_PAD = "Every rank must pass the same dtype and shape, so pad a tensor that is shorter on some."
_MIB = 2**20
CPU_BUCKET_BYTES = 4 * _MIB
LATENCY_BYTES = _MIB // 2
"""With less than this from each GPU, a collective's time is mostly its ring's latency."""


@dataclass(frozen=True, eq=False)
class CommOp:
    """A collective over `mesh`, or a transfer between the device and where shards are offloaded.

    It takes and gives one tensor per layout, all of `dtype` as sent. `mean` divides a reduction
    by its `divisors`, and `maximum` takes the largest in place of the sum. `pairs` are a
    permutation's sources and destinations, and `targets` the layouts that `reshard` wants.

    An `ordered` reduce-scatter adds nothing. Its result has a row for each rank's term, so that the
    caller can add them in an order of its own.

    A ragged exchange takes its rows, and then a host tensor of the counts that it sends and
    receives. It gives the rows that arrive, and the counts for the way back.
    """

    kind: Kind
    mesh: Mesh
    layouts: tuple[Layout, ...]
    dtype: torch.dtype
    mean: bool = False
    pairs: tuple[tuple[int, int], ...] = ()
    maximum: bool = False
    targets: tuple[Layout, ...] = ()
    ordered: bool = False

    @property
    def is_ragged(self) -> bool:
        """Whether its sizes are known only when it runs."""
        return self.kind == "ragged_all_to_all"

    @property
    def is_transfer(self) -> bool:
        return self.kind in ("fetch", "store")

    @property
    def is_explicit(self) -> bool:
        """True for `psum`, `reshard` and the other collectives that the user calls, whose order
        the planner keeps. False for the gathers and reductions that `fsdp` inserts."""
        return self.has_plain_operands or bool(self.targets)

    @property
    def has_plain_operands(self) -> bool:
        """Whether it carries plain tensors, and not shards. Their sizes may depend on the batch,
        and so differ between the process groups of a submesh."""
        return self.layouts[0].global_tail is None

    @property
    def bucket_key(self) -> tuple[object, ...]:
        """Ops with the same key can be merged."""
        return self.kind, self.mesh, self.dtype, self.mean, self.pairs, self.maximum, self.ordered

    @property
    def divisors(self) -> list[int]:
        """What a mean divides each sum by.

        With `local=`, only the ranks that share a block reduce it, yet the mean is over all ranks.
        So a gradient's first reduction also divides by the number of blocks.
        """
        scatters, ranks = self.kind == "reduce_scatter", self.mesh.size
        return [
            ranks * at.num_local_blocks if scatters or not at.placements else ranks
            for at in self.layouts
        ]

    def global_shapes(self, operands: Sequence[Any]) -> list[tuple[int, ...]]:
        """The shape of each full tensor, given what goes in."""
        if self.kind == "reduce_scatter" or (self.has_plain_operands and self.kind != "all_gather"):
            return [tuple(x.shape) for x in operands]
        return [at.global_shape(x.shape) for at, x in zip(self.layouts, operands, strict=True)]

    def sizes(self, operands: Sequence[Any]) -> list[int]:
        """The bytes of each full tensor, or of its largest block, so the same on every rank."""
        shapes = map(Layout.largest_shape, self.layouts, self.global_shapes(operands))
        return [math.prod(shape) * self.dtype.itemsize for shape in shapes]

    def results(self, operands: Sequence[Any]) -> list[TensorMeta]:
        def result(i: int, shape: tuple[int, ...]) -> TensorMeta:
            layout = self.layouts[i]
            if self.kind == "reshard":
                shape = self.targets[i].local_shape(layout.global_shape(shape))
            elif self.kind == "all_gather":
                shape = layout.global_shape(shape)
            elif self.kind == "reduce_scatter":
                shape = layout.local_shape(shape)
                shape = (self.mesh.size, *shape) if self.ordered else shape
            device = layout.device if self.kind == "store" else self.mesh.device
            return TensorMeta(shape, self.dtype, device)

        return [result(i, tuple(x.shape)) for i, x in enumerate(operands)]

    def fingerprints(self, operands: Sequence[Any] | None) -> Iterator[Fingerprint]:
        """What ranks must agree on. Without `operands`, all but the shapes."""
        act = self._title()
        group = self.mesh.members[0] if self.has_plain_operands else 0
        remedy = _PAD if self.has_plain_operands else ""
        shapes: Iterable[object] = ["any size"] * len(self.layouts)
        if operands and self.is_ragged:
            dims: list[object] = list(operands[0].shape)
            dims[self.layouts[0].placements[0][1]] = "rows"
            shapes = [tuple(dims), "counts"]
        elif operands and self.has_plain_operands:
            shapes = [tuple(x.shape) for x in operands]
        elif operands:
            shapes = map(Layout.parent_shape, self.layouts, self.global_shapes(operands))
        for i, (layout, shape) in enumerate(zip(self.layouts, shapes, strict=True)):
            split = f", sharded as {dict(layout.placements)}" if layout.placements else ""
            if split and self.has_plain_operands:
                dim = layout.placements[0][1]  # It counts from the end.
                split = f" along dim {dim % len(operands[i].shape) if operands else dim}"
            split += f", in {layout.num_local_blocks} blocks" if layout.parent else ""
            split += f", to be {dict(self.targets[i].placements)}" if self.targets else ""
            source = "shard call" if layout.tree_id > 0 else "argument leaf"
            tree = f", from {source} {abs(layout.tree_id)}" if layout.tree_id else ""
            form = f"{dtype_name(self.dtype)} {shape}{split}{tree}"
            yield Fingerprint(f"{leaf(layout.path)} in {act}", form, group, remedy)

    def _title(self) -> str:
        how = " (mean)" if self.mean else " (max)" if self.maximum else ""
        how = " (ordered)" if self.ordered else how
        pairs = f" {self.pairs}" if self.pairs else ""
        return f"{self.kind}{how}{pairs} over {' and '.join(axis for axis, _ in self.mesh.axes)}"


def default_bucket_bytes(sized: Iterable[tuple[CommOp, int]]) -> int:
    """The bucket for some collectives of sharded leaves, each given with its size.

    On GPUs it is about a layer of a large model, as in FSDP2. It is never so small that the cost of
    launching it dominates, nor a ring's latency, which grows with the ranks.
    """
    leaves: dict[object, int] = {}
    ranks = 0
    for comm, size in sized:
        if comm.mesh.device.type != "cpu" and not (comm.has_plain_operands or comm.is_transfer):
            name = comm.layouts[0].path, comm.layouts[0].tree_id
            leaves[name], ranks = min(size, leaves.get(name, size)), max(ranks, comm.mesh.size)
    if not ranks:
        return CPU_BUCKET_BYTES
    layer = min(sum(leaves.values()) // 16, 512 * _MIB)
    return max(32 * _MIB, layer, min(ranks * LATENCY_BYTES, 1024 * _MIB))


def buckets(
    comms: Iterable[tuple[int, CommOp, int]],
    most: float,
    fits: Callable[[Sequence[int], int], bool] = lambda bucket, place: True,
) -> list[list[int]]:
    """Groups ops, each given with its place and size, by key and in order, up to `most` bytes."""
    found: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for place, comm, size in comms:
        bucket, held = filling.get(comm.bucket_key, ([], 0))
        if not bucket or held + size > most or not fits(bucket, place):
            bucket, held = [], 0
            found.append(bucket)
        bucket.append(place)
        filling[comm.bucket_key] = bucket, held + size
    return found


def merged(comms: Sequence[CommOp]) -> CommOp:
    """One collective that does the work of several with one bucket key."""
    layouts = tuple(at for comm in comms for at in comm.layouts)
    return replace(comms[0], layouts=layouts, targets=tuple(at for c in comms for at in c.targets))
