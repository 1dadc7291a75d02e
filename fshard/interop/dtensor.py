"""To and from `DTensor`, which FSDP2 and `torch.distributed.checkpoint` use.

Both shard a dim in `torch.chunk` sizes, so no data moves between ranks. `torch.distributed.tensor`
is slow to import, and so is imported on use.
"""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fshard.checkpoint.materialize import filled
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.failure import all_or_none
from fshard.distributed.connections import connections
from fshard.distributed.groups import process_group
from fshard.distributed.job.make_mesh import live_meshes, make_mesh
from fshard.sharding import pytree
from fshard.sharding.gather import is_sharded
from fshard.sharding.job_barrier import job_barrier
from fshard.sharding.pytree import Tree
from fshard.sharding.shard import agreed_layouts
from fshard.sharding.sharded import Sharded
from fshard.utils.errors import FshardError, leaf
from fshard.utils.tensors import meta_like

_DEFAULT_NAMES = {1: ("shard",), 2: ("replicate", "shard")}
_device_meshes: "weakref.WeakKeyDictionary[Mesh, Any]" = weakref.WeakKeyDictionary()


def to_dtensor(tree: Tree, *, mesh: Any = None) -> Tree:
    """Converts for FSDP2 and `torch.distributed.checkpoint`. Every rank must call this.

    Args:
        tree: Any tree.
        mesh: The `DeviceMesh` to use, such as an FSDP2 model's. The default has the axes and
            process groups of each leaf's own mesh.

    Returns:
        `tree`, with each `Sharded` leaf copied into a `DTensor`.

    Example:
        >>> fshard.to_dtensor(params)["w"].placements
        (Shard(dim=0),)
    """
    from torch.distributed.tensor import DTensor, Replicate, Shard

    if mesh is not None and not isinstance(mesh, DeviceMesh):
        raise FshardError(f"to_dtensor's mesh is {mesh!r}. Pass a DeviceMesh, or leave it out.")

    def convert(x: Sharded) -> Tensor:
        ours, dims = x.layout.mesh, dict(x.layout.placements)
        theirs = _device_mesh(ours) if mesh is None else mesh
        placements = [
            Shard(dims[axis] + x.ndim) if axis in dims else Replicate()
            for axis in _axes(ours, theirs, x.layout.path)
        ]
        local = x.local_tensor.detach().to(ours.device, copy=True)
        return DTensor.from_local(
            local, theirs, placements, shape=x.shape, stride=meta_like(x).stride()
        )

    return pytree.replace(tree, is_sharded, lambda leaves: map(convert, leaves))


def from_dtensor(tree: Tree, *, mesh: Mesh | None = None) -> Tree:
    """The inverse of `to_dtensor`. Every rank must call this.

    Args:
        tree: Any tree.
        mesh: Its axes stand for the dims of the `DeviceMesh`, in order. The default is the mesh
            that `to_dtensor` saw, or else the newest with the same grid of ranks, or else a new
            one.

    Returns:
        `tree`, with each `DTensor` copied into a `Sharded` leaf.

    Example:
        >>> again = fshard.from_dtensor(fshard.to_dtensor(params))
    """
    from torch.distributed.tensor import DTensor

    leaves, structure = pytree.flatten(tree, pytree.register_dataclass)
    named = zip(pytree.paths(structure), leaves, strict=True)
    found = {i: (path, x) for i, (path, x) in enumerate(named) if isinstance(x, DTensor)}
    if not found:
        return tree
    if mesh is None:
        mesh = _mesh_like(next(iter(found.values()))[1].device_mesh)
    with all_or_none(job_barrier("from_dtensor", mesh), "reading placements"):
        dims = {path: _dims(path, x, mesh) for path, x in found.values()}
    fulls = [(path, meta_like(x)) for path, x in found.values()]
    layouts = agreed_layouts(fulls, mesh, lambda path, _: dims[path], values=False)
    with all_or_none(mesh, "copying DTensors"):
        for (i, (_, x)), layout in zip(found.items(), layouts, strict=True):
            assert layout is not None
            leaves[i] = filled(x, layout, functools.partial(_copy, layout.path, x))
    return structure.unflatten(leaves)


