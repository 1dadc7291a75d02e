"""Differentiable collectives on plain tensors. Every rank of the job must call them."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fshard.core.layout import Layout
from fshard.core.mesh import Mesh
from fshard.sharding.autograd import apply, is_inexact
from fshard.sharding.primitives import CollectiveOp
from fshard.utils.errors import FshardError


def psum(x: Tensor, mesh: Mesh) -> Tensor:
    """The sum of `x` over the ranks of `mesh`. Booleans are counted."""
    x = _operand("psum", x, mesh)
    return _run(CollectiveOp("all_reduce"), x.long() if x.dtype == torch.bool else x, mesh)


def pmean(x: Tensor, mesh: Mesh) -> Tensor:
    """The mean of `x` over the ranks of `mesh`."""
    x = _operand("pmean", x, mesh)
    if not is_inexact(x):
        return psum(x, mesh) / mesh.size
    return _run(CollectiveOp("all_reduce", mean=True), x, mesh)


def all_gather(x: Tensor, mesh: Mesh, *, dim: int = 0) -> Tensor:
    """Every rank's `x`, concatenated along `dim` in rank order. Scalars are stacked."""
    x = torch.atleast_1d(_operand("all_gather", x, mesh))
    return _run(CollectiveOp("all_gather"), x, mesh, _dim("all_gather", x, dim))


def psum_scatter(x: Tensor, mesh: Mesh, *, dim: int = 0) -> Tensor:
    """This rank's equal slice, along `dim`, of the sum of `x` over ranks."""
    x = _operand("psum_scatter", x, mesh)
    cut = _dim("psum_scatter", x, dim, mesh.size)
    return _run(CollectiveOp("reduce_scatter"), x.long() if x.dtype == torch.bool else x, mesh, cut)


def all_to_all(x: Tensor, mesh: Mesh, *, split_dim: int = 0, concat_dim: int = 0) -> Tensor:
    """Sends slice `i` along `split_dim` to rank `i`; concatenates arrivals along `concat_dim`."""
    x = _operand("all_to_all", x, mesh)
    cut, join = _dim("all_to_all", x, split_dim, mesh.size), _dim("all_to_all", x, concat_dim)
    arrived = _run(CollectiveOp("all_to_all"), x, mesh, cut)
    return arrived if cut == join else torch.cat(arrived.tensor_split(mesh.size, cut), join)


def ppermute(x: Tensor, mesh: Mesh, perm: Iterable[tuple[int, int]]) -> Tensor:
    """Sends `x` along each `(source, destination)` in `perm`. A rank sent nothing gets zeros."""
    x = _operand("ppermute", x, mesh)
    pairs = tuple(sorted((source, to) for source, to in perm))
    for side in zip(*pairs, strict=True):
        if len(set(side)) < len(side) or not set(side) <= set(range(mesh.size)):
            raise FshardError(
                f"{list(pairs)} is not a permutation of {mesh.size} ranks. Give pairs of ranks "
                f"below {mesh.size}, using each at most once as a source and as a destination."
            )
    return _run(CollectiveOp("ppermute", pairs=pairs), x, mesh)


def _run(op: CollectiveOp, x: Tensor, mesh: Mesh, dim: int | None = None) -> Tensor:
    placements = () if dim is None else tuple((axis, dim) for axis, _ in mesh.axes)
    return apply(op, [Layout(mesh, placements, None)], [x])[0]


def _operand(name: str, x: object, mesh: Mesh) -> Tensor:
    if not isinstance(mesh, Mesh):
        raise FshardError(f'{name} takes a mesh, not {mesh!r}. For one axis, pass mesh["shard"].')
    if isinstance(x, bool | int | float):
        dtype = torch.float64 if isinstance(x, float) else None
        return torch.tensor(x, dtype=dtype, device=mesh.device)
    if not isinstance(x, Tensor):
        raise FshardError(
            f"{name} takes a plain tensor, not a {type(x).__name__}. Pass the `.local` of a "
            "Sharded, and use fshard.tree.map for a tree."
        )
    return x.to(mesh.device)


def _dim(name: str, x: Tensor, dim: int, parts: int = 1) -> int:
    if not -x.ndim <= dim < x.ndim:
        raise FshardError(f"{name}: shape {tuple(x.shape)} has no dim {dim}. Name one that it has.")
    if x.shape[dim] % parts:
        raise FshardError(
            f"{name}: dim {dim} of shape {tuple(x.shape)} does not split into {parts} equal "
            f"parts. Pad it to a multiple of {parts}."
        )
    return dim % x.ndim - x.ndim
