"""What the ranks settle about a tree before any file is touched."""

import zlib
from collections.abc import Sequence
from typing import Any

import optree
import torch
from torch import Tensor

from fshard.checkpoint.manifest import Array, Placement, Value
from fshard.core.comm_op import FingerprintLike
from fshard.core.layout import Layout
from fshard.core.mesh import Mesh, members
from fshard.distributed.agreement.consistency import agree, all_gather_json
from fshard.distributed.agreement.failure import all_or_none
from fshard.sharding import pytree
from fshard.sharding.donation import is_torn
from fshard.sharding.gather import is_sharded
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import Sharded, is_array, local_tensor, made_at
from fshard.utils.errors import FshardError, dtype_name, leaf
from fshard.utils.tensors import raw

Named = Sequence[tuple[str, Any]]

_KEEP_OR_AVERAGE = (
    "A file holds one value for all ranks. Average floats with fshard.pmean(x, mesh), and take "
    "fshard.pmax(x, mesh) of a count. Or keep each rank's: under a key such as "
    'f"rank{mesh.rank}", or by fshard.all_gather(x[None], mesh).'
)
_UNEVEN = (
    "This is no finished step's state, and any earlier checkpoint is kept. Save the values from "
    "before the step that was interrupted, or go on from that checkpoint."
)


def named_leaves(tree: Tree) -> tuple[Named, pytree.Structure]:
    """Each leaf with its path. Here `None` is a leaf, so that it can stand for a later number."""
    space = pytree.flatten(tree)[1].namespace
    leaves, structure = optree.tree_flatten(tree, is_sharded, none_is_leaf=True, namespace=space)
    return list(zip(pytree.paths(structure), leaves, strict=True)), structure


def describe(named: Named) -> dict[str, Array | Value]:
    """The manifest's entry for each leaf."""
    entries: dict[str, Array | Value] = {}
    for path, x in named:
        if path in entries:
            raise FshardError(f'Two leaves have the path "{path}". Rename a key of one.')
        if hasattr(x, "device_mesh"):
            raise FshardError(f"Convert {leaf(path)}, a DTensor, with fshard.from_dtensor first.")
        if isinstance(x, Tensor) and (x.layout != torch.strided or x.is_nested or x.is_quantized):
            raise FshardError(f"A file cannot hold {leaf(path)}, which is not dense. Convert it.")
        if is_array(x):
            cuts = _placements(x.layout, x.ndim) if is_sharded(x) else ()
            entries[path] = Array(dtype_name(x.dtype), tuple(x.shape), cuts)
        elif isinstance(x, Value):
            entries[path] = x
        else:
            raise FshardError(
                f'A file cannot hold the {type(x).__name__} at "{path}". Convert it to a tensor, '
                "a NumPy array of numbers, an int, float, str, bytes or None, or a tree of these."
            )
    return entries


def _placements(layout: Layout, ndim: int) -> tuple[Placement, ...]:
    dims, cuts, stride = dict(layout.placements), [], layout.mesh.world.size
    for axis, size in layout.mesh.world.axes:
        stride //= size
        if axis in dims and size > 1:
            cuts.append(Placement(dims[axis] + ndim, size, stride))
    return tuple(cuts)


def outline(entries: dict[str, Array | Value]) -> list[FingerprintLike]:
    """What must be alike on all ranks for them to work on one tree."""
    return [
        (leaf(path), f"{x.shape} {x.dtype} {x.cuts or 'full'}")
        if isinstance(x, Array)
        else (leaf(path), "a Python value")
        for path, x in entries.items()
    ]


def first_holder(x: Any, mesh: Mesh) -> int:
    """The lowest rank of the job that holds the same shard of `x` as this one."""
    if not isinstance(x, Sharded):
        return 0
    world = x.layout.mesh.world
    return members(world.axes, world.full_mesh.names - x.layout.shards.names, mesh.rank)[0]


def agreed_contents(named: Named, mesh: Mesh) -> dict[str, Array | Value]:
    """The entries of a tree that is to be written, once it is known to have one value."""
    with all_or_none(mesh, "describing a tree"):
        entries = describe(named)
        for path, x in named:
            if is_array(x) and local_tensor(x).is_meta:
                raise FshardError(
                    f"Cannot write {leaf(path)}: it is on the meta device. Give it values first."
                )
            if is_sharded(x) and is_torn(x.local_tensor):
                raise FshardError(f"A step failed while it was writing {leaf(path)}. {_UNEVEN}")
    agree(mesh, outline(entries), "Pass the same tree on every rank.")
    if mesh.size > 1:
        plain = [contents(path, x) for path, x in named if not is_sharded(x)]
        agree(mesh, plain, _KEEP_OR_AVERAGE)
        dates = [(f"the date of {leaf(p)}", str(made_at(x))) for p, x in named if is_sharded(x)]
        agree(mesh, dates, f"So the ranks hold the results of different steps. {_UNEVEN}")
        _compare_submeshes(named, mesh)
    return entries


def contents(path: str, x: Any) -> FingerprintLike:
    """What must be alike on all ranks for a plain leaf to have one value."""
    if isinstance(x, Tensor):
        return f"the checksum of the values of {leaf(path)}", f"{zlib.crc32(raw(x)):08x}"
    return leaf(path), repr(x)


def _compare_submeshes(named: Named, mesh: Mesh) -> None:
    """Nothing keeps the copies of a leaf equal that was sharded over only some of the ranks."""
    loose = [(path, x) for path, x in named if is_sharded(x) and x.layout.mesh.size < mesh.size]
    agree(mesh, [(leaf(path), "on a submesh") for path, _ in loose], "Shard it alike everywhere.")
    if not loose:
        return
    sums = all_gather_json(mesh, [zlib.crc32(raw(x.local_tensor)) for _, x in loose])
    with all_or_none(mesh, "comparing submeshes"):
        for i, (path, x) in enumerate(loose):
            if sums[first := first_holder(x, mesh)][i] != sums[mesh.rank][i]:
                raise FshardError(
                    f"Ranks {first} and {mesh.rank} hold different values of {leaf(path)}, which "
                    f"is sharded over a submesh. {_KEEP_OR_AVERAGE}"
                )
