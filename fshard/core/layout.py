"""How a tensor is sharded over a mesh, and where its shards are offloaded."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fshard.core.mesh import Axes, Mesh, coordinates
from fshard.utils.errors import FshardError, leaf

Placements = tuple[tuple[str, int], ...]
"""Pairs of axis and dim, in the mesh's order. Dims count from the end: `vmap` adds leading ones."""

Bounds = tuple[tuple[int, int, int], ...]
"""One rank's shard of a tensor, as the `(dim, start, length)` of each sharded dim."""

AxisNames = str | Iterable[str]


@dataclass(frozen=True)
class OffloadTarget:
    """A place off the device: host memory, or files in `directory`."""

    directory: str | None = None

    def __str__(self) -> str:
        return "host memory" if self.directory is None else f"disk ({self.directory})"


@dataclass(frozen=True)
class Layout:
    """Everything about a sharded tensor but its values.

    `global_tail` is the global shape from the first split dim on, since `vmap` may add or take
    earlier ones. It is `None` for the operand of a plain collective, whose shards are all equal.

    `path` and `tree_id` (which call of `shard` made it) tell equal-sized leaves apart when ranks
    compare collectives, and are no part of a tree's structure. In a recording, an argument's
    `tree_id` is minus its leaf's number, since plans are reused for other arguments.

    With a `parent`, this describes the block of that tensor which `local=` leaves to this rank, and
    `mesh` has the ranks that share the block.
    """

    mesh: Mesh
    placements: Placements
    global_tail: tuple[int, ...] | None
    offload: OffloadTarget | None = None
    path: str = field(default="", compare=False)
    tree_id: int = field(default=0, compare=False)
    parent: "Layout | None" = None

    @functools.cached_property
    def shards(self) -> Mesh:
        """The ranks that hold the other shards."""
        return self.mesh[tuple(axis for axis, _ in self.placements)]

    @functools.cached_property
    def replicas(self) -> Mesh:
        """The ranks that hold the same shard."""
        return self.mesh[tuple(self.mesh.names - self.shards.names)]

    @functools.cached_property
    def local_tail(self) -> tuple[int, ...]:
        return self.local_shape(self.global_tail or ())

    @functools.cached_property
    def is_even(self) -> bool:
        """Whether the shards are equal slices of one dim."""
        one_dim = len({dim for _, dim in self.placements}) == 1
        return one_dim and (self.global_tail is None or self.global_tail[0] % self.shards.size == 0)

    @functools.cached_property
    def key(self) -> tuple[object, ...]:
        """What a plan depends on, in a form that is quick to hash."""
        return self.mesh, repr((self.placements, self.global_tail, self.offload, self.path))

    @property
    def device(self) -> torch.device:
        return self.mesh.device if self.offload is None else torch.device("cpu")

    @property
    def num_local_blocks(self) -> int:
        """How many blocks `local=` has made of the parent."""
        return self.parent.shards.size // self.shards.size if self.parent else 1

    def local_block_layout(self, names: AxisNames) -> "Layout":
        """The layout of what this rank would hold if all axes but `names` were gathered."""
        local = self._splitting(names)
        if not local:
            return self
        if pair := self.interleaved(local):
            raise FshardError(
                'Cannot leave "{1}" local and gather "{0}": both shard one dim of {2}, and "{0}" '
                'comes first in the mesh, so the block would be strided. Put "{1}" before "{0}" in '
                "the mesh, or shard different dims.".format(*pair, leaf(self.path))
            )
        others = tuple(pair for pair in self.placements if pair[0] not in local)
        shape = self._along(local).local_tail
        tail = shape[min(dim for _, dim in others) :] if others else ()
        mesh = self.mesh[tuple(self.mesh.names - local)]
        return Layout(mesh, others, tail, self.offload, self.path, self.tree_id, self)

    def interleaved(self, local: frozenset[str]) -> tuple[str, str] | None:
        """An axis to be gathered and a later one in `local` that shard the same dim, if any do."""
        cuts = [(axis, dim) for axis, dim in self.placements if self.mesh[axis].size > 1]
        pairs = ((a, b) for (a, i), (b, j) in itertools.combinations(cuts, 2) if i == j)
        return next(((a, b) for a, b in pairs if a not in local and b in local), None)

    def offsets(self, ndim: int, names: AxisNames | None = None) -> tuple[int, ...]:
        """Where this rank's shard begins in each dim, or its block along `names`."""
        at = self
        if names is not None:
            at = self._along(self.mesh.names - self.local_block_layout(names).mesh.names)
        starts = {dim: start for dim, start, _ in at.shard_bounds(self.global_tail or ())}
        return tuple(starts.get(dim, 0) for dim in range(-ndim, 0))

    def parent_shape(self, full: Sequence[int]) -> tuple[int, ...]:
        """The shape of the tensor of which a block has the shape `full`."""
        tail = self.parent.global_tail if self.parent else None
        return (*full[: -len(tail)], *tail) if tail else tuple(full)

    def largest_shape(self, full: Sequence[int]) -> tuple[int, ...]:
        """The shape of the first and largest block, where this rank's has the shape `full`."""
        shape = list(full)
        if self.parent is not None:
            along = self.parent._along(self.parent.mesh.names - self.mesh.names)
            for dim, _, length in along.shard_bounds(self.parent_shape(full), 0):
                shape[dim] = length
        return tuple(shape)

    def _splitting(self, names: AxisNames) -> frozenset[str]:
        """Those of `names` along which ranks hold different shards."""
        known = self.mesh.world.full_mesh
        several = isinstance(names, Iterable) and not isinstance(names, str)
        for name in (given := list(names) if several else [names]):
            if not isinstance(name, str) or name not in known.names:
                raise FshardError(
                    f"local names {name!r} for {leaf(self.path)}, but {known} has no such axis. "
                    "Name axes that it has, or () for none."
                )
        return frozenset(axis for axis, size in self.shards.axes if axis in given and size > 1)

    def _along(self, names: frozenset[str]) -> "Layout":
        placements = tuple(pair for pair in self.placements if pair[0] in names)
        return Layout(self.mesh, placements, self.global_tail)

    def offloaded_to(self, offload: OffloadTarget | None) -> "Layout":
        return self if offload == self.offload else dataclasses.replace(self, offload=offload)

    def sharded_like(self, other: "Layout") -> bool:
        return self.offloaded_to(other.offload) == other

    def shard_bounds(self, full: Sequence[int], rank: int | None = None) -> Bounds:
        """The shard of a tensor of shape `full` that `rank` of `shards` holds; ours by default."""
        lengths = tuple(full[dim] for _, dim in self.placements)
        at = self.shards.rank if rank is None else rank
        return _shard_bounds(self.shards.axes, self.placements, lengths, at)

    def local_view(self, full: Tensor, rank: int | None = None) -> Tensor:
        """A view of that shard."""
        for dim, start, length in self.shard_bounds(full.shape, rank):
            full = full.narrow(dim, start, length)
        return full

    def local_shape(self, full: Sequence[int]) -> tuple[int, ...]:
        shape = list(full)
        if self.global_tail is None:
            shape[self.placements[0][1]] //= self.shards.size
        else:
            for dim, _, length in self.shard_bounds(self.global_tail):
                shape[dim] = length
        return tuple(shape)

    def global_shape(self, local: Sequence[int]) -> tuple[int, ...]:
        if self.global_tail is None:
            shape = list(local)
            for axis, dim in self.placements:
                shape[dim] *= self.mesh[axis].size
            return tuple(shape)
        lead = len(local) - len(self.global_tail)
        if not lead and local == self.local_tail:  # Met for every leaf of every collective.
            return self.global_tail
        if lead < 0 or tuple(local[lead:]) != self.local_tail:
            raise FshardError(
                f"This rank's shard of {leaf(self.path)} has shape {tuple(local)}, but it should "
                f"end in {self.local_tail}. Change only the values of a shard, and vmap only over "
                "dims that come before the split one."
            )
        return (*local[:lead], *self.global_tail)


