"""Differentiable collectives on plain tensors, or trees of them. Every rank must call them.

Outside differentiation, the leaves of one dtype travel together.
"""

from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor

from fshard.core.context import recorder
from fshard.core.mesh import Mesh
from fshard.sharding import pytree
from fshard.sharding.autograd import is_inexact, is_traced
from fshard.sharding.marks import mark
from fshard.sharding.operands import T, check_mesh, operands
from fshard.sharding.primitives import CollectiveOp
from fshard.sharding.sharded import is_array, local_tensor, with_local
from fshard.utils.errors import FshardError


def psum(x: T, mesh: Mesh) -> T:
    """Sums over ranks, differentiably.

    Args:
        x: A plain tensor, a Python number, or a tree of those. Booleans are counted.
        mesh: The ranks to sum over.

    Returns:
        The sum, on every rank.

    Example:
        >>> fshard.psum(1, mesh).item() == mesh.size
        True
    """
    tree, xs = operands("psum", x, mesh)
    return tree.unflatten(tree.run(CollectiveOp("all_reduce"), list(map(_countable, xs))))


def pmean(x: T, mesh: Mesh) -> T:
    """Averages over ranks, differentiably.

    Args:
        x: A plain tensor, a Python number, or a tree of those.
        mesh: The ranks to average over.

    Returns:
        The mean, on every rank.

    Example:
        >>> fshard.pmean(3.0, mesh).item()
        3.0
    """
    tree, xs = operands("pmean", x, mesh)
    ops = [CollectiveOp("all_reduce", mean=is_inexact(x)) for x in xs]
    ys = tree.run(ops, list(map(_countable, xs)))
    return tree.unflatten([y if is_inexact(y) else y / mesh.size for y in ys])


def pmax(x: T, mesh: Mesh) -> T:
    """Takes the elementwise maximum over ranks, differentiably. A NaN on any rank gives NaN.

    Ranks that tie share the gradient. To differentiate takes two more all-reduces, so detach an
    operand whose gradient cancels, such as the shift of a softmax.

    Args:
        x: A plain tensor, a Python number, or a tree of those.
        mesh: The ranks to compare.

    Returns:
        The maximum, on every rank.

    Example:
        >>> fshard.pmax(mesh.rank, mesh).item() == mesh.size - 1
        True
    """
    tree, xs = operands("pmax", x, mesh)
    if dtypes := [x.dtype for x in xs if x.is_complex() or x.dtype == torch.uint64]:
        raise FshardError(f"pmax cannot order {dtypes[0]}. Convert it to a real or signed dtype.")
    tops = tree.run(CollectiveOp("all_reduce", maximum=True), [x.detach() for x in xs])

    def attached(x: Tensor, top: Tensor) -> Tensor:
        """`top`, plus a zero with the derivative of the ranks that hold it."""
        if not x.is_floating_point() or not is_traced([x]):
            return top
        holds = (x == top) & x.isfinite()
        terms = torch.stack([torch.where(holds, x - x.detach(), 0), holds.to(x.dtype)])
        zero, ties = psum(terms, mesh).unbind()
        return top + zero / ties.detach().clamp(min=1)

    return tree.unflatten(list(map(attached, xs, tops)))


def all_gather(x: T, mesh: Mesh, *, dim: int = 0) -> T:
    """Concatenates every rank's tensor, differentiably.

    Args:
        x: A plain tensor of the same shape on every rank, or a tree of those. Scalars are stacked.
        mesh: The ranks to gather from.
        dim: The dim to concatenate along.

    Returns:
        The tensors in rank order, on every rank.

    Example:
        >>> fshard.all_gather(mesh.rank, mesh).tolist() == list(range(mesh.size))
        True
    """
    tree, xs = operands("all_gather", x, mesh)
    xs = [torch.atleast_1d(x) for x in xs]
    dims = [_dim("all_gather", x, dim) for x in xs]
    return tree.unflatten(tree.run(CollectiveOp("all_gather"), xs, dims))


