"""Where shards are offloaded, and `offload`, which brings them to the device for a function."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from fshard.core.layout import OffloadTarget
from fshard.sharding import pytree
from fshard.sharding.gather import fetch, is_sharded, relocated
from fshard.sharding.pytree import Tree, map_arguments
from fshard.sharding.sharded import Sharded, is_array
from fshard.sharding.streaming import Streaming
from fshard.utils.errors import FshardError
from fshard.utils.object_graph import named_after
from fshard.utils.paths import local_path

R = TypeVar("R")


def to_host(tree: Tree) -> Tree:
    """Offloads shards to host memory, which is pinned if the mesh is on GPUs.

    Args:
        tree: A tree with `Sharded` leaves.

    Returns:
        A copy of `tree` for use with `offload`.

    Example:
        >>> fshard.to_host(params)["w"].local.is_cpu
        True
    """
    return _move(tree, OffloadTarget())


def to_disk(tree: Tree, directory: str | os.PathLike[str]) -> Tree:
    """Offloads shards to memory-mapped files.

    Args:
        tree: A tree with `Sharded` leaves.
        directory: Scratch space, not a checkpoint: each file is removed when its shard is dropped.

    Returns:
        A copy of `tree` for use with `offload`.

    Example:
        >>> on_disk = fshard.to_disk(params, "scratch")
    """
    return _move(tree, OffloadTarget(os.path.abspath(local_path(directory))))


def _move(tree: Tree, target: OffloadTarget) -> Tree:
    leaves = pytree.leaves(tree)
    if not any(map(is_sharded, leaves)) and any(is_array(x) and x.ndim for x in leaves):
        raise FshardError("Only Sharded leaves can be offloaded. Call fshard.shard first.")

    return pytree.replace(tree, is_sharded, lambda xs: relocated(xs, [target] * len(xs)))


def offload(f: Callable[..., R]) -> Callable[..., R]:
    """Lets a function take offloaded shards. Their gradients are offloaded too.

    Args:
        f: The function, usually `fsdp(...)`.

    Returns:
        A function that brings the shards to the device, and then calls `f`. Under `jit`, or if
        `f` is a lazy `fsdp`, even under `cast`, `remat` or `seeded`, each is fetched just ahead of
        its gather.

    Example:
        >>> fshard.offload(fshard.fsdp(loss))(fshard.to_host(params), x).item()
        4.0
    """

    @named_after(f)
    def transformed(*args: Any, **kwargs: Any) -> R:
        if isinstance(f, Streaming) and f.can_stream(args, kwargs):
            return f.streamed(*args, **kwargs)  # type: ignore[no-any-return]
        args, kwargs = map_arguments(args, kwargs, _is_offloaded, fetch)
        return f(*args, **kwargs)

    return transformed


def _is_offloaded(x: object) -> bool:
    return isinstance(x, Sharded) and x.layout.offload is not None
