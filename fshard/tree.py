"""Elementwise work and reductions on trees of `Sharded` or plain tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core.mesh import Mesh
from fshard.distributed import host_memory
from fshard.sharding import pytree
from fshard.sharding.autograd import is_traced
from fshard.sharding.collectives import psum
from fshard.sharding.gather import check_not_mixed, is_sharded, local_shards, with_shard
from fshard.sharding.norms import exact_norm
from fshard.sharding.pytree import Tree
from fshard.sharding.shard_mode import on_shards
from fshard.sharding.sharded import Sharded, check_alike, dated_like, is_array, local_tensor
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, leaf

__all__ = ["map", "norm", "vdot"]


def map(fn: Callable[..., Any], tree: Tree, /, *trees: Tree) -> Tree:
    """Applies a function to matching leaves, as if to their full tensors.

    Elementwise work runs on each rank's shards. Any other call of torch gathers its operands first.

    Args:
        fn: A tensor that it returns must keep the leaf's shape. What it draws from torch is
            independent between shards and equal on replicas, however the ranks were seeded.
        tree: Any tree.
        trees: More of its structure. A `Sharded` leaf can be matched with others sharded the same
            way, with scalars and with Python values.

    Returns:
        The results, as a tree laid out like the arguments.

    Example:
        >>> average = fshard.tree.map(lambda old, new: 0.9 * old + 0.1 * new, params, params)
    """
    return _map(fn, tree, trees, trusted=False)


def map_shards(fn: Callable[..., Any], tree: Tree, /, *trees: Tree) -> Tree:
    """`map` for our own functions, which are elementwise and draw nothing, without its checks."""
    return _map(fn, tree, trees, trusted=True)


def _map(fn: Callable[..., Any], tree: Tree, trees: Sequence[Tree], *, trusted: bool) -> Tree:
    first, structure = pytree.flatten(tree)
    columns = [first] + [
        pytree.flatten_like(other, structure, f"Tree {number}", "the first")
        for number, other in enumerate(trees, 2)
    ]

    def one(path: str, row: Sequence[Any], parts: Sequence[Any]) -> Any:
        places = [i for i, x in enumerate(row) if is_sharded(x)]
        if not places:
            return fn(*parts)
        like = row[places[0]]
        for other in row:
            if is_sharded(other) or (isinstance(other, Tensor) and other.ndim):
                check_alike(path, like, other, broadcast=True)
        direct = trusted or like.layout.mesh.size == 1
        result = fn(*parts) if direct else on_shards(fn, parts, places, like.layout)
        host_memory.release(*(row[i].local_tensor for i in places if row[i].layout.offload))
        return pytree.map_leaves(
            lambda x: dated_like(with_shard(x, like), *row) if isinstance(x, Tensor) else x, result
        )

    rows = zip(*columns, strict=True)
    parts = zip(*(local_shards(column) for column in columns), strict=True)
    return structure.unflatten(
        [one(*each) for each in zip(pytree.paths(structure), rows, parts, strict=True)]
    )


def vdot(a: Tree, b: Tree) -> Tensor:
    """The inner product of two trees, over all their shards. Replicas count once.

    Args:
        a, b: Trees that are laid out alike.

    Returns:
        A scalar in float32 or wider, the same on every rank.

    Example:
        >>> fshard.tree.vdot(params, params).item()
        16.0
    """
    lefts, structure = pytree.flatten(a)
    rights = pytree.flatten_like(b, structure, "The second tree", "the first")
    paths = pytree.paths(structure)
    xs = local_shards(_reducible(a))
    ys = xs if a is b else local_shards(rights)
    terms: dict[tuple[Mesh | None, torch.device], Tensor] = {}
    for path, left, right, x, y in zip(paths, lefts, rights, xs, ys, strict=True):
        check_alike(path, left, right)
        term, group = _dot(x, y), None
        if isinstance(left, Sharded):
            host_memory.release(*(z.local_tensor for z in (left, right) if z.layout.offload))
            group = left.layout.shards
        key = group, term.device
        terms[key] = terms[key] + term if key in terms else term
    totals: dict[Mesh | None, Tensor] = {}
    for (group, _), term in terms.items():  # Summed first, since each copy to a GPU blocks.
        term = term if group is None else term.to(group.device)
        totals[group] = totals[group] + term if group in totals else term
    sums = [psum(x, group) if group and group.size > 1 else x for group, x in totals.items()]
    return sum(sums[1:], sums[0]) if sums else torch.zeros(())


def _reducible(tree: Tree) -> list[Any]:
    """The leaves, once they are known to be tensors on one mesh."""
    named = list(pytree.items(tree))
    check_one_mesh(named, "A reduction")
    for path, x in named:
        if not is_array(x):
            raise FshardError(f"Cannot reduce {leaf(path)}, which is {x!r}. Pass only tensors.")
    return [x for _, x in named]


def check_one_mesh(leaves: Sequence[tuple[str, Any]], who: str) -> None:
    """Raises unless the named leaves are all plain, or all spread over the same ranks."""
    check_not_mixed(leaves, who)
    named = {x.layout.mesh: path for path, x in leaves if is_sharded(x)}
    if len({mesh.members for mesh in named}) > 1:
        small, *_, large = sorted(named, key=lambda mesh: mesh.size)
        raise FshardError(
            f"{who} got {leaf(named[small])} on {small} and {leaf(named[large])} on {large}. "
            "Each line of a submesh holds values of its own, so the result would differ by rank, "
            "and clipping by it would drive replicas apart. Shard every leaf over the whole mesh "
            "and use fsdp(f, local=...), or pass the leaves of each mesh separately."
        )


def _dot(x: Tensor, y: Tensor) -> Tensor:
    dtype = torch.promote_types(torch.promote_types(x.dtype, y.dtype), torch.float32)
    left = x.reshape(-1).to(dtype)
    right = left if y is x else y.reshape(-1).to(x.device, dtype)
    with torch_compat.no_autocast():
        return torch.dot(left.conj(), right)


def norm(tree: Tree) -> Tensor:
    """The Euclidean norm of a tree, over all its shards. Replicas count once.

    Args:
        tree: `Sharded` leaves, or plain tensors.

    Returns:
        A scalar in float32 or wider, the same on every rank. Unless it is being differentiated or
        batched, its bits do not depend on the number of ranks.

    Example:
        >>> fshard.tree.norm(params).item()
        4.0
    """
    leaves = _reducible(tree)
    if not is_traced([local_tensor(x) for x in leaves]):
        return exact_norm(leaves, 2)
    square = torch.real(vdot(tree, tree))
    zero = square == 0  # Where the root has no derivative, take zero, as torch's norms do.
    return torch.where(zero, 0, torch.where(zero, 1, square).sqrt())
