"""Differentiable collectives on plain tensors. Every rank of the job must call them."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor

from fshard.core import Layout, Mesh
from fshard.sharding.autograd import apply_plain, is_inexact
from fshard.sharding.primitives import CollectiveOp
from fshard.utils import FshardError


def psum(x: Tensor, mesh: Mesh) -> Tensor:
    """Sums over ranks, differentiably.

    Args:
        x: A plain tensor or a Python number. Booleans are counted.
        mesh: The ranks to sum over.

    Returns:
        The sum, on every rank.

    Example:
        >>> fshard.psum(1, mesh).item() == mesh.size
        True
    """
    x = _operand("psum", x, mesh)
    return _run(CollectiveOp("all_reduce"), x.long() if x.dtype == torch.bool else x, mesh)


def pmean(x: Tensor, mesh: Mesh) -> Tensor:
    """Averages over ranks, differentiably.

    Args:
        x: A plain tensor or a Python number.
        mesh: The ranks to average over.

    Returns:
        The mean, on every rank.

    Example:
        >>> fshard.pmean(3.0, mesh).item()
        3.0
    """
    x = _operand("pmean", x, mesh)
    if not is_inexact(x):
        return psum(x, mesh) / mesh.size
    return _run(CollectiveOp("all_reduce", mean=True), x, mesh)


def all_gather(x: Tensor, mesh: Mesh, *, dim: int = 0) -> Tensor:
    """Concatenates every rank's tensor, differentiably.

    Args:
        x: A plain tensor of the same shape on every rank. Scalars are stacked.
        mesh: The ranks to gather from.
        dim: The dim to concatenate along.

    Returns:
        The tensors in rank order, on every rank.

    Example:
        >>> fshard.all_gather(mesh.rank, mesh).tolist() == list(range(mesh.size))
        True
    """
    x = torch.atleast_1d(_operand("all_gather", x, mesh))
    return _run(CollectiveOp("all_gather"), x, mesh, _dim("all_gather", x, dim))


def psum_scatter(x: Tensor, mesh: Mesh, *, dim: int = 0) -> Tensor:
    """Sums over ranks and splits the sum among them, differentiably.

    Args:
        x: A plain tensor.
        mesh: The ranks to sum over.
        dim: The dim to split. The ranks must divide its size.

    Returns:
        This rank's slice of the sum.

    Example:
        >>> fshard.psum_scatter(torch.ones(3 * mesh.size), mesh).shape
        torch.Size([3])
    """
    x = _operand("psum_scatter", x, mesh)
    cut = _dim("psum_scatter", x, dim, mesh.size)
    return _run(CollectiveOp("reduce_scatter"), x.long() if x.dtype == torch.bool else x, mesh, cut)


def all_to_all(x: Tensor, mesh: Mesh, *, split_dim: int = 0, concat_dim: int = 0) -> Tensor:
    """Sends slice `i` of a tensor to rank `i`, differentiably.

    Args:
        x: A plain tensor.
        mesh: The ranks to exchange among.
        split_dim: The dim to slice. The ranks must divide its size.
        concat_dim: The dim to concatenate along.

    Returns:
        The slices that arrive, in rank order.

    Example:
        >>> len(fshard.all_to_all(torch.ones(mesh.size, 3), mesh, concat_dim=1))
        1
    """
    x = _operand("all_to_all", x, mesh)
    cut, join = _dim("all_to_all", x, split_dim, mesh.size), _dim("all_to_all", x, concat_dim)
    arrived = _run(CollectiveOp("all_to_all"), x, mesh, cut)
    return arrived if cut == join else torch.cat(arrived.tensor_split(mesh.size, cut), join)


def ppermute(x: Tensor, mesh: Mesh, perm: Iterable[tuple[int, int]]) -> Tensor:
    """Sends a tensor from rank to rank, differentiably.

    Args:
        x: A plain tensor of the same shape on every rank.
        mesh: The ranks that take part.
        perm: Pairs of source and destination. A rank is each at most once.

    Returns:
        What this rank was sent, or zeros if it was sent nothing.

    Example:
        >>> ring = [(i, (i + 1) % mesh.size) for i in range(mesh.size)]
        >>> previous = fshard.ppermute(x, mesh, ring)
    """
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
    return apply_plain(op, Layout(mesh, placements, None), x)


def _operand(name: str, x: object, mesh: Mesh) -> Tensor:
    if not isinstance(mesh, Mesh):
        raise FshardError(f'{name} takes a mesh, not {mesh!r}. For one axis, pass mesh["shard"].')
    if isinstance(x, bool | int | float):
        dtype = torch.float64 if isinstance(x, float) else None
        return torch.tensor(x, dtype=dtype, device=mesh.device)
    if isinstance(x, torch.SymInt | torch.SymFloat):  # A dynamic size.
        dtype = torch.int64 if isinstance(x, torch.SymInt) else torch.float64
        return torch.full((), cast(float, x), dtype=dtype, device=mesh.device)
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