@functools.lru_cache(maxsize=65536)
def _shard_bounds(
    axes: Axes, placements: Placements, lengths: tuple[int, ...], rank: int
) -> Bounds:
    # A second axis on the same dim splits the first's chunk, as in DTensor.
    here, sizes = coordinates(axes, rank), dict(axes)
    spans: dict[int, tuple[int, int]] = {}
    for (axis, dim), full in zip(placements, lengths, strict=True):
        start, length = spans.get(dim, (0, full))
        skipped, length = chunk_span(length, sizes[axis], here[axis])
        spans[dim] = start + skipped, length
    return tuple((dim, *span) for dim, span in spans.items())


def chunk_span(length: int, parts: int, index: int) -> tuple[int, int]:
    """The start and length of one of `torch.chunk`'s parts. The last may be short, or empty."""
    step = -(-length // parts)
    start = min(step * index, length)
    return start, min(step, length - start)


def make_layout(
    mesh: Mesh, path: str, shape: Sequence[int], dims: Mapping[str, int], tree_id: int = 0
) -> Layout:
    """The layout that a rule's answer, `{axis: dim}`, describes."""
    said = f"The rule gives {dims!r} for {leaf(path)}"
    if not isinstance(dims, Mapping):
        raise FshardError(f'{said}. Return a dict such as {{"shard": 0}}, or {{}} to replicate.')
    for axis, dim in dims.items():
        if axis not in mesh.names:
            raise FshardError(
                f"{said}, but {mesh} has no axis {axis!r}. Pass a rule that names one of its axes."
            )
        if type(dim) is not int or not -len(shape) <= dim < len(shape):
            raise FshardError(
                f"{said}, whose shape {tuple(shape)} has no dim {dim!r}. "
                "Name a dim that it has, or return {} to replicate it."
            )
    placements = tuple((a, dims[a] % len(shape) - len(shape)) for a, _ in mesh.axes if a in dims)
    global_tail = tuple(shape[min(dim for _, dim in placements) :]) if placements else ()
    return Layout(mesh, placements, global_tail, path=path, tree_id=tree_id)


def contains(outer: Layout, inner: Layout) -> bool:
    """Whether every rank's shard under `outer` includes its shard under `inner`."""

    def axes(layout: Layout, dim: int) -> list[str]:
        return [a for a, d in layout.placements if d == dim and layout.mesh[a].size > 1]

    pairs = ((axes(outer, dim), axes(inner, dim)) for _, dim in outer.placements)
    return all(second[: len(first)] == first for first, second in pairs)


def overlap(
    full: Sequence[int], a: Layout, a_rank: int, b: Layout, b_rank: int
) -> tuple[slice, ...]:
    """The part of one rank's shard under `a` that another holds under `b`. Ranks are the job's."""
    pairs = zip(_spans(a, full, a_rank), _spans(b, full, b_rank), strict=True)
    return tuple(slice(max(y.start - x.start, 0), max(y.stop - x.start, 0)) for x, y in pairs)


def _spans(layout: Layout, full: Sequence[int], rank: int) -> list[range]:
    here, place = coordinates(layout.mesh.world.axes, rank), 0
    for axis, size in layout.shards.axes:
        place = place * size + here[axis]
    spans = [range(length) for length in full]
    for dim, start, length in layout.shard_bounds(full, place):
        spans[dim] = range(start, start + length)
    return spans
