"""Named axes over the ranks of a job."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from fshard.utils.errors import FshardError

Axes = tuple[tuple[str, int], ...]


class World:
    """All ranks of a job, which a mesh shares with its submeshes. If abstract, none is running."""

    def __init__(self, axes: Axes, rank: int, device: torch.device, *, abstract: bool) -> None:
        self.axes, self.rank, self.device, self.abstract = axes, rank, device, abstract
        self.size = math.prod(size for _, size in axes)
        self.clock = 0
        """Rises, alike on all ranks, with each step. Every `Sharded` notes it when it is made, so
        that `save` can refuse ranks that an interrupt has left at different steps."""
        self._meshes: dict[frozenset[str], Mesh] = {}

    def mesh(self, names: frozenset[str]) -> "Mesh":
        if names not in self._meshes:
            self._meshes[names] = Mesh(self, tuple(a for a in self.axes if a[0] in names))
        return self._meshes[names]

    @property
    def full_mesh(self) -> "Mesh":
        return self.mesh(frozenset(name for name, _ in self.axes))

    def __reduce__(self) -> tuple[Any, ...]:
        # In another process it has no connections, but a pickled shard still knows its place.
        return _detached_job, (self.axes, self.rank, self.device)


def _detached_job(axes: Axes, rank: int, device: torch.device) -> World:
    """Stored pickles hold this name."""
    return World(axes, rank, device, abstract=True)


def coordinates(axes: Axes, rank: int) -> dict[str, int]:
    """Where `rank` stands on each axis. The last axis varies fastest."""
    found = {}
    for name, size in reversed(axes):
        rank, found[name] = divmod(rank, size)
    return found


def members(axes: Axes, names: frozenset[str], rank: int) -> tuple[int, ...]:
    """The ranks that differ from `rank` only on the axes in `names`, in order."""
    here, ranks = coordinates(axes, rank), [0]
    for name, size in axes:
        places = range(size) if name in names else [here[name]]
        ranks = [outer * size + place for outer in ranks for place in places]
    return tuple(ranks)


class Mesh:
    """A grid of ranks with named axes, as one of them sees it. Made by `make_mesh`.

    `rank` and `size` count within this mesh, `device` is where this rank computes, and
    `mesh[name]` is the submesh along one axis (or several, given a tuple).
    """

    def __init__(self, world: World, axes: Axes) -> None:
        self.world = world
        self.axes = axes
        self.names = frozenset(name for name, _ in axes)
        self.members = members(world.axes, self.names, world.rank)
        self.rank = self.members.index(world.rank)
        self.size = len(self.members)
        self.device = world.device

    def __getitem__(self, name: str | tuple[str, ...]) -> "Mesh":
        wanted = frozenset((name,) if isinstance(name, str) else name)
        if unknown := wanted - self.names:
            raise FshardError(f"{self} has no axis {min(unknown)!r}. Name one that it has.")
        return self.world.mesh(wanted)

    def __repr__(self) -> str:
        return f"Mesh({dict(self.axes)})"

    def __deepcopy__(self, memo: object) -> "Mesh":
        return self


def checked_axes(axes: Mapping[str, int]) -> Axes:
    valid = isinstance(axes, Mapping) and all(
        isinstance(name, str) and type(size) is int and size > 0 for name, size in axes.items()
    )
    if not valid or not axes:
        raise FshardError(
            f"A mesh's axes are a dict from name to positive size, not {axes!r}. "
            'For example, pass {"replicate": 2, "shard": 4}.'
        )
    return tuple(axes.items())


def abstract_mesh(axes: Mapping[str, int], *, device: torch.device | str = "cpu") -> Mesh:
    """A mesh with no processes, seen from rank 0, for planning at any size.

    Args:
        axes: Each axis's name and size.
        device: Where ranks compute. "meta" stands in for a GPU, with its kernels, buckets and
            buffers.

    Returns:
        A mesh that `shard` and `jit(f).plan` accept, and on which nothing can run.

    Example:
        >>> big = fshard.abstract_mesh({"shard": 1024})
        >>> fshard.shard(torch.empty(4096, 8, device="meta"), big).local.shape
        torch.Size([4, 8])
    """
    place = torch.device(device)
    if place.type not in ("cpu", "meta") and not torch.cuda.is_available():
        raise FshardError(
            f'torch cannot record a backward pass on "{place}" without such a device. '
            'Plan on "meta", which stands in for a GPU.'
        )
    if place.type == "cuda" and place.index is None:
        place = torch.device("cuda", 0)
    return World(checked_axes(axes), 0, place, abstract=True).full_mesh