def _copy(path: str, x: Any, out: Tensor, offsets: object) -> None:
    local = x.detach().to_local()
    if local.is_meta:
        raise FshardError(f"The DTensor for {leaf(path)} is on the meta device. Give it values.")
    if local.shape != out.shape and (local.numel() or out.numel()):
        raise FshardError(
            f"This rank's shard of {leaf(path)} has shape {tuple(local.shape)}, where torch.chunk "
            f"gives {tuple(out.shape)}. Build the DTensor with distribute_tensor."
        )
    out.copy_(local.reshape(out.shape))


def _dims(path: str, x: Any, mesh: Mesh) -> dict[str, int]:
    from torch.distributed.tensor import Replicate, Shard

    if any(type(placement) not in (Shard, Replicate) for placement in x.placements):
        raise FshardError(
            f"The DTensor for {leaf(path)} is placed as {x.placements}. "
            "Redistribute it to Shard and Replicate placements first."
        )
    pairs = zip(_axes(mesh, x.device_mesh, path), x.placements, strict=True)
    return {axis: at.dim for axis, at in pairs if axis is not None and type(at) is Shard}


def _axes(ours: Mesh, theirs: Any, path: str) -> list[str | None]:
    """The axis that stands for each dim of a `DeviceMesh`. A dim of one rank needs none."""
    if not _same_grid(ours, theirs):
        raise FshardError(
            f"{ours} and {theirs} arrange different ranks or devices for {leaf(path)}. "
            "Pass a mesh with the same sizes, in the same order."
        )
    if tuple(size for _, size in ours.axes) == theirs.shape:
        return [axis for axis, _ in ours.axes]
    wide = (axis for axis, size in ours.axes if size > 1)
    return [next(wide) if size > 1 else None for size in theirs.shape]


def _same_grid(ours: Mesh, theirs: Any) -> bool:
    same_ranks = torch.equal(_grid(ours).squeeze(), theirs.mesh.squeeze().long())
    return same_ranks and ours.device.type == theirs.device_type


def _grid(mesh: Mesh) -> Tensor:
    return torch.tensor(mesh.members, device="cpu").view([size for _, size in mesh.axes])


def _mesh_like(theirs: Any) -> Mesh:
    sources = [mesh for mesh, made in _device_meshes.items() if made is theirs]
    for mesh in sources + live_meshes():
        if _same_grid(mesh, theirs):
            return mesh
    names = theirs.mesh_dim_names or _DEFAULT_NAMES.get(theirs.ndim)
    if names is None or theirs.size() != dist.get_world_size():
        raise FshardError(f"Say which axes stand for {theirs}: pass from_dtensor a mesh.")
    return make_mesh(dict(zip(names, theirs.shape, strict=True)), device=theirs.device_type)


def _device_mesh(mesh: Mesh) -> Any:
    if connections(mesh).port is not None:
        raise FshardError(
            "With processes=False there is no torch.distributed, which a DTensor needs. Use "
            "fshard.gather, or launch with processes=True."
        )
    if mesh not in _device_meshes:
        job_barrier("to_dtensor", mesh)
        if not dist.is_initialized():  # A world of one needs no process group, but DTensor does.
            store = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(store=store, rank=0, world_size=1)
        groups = [
            process_group(mesh[axis]) if size > 1 else dist.new_subgroups(1)[0]
            for axis, size in mesh.axes
        ]
        names = tuple(axis for axis, _ in mesh.axes)
        _device_meshes[mesh] = DeviceMesh.from_group(
            groups, mesh.device.type, _grid(mesh), mesh_dim_names=names
        )
    return _device_meshes[mesh]
