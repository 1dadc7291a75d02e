"""Sharding a tree of full tensors."""

import dataclasses
import zlib
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from fshard.core.comm_op import Fingerprint
from fshard.core.context import recorder
from fshard.core.layout import Layout, make_layout
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import agree
from fshard.distributed.agreement.failure import reporting_failure
from fshard.distributed.connections import connections
from fshard.sharding import pytree
from fshard.sharding.autograd import is_transformed
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import Sharded
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, dtype_name, leaf
from fshard.utils.tensors import raw

Rule = Callable[[str, Tensor], Mapping[str, int]]


def shard(tree: Tree, mesh: Mesh, *, rule: Rule | None = None) -> Tree:
    """Copies this rank's shard of each tensor into fresh memory on the mesh's device.

    Args:
        tree: Full tensors, with the same values on every rank. That is checked.
        mesh: The ranks to shard over.
        rule: `rule(path, tensor)` returns `{axis: dim}`, and axes that it leaves out replicate. The
            default is `{"shard": 0}`, and `{}` for scalars.

    Returns:
        `tree`, with a `Sharded` for each tensor.

    Example:
        >>> fshard.shard({"w": torch.ones(4, 6)}, mesh, rule=lambda path, x: {"shard": 1})
        {'w': Sharded((4, 6), float32, {'shard': 1})}
    """
    if recorder.get() is not None or is_transformed():
        raise FshardError(
            "shard copies data out of any transform, so it cannot run under jit, grad or vmap. "
            "Call it outside, or use fshard.scatter(tree, like), which is differentiable."
        )
    leaves, structure = pytree.flatten(tree, pytree.register_dataclass)
    named = list(zip(pytree.paths(structure), leaves, strict=True))
    layouts = agreed_layouts(named, mesh, rule, values=True)
    return structure.unflatten(
        [x if at is None else _local_shard(x, at) for x, at in zip(leaves, layouts, strict=True)]
    )


def agreed_layouts(
    named: Sequence[tuple[str, object]], mesh: Mesh, rule: Rule | None, *, values: bool
) -> list[Layout | None]:
    """The layout of each tensor in `named`, once all ranks are known to have the same ones.

    Unless `values` are to be compared too, the tensors may be on the meta device.
    """
    if not isinstance(mesh, Mesh):
        raise FshardError(f"Expected a mesh, not {mesh!r}. Make one with fshard.make_mesh().")
    with reporting_failure(mesh):
        _check_no_ties(named)
        layouts = [_layout(path, x, mesh, rule or _first_dim) for path, x in named]
        pairs = zip(named, layouts, strict=True)
        tensors = [(x, at) for (_, x), at in pairs if at is not None and isinstance(x, Tensor)]
        fingerprints = [_outline(x, at) for x, at in tensors]
        if values and not mesh.world.abstract:
            fingerprints += [_contents(x, at) for x, at in tensors]
    if not mesh.world.abstract:
        agree(mesh, fingerprints, "Build the same model, from the same seed, on every rank.")
    tree_id = next(connections(mesh).tree_ids)
    return [at and dataclasses.replace(at, tree_id=tree_id) for at in layouts]


def _first_dim(path: str, x: Tensor) -> dict[str, int]:
    return {"shard": 0} if x.ndim else {}


def _layout(path: str, x: object, mesh: Mesh, rule: Rule) -> Layout | None:
    if isinstance(x, Sharded):
        raise FshardError(f"Cannot shard {leaf(path)} twice. Use fshard.reshard.")
    if isinstance(x, torch.nn.Module):
        raise FshardError("shard takes a tree of tensors. Get a module's with fshard.from_module.")
    if not isinstance(x, Tensor):
        return None
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        raise FshardError(f"Cannot shard {leaf(path)}, which is not dense. Make it dense first.")
    if hasattr(x, "__tensor_flatten__") and type(x.clone()) is not Tensor:
        raise FshardError(
            f"Cannot shard {leaf(path)}, a {type(x).__name__}, which wraps other tensors. Convert "
            "it to a plain tensor, or if it is frozen, pass it without sharding it. For a DTensor, "
            "use fshard.from_dtensor."
        )
    return make_layout(mesh, path, x.shape, rule(path, x))


def _check_no_ties(named: Sequence[tuple[str, object]]) -> None:
    first: dict[object, str] = {}
    for path, x in named:
        if not isinstance(x, Tensor) or x.layout != torch.strided:
            continue
        key = (torch_compat.storage_id(x), x.storage_offset(), x.numel()) if x.numel() else id(x)
        if key in first:
            raise FshardError(
                f'Leaves "{first[key]}" and "{path}" are the same tensor, and would drift apart '
                "once sharded. Keep one and use it twice in the function (from_module does), or "
                "clone one if they should be independent."
            )
        first[key] = path


def _outline(x: Tensor, layout: Layout) -> Fingerprint:
    dims = {axis: dim + x.ndim for axis, dim in layout.placements}
    form = f"{tuple(x.shape)} {dtype_name(x.dtype)} sharded as {dims}"
    return Fingerprint(leaf(layout.path), form)


def _contents(x: Tensor, layout: Layout) -> Fingerprint:
    if x.is_meta:
        raise FshardError(
            f"Cannot shard {leaf(layout.path)}: it is on the meta device and has no values. Give "
            "it values, or plan with fshard.abstract_mesh."
        )
    checksum = f"{zlib.crc32(raw(x)):08x}" if layout.mesh.world.size > 1 else "unneeded"
    return Fingerprint(f"the checksum of the values of {leaf(layout.path)}", checksum)


def _local_shard(x: Tensor, layout: Layout) -> Sharded:
    # An abstract mesh's device need not exist here.
    device = x.device if layout.mesh.world.abstract else layout.mesh.device
    with torch.inference_mode(False):
        part = layout.local_view(x.detach())
        return Sharded(torch.empty(part.shape, dtype=x.dtype, device=device).copy_(part), layout)