def psum_scatter(x: T, mesh: Mesh, *, dim: int = 0) -> T:
    """Sums over ranks and splits the sum among them, differentiably.

    Args:
        x: A plain tensor, or a tree of those.
        mesh: The ranks to sum over.
        dim: The dim to split. The ranks must divide its size.

    Returns:
        This rank's slice of the sum.

    Example:
        >>> fshard.psum_scatter(torch.ones(3 * mesh.size), mesh).shape
        torch.Size([3])
    """
    tree, xs = operands("psum_scatter", x, mesh)
    cuts = [_dim("psum_scatter", x, dim, mesh.size) for x in xs]
    return tree.unflatten(tree.run(CollectiveOp("reduce_scatter"), list(map(_countable, xs)), cuts))


def all_to_all(x: T, mesh: Mesh, *, split_dim: int = 0, concat_dim: int = 0) -> T:
    """Sends slice `i` of a tensor to rank `i`, differentiably.

    Args:
        x: A plain tensor, or a tree of those.
        mesh: The ranks to exchange among.
        split_dim: The dim to slice. The ranks must divide its size.
        concat_dim: The dim to concatenate along.

    Returns:
        The slices that arrive, in rank order.

    Example:
        >>> len(fshard.all_to_all(torch.ones(mesh.size, 3), mesh, concat_dim=1))
        1
    """
    tree, xs = operands("all_to_all", x, mesh)
    cuts = [_dim("all_to_all", x, split_dim, mesh.size) for x in xs]
    joins = [_dim("all_to_all", x, concat_dim) for x in xs]

    def joined(arrived: Tensor, cut: int, join: int) -> Tensor:
        return arrived if cut == join else torch.cat(arrived.tensor_split(mesh.size, cut), join)

    return tree.unflatten(map(joined, tree.run(CollectiveOp("all_to_all"), xs, cuts), cuts, joins))


def ppermute(x: T, mesh: Mesh, perm: Iterable[tuple[int, int]]) -> T:
    """Sends a tensor from rank to rank, differentiably.

    Args:
        x: A plain tensor of the same shape on every rank, or a tree of those.
        mesh: The ranks that take part.
        perm: Pairs of source and destination. A rank is each at most once.

    Returns:
        What this rank was sent, or zeros if it was sent nothing.

    Example:
        >>> ring = [(i, (i + 1) % mesh.size) for i in range(mesh.size)]
        >>> previous = fshard.ppermute(x, mesh, ring)
    """
    tree, xs = operands("ppermute", x, mesh)
    pairs = tuple(sorted((source, to) for source, to in perm))
    for side in zip(*pairs, strict=True):
        if len(set(side)) < len(side) or not set(side) <= set(range(mesh.size)):
            raise FshardError(
                f"{list(pairs)} is not a permutation of {mesh.size} ranks. Give pairs of ranks "
                f"below {mesh.size}, using each at most once as a source and as a destination."
            )
    return tree.unflatten(tree.run(CollectiveOp("ppermute", pairs=pairs), xs))


def varying(x: T, mesh: Mesh) -> T:
    """States that a value is meant to differ between the ranks of a mesh.

    `jit` then refuses nothing along those axes about this value, or about what is computed from it
    up to the next collective over them. Call it inside the function that `jit` records.

    Args:
        x: A tensor, a `Sharded` or any tree.
        mesh: The axes along which it may differ, such as `mesh["tp"]`.

    Returns:
        The same values, with the same gradients. Nothing is sent or copied.

    Example:
        >>> torch.equal(fshard.varying(x, mesh), x)
        True
    """
    check_mesh("varying", mesh)
    if recorder.get() is None:
        return x

    def marked(part: Any) -> Any:
        view = local_tensor(part).view_as(local_tensor(part))  # Other uses are still checked.
        mark("varying", mesh, view)
        return with_local(part, view)

    return cast(T, pytree.replace(x, is_array, lambda parts: map(marked, parts)))


def _countable(x: Tensor) -> Tensor:
    return x.long() if x.dtype == torch.bool else x


def _dim(name: str, x: Tensor, dim: int, parts: int = 1) -> int:
    if not -x.ndim <= dim < x.ndim:
        raise FshardError(f"{name}: shape {tuple(x.shape)} has no dim {dim}. Name one that it has.")
    if x.shape[dim] % parts:
        raise FshardError(
            f"{name}: dim {dim} of shape {tuple(x.shape)} does not split into {parts} equal "
            f"parts. Pad it to a multiple of {parts}."
        )
    return dim % x.ndim - x.ndim
