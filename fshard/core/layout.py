"""How a whole tensor is cut over a mesh, and where the pieces rest."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fshard.core.mesh import Axes, Mesh, coordinates
from fshard.utils.errors import FshardError, leaf

Splits = tuple[tuple[str, int], ...]
"""Pairs of axis and dim, in the mesh's order. Dims count from the end: `vmap` adds leading ones."""

Block = tuple[tuple[int, int, int], ...]
"""One rank's part of a whole, as the `(dim, start, length)` of each dim that is cut."""


@dataclass(frozen=True)
class Rest:
    """A place off the device: host memory, or files in `directory`."""

    directory: str | None = None

    def __str__(self) -> str:
        return "the host" if self.directory is None else f"disk ({self.directory})"


@dataclass(frozen=True)
class Layout:
    """Everything about a sharded tensor but its values.

    `tail` is the whole shape from the first split dim on. It is `None` for the operand of a plain
    collective, whose parts are all equal. `path` and `origin` (which call of `shard` made it) tell
    equal-sized leaves apart when ranks compare collectives, and are no part of a tree's structure.
    In a recording, an argument's `origin` is minus its leaf's number, since plans are reused.
    """

    mesh: Mesh
    splits: Splits
    tail: tuple[int, ...] | None
    rest: Rest | None = None
    path: str = field(default="", compare=False)
    origin: int = field(default=0, compare=False)

    @functools.cached_property
    def shards(self) -> Mesh:
        """The ranks that hold the other parts."""
        return self.mesh[tuple(axis for axis, _ in self.splits)]

    @functools.cached_property
    def replicas(self) -> Mesh:
        """The ranks that hold the same part."""
        return self.mesh[tuple(self.mesh.names - self.shards.names)]

    @functools.cached_property
    def local_tail(self) -> tuple[int, ...]:
        return self.local_shape(self.tail or ())

    @functools.cached_property
    def is_even(self) -> bool:
        """Whether the parts are equal slices of one dim."""
        one_dim = len({dim for _, dim in self.splits}) == 1
        return one_dim and (self.tail is None or self.tail[0] % self.shards.size == 0)

    @functools.cached_property
    def key(self) -> tuple[object, ...]:
        """What a plan depends on, in a form that is quick to hash."""
        return self.mesh, repr((self.splits, self.tail, self.rest, self.path))

    @property
    def device(self) -> torch.device:
        return self.mesh.device if self.rest is None else torch.device("cpu")

    def resting(self, rest: Rest | None) -> "Layout":
        return self if rest == self.rest else dataclasses.replace(self, rest=rest)

    def cuts_like(self, other: "Layout") -> bool:
        return (self.mesh, self.splits, self.tail) == (other.mesh, other.splits, other.tail)

    def block(self, whole: Sequence[int], rank: int | None = None) -> Block:
        """The part of a tensor of shape `whole` that `rank` of `shards` holds; ours by default."""
        lengths = tuple(whole[dim] for _, dim in self.splits)
        at = self.shards.rank if rank is None else rank
        return _block(self.shards.axes, self.splits, lengths, at)

    def part(self, whole: Tensor, rank: int | None = None) -> Tensor:
        """A view of that part."""
        for dim, start, length in self.block(whole.shape, rank):
            whole = whole.narrow(dim, start, length)
        return whole

    def local_shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        shape = list(whole)
        if self.tail is None:
            shape[self.splits[0][1]] //= self.shards.size
        else:
            for dim, _, length in self.block(self.tail):
                shape[dim] = length
        return tuple(shape)

    def whole_shape(self, local: Sequence[int]) -> tuple[int, ...]:
        if self.tail is None:
            shape = list(local)
            for axis, dim in self.splits:
                shape[dim] *= self.mesh[axis].size
            return tuple(shape)
        lead = len(local) - len(self.tail)
        if lead < 0 or tuple(local[lead:]) != self.local_tail:
            raise FshardError(
                f"This rank's part of {leaf(self.path)} has shape {tuple(local)}, but it should "
                f"end in {self.local_tail}. Change only the values of a part, and vmap only over "
                "dims that come before the split one."
            )
        return (*local[:lead], *self.tail)


@functools.lru_cache(maxsize=65536)
def _block(axes: Axes, splits: Splits, lengths: tuple[int, ...], rank: int) -> Block:
    # torch.chunk's sizes. A second axis on the same dim cuts the first one's piece, as in DTensor.
    here, sizes = coordinates(axes, rank), dict(axes)
    spans: dict[int, tuple[int, int]] = {}
    for (axis, dim), whole in zip(splits, lengths, strict=True):
        spans.setdefault(dim, (0, whole))
        start, length = spans[dim]
        step = -(-length // sizes[axis])
        skipped = min(step * here[axis], length)
        spans[dim] = start + skipped, min(step, length - skipped)
    return tuple((dim, *span) for dim, span in spans.items())


def make_layout(
    mesh: Mesh, path: str, shape: Sequence[int], dims: Mapping[str, int], origin: int = 0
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
    splits = tuple((a, dims[a] % len(shape) - len(shape)) for a, _ in mesh.axes if a in dims)
    tail = tuple(shape[min(dim for _, dim in splits) :]) if splits else ()
    return Layout(mesh, splits, tail, path=path, origin=origin)
