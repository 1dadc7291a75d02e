"""Elementwise work and reductions on trees of `Sharded` or plain tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core import Mesh
from fshard.distributed import host_memory
from fshard.sharding import Sharded, Tree, adjoints, check_alike, is_array, psum, pytree
from fshard.sharding.gather import check_not_mixed, from_local, is_sharded, local_shards
from fshard.sharding.sharded import dated_like
from fshard.utils import FshardError, dispatch, leaf, torch_compat, warn

__all__ = ["map", "norm", "vdot"]


def map(fn: Callable[..., Any], tree: Tree, /, *trees: Tree) -> Tree:
    """Applies an elementwise function to matching leaves.

    Args:
        fn: It gets the local shard of a `Sharded` leaf. If it draws random numbers, all replicas
            get the first one's result.
        tree: Any tree.
        trees: More of its structure. A `Sharded` leaf can be matched with others sharded the same
            way, with scalars and with Python values.

    Returns:
        The results, as a tree laid out like the arguments.

    Example:
        >>> average = fshard.tree.map(lambda old, new: 0.9 * old + 0.1 * new, params, params)
    """
    first, structure = pytree.flatten(tree)
    columns = [first] + [
        pytree.flatten_like(other, structure, f"Tree {number}", "the first")
        for number, other in enumerate(trees, 2)
    ]
    rows = zip(*columns, strict=True)
    parts = zip(*(local_shards(column) for column in columns), strict=True)
    return structure.unflatten(
        [_map_one(fn, *one) for one in zip(pytree.paths(structure), rows, parts, strict=True)]
    )


def _map_one(fn: Callable[..., Any], path: str, row: Sequence[Any], parts: Sequence[Any]) -> Any:
    like = next((x for x in row if isinstance(x, Sharded)), None)
    if like is None:
        return fn(*parts)
    for other in row:
        if is_sharded(other) or (isinstance(other, Tensor) and other.ndim):
            check_alike(path, like, other, broadcast=True)
    replicas = like.layout.replicas
    result, drew, mixing = _watched(fn, parts, like)
    host_memory.release(*(x.local_tensor for x in row if is_sharded(x) and x.layout.offload))

    def wrap(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        made = from_local(_first_replica(x, replicas) if drew else x, like)
        if mixing:
            warn(
                f"The function given to tree.map runs {mixing} across a sharded dim, and so sees "
                "only this rank's shard. Use fshard.tree.norm or vdot, psum the result, or work "
                "on full tensors with fshard.fsdp."
            )
        return dated_like(made, *row)

    return pytree.map_leaves(wrap, result)


def _watched(
    fn: Callable[..., Any], parts: Sequence[Any], like: Sharded
) -> tuple[Any, bool, str | None]:
    """`fn(*parts)`, whether it drew, and any operator that took a shard for the full tensor."""
    if like.layout.mesh.size == 1:
        return fn(*parts), False, None
    draws, mixing = [], []
    split = {dim for _, dim in like.layout.placements} if like.layout.shards.size > 1 else set()

    def note(op: Any, args: Any, kwargs: Any) -> Any:
        draws.append(dispatch.is_random(op))
        if split and (along := dispatch.mixed_dims(op, args, kwargs)):
            in_shape = args[0].ndim >= like.ndim
            if split & along if in_shape else len(along) == args[0].ndim:
                mixing.append(op.__name__.partition(".")[0].lstrip("_"))
        return op(*args, **kwargs)

    with dispatch.intercept(note), adjoints.watching() as collectives:
        result = fn(*parts)
    return result, any(draws), None if collectives else next(iter(mixing), None)


def _first_replica(x: Tensor, replicas: Mesh) -> Tensor:
    is_first = torch.full((), replicas.rank == 0, device=x.device)
    return psum(torch.where(is_first, x, torch.zeros_like(x)), replicas).to(x.device, x.dtype)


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
    check_not_mixed(list(zip(paths, lefts, strict=True)), "A reduction")
    _warn_of_submeshes(paths, lefts)
    xs = local_shards(lefts)
    ys = xs if a is b else local_shards(rights)
    terms: dict[tuple[Mesh | None, torch.device], Tensor] = {}
    for path, left, right, x, y in zip(paths, lefts, rights, xs, ys, strict=True):
        if not is_array(left):
            raise FshardError(f"Cannot reduce {leaf(path)}, which is {left!r}. Pass only tensors.")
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


def _warn_of_submeshes(paths: Sequence[str], leaves: Sequence[Any]) -> None:
    named = {x.layout.mesh: path for path, x in zip(paths, leaves, strict=True) if is_sharded(x)}
    if len({mesh.members for mesh in named}) > 1:
        small, *_, large = sorted(named, key=lambda mesh: mesh.size)
        warn(
            f"A reduction got {leaf(named[small])} on {small} and {leaf(named[large])} on {large}. "
            "Each line of a submesh holds values of its own, so the result can differ by rank, and "
            "clipping by it would drive replicas apart. Shard every leaf over the whole mesh, and "
            "use fsdp(f, local=...)."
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
        A scalar in float32 or wider, the same on every rank.

    Example:
        >>> fshard.tree.norm(params).item()
        4.0
    """
    square = torch.real(vdot(tree, tree))
    zero = square == 0  # Where the root has no derivative, take zero, as torch's norms do.
    return torch.where(zero, 0, torch.where(zero, 1, square).sqrt())
