"""Differentiable conversions between `Sharded` values and plain tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core.comm_op import Kind
from fshard.core.context import grad_context, is_differentiating, recorder
from fshard.core.layout import Layout, OffloadTarget
from fshard.sharding import pytree
from fshard.sharding.autograd import apply, apply_with_tokens, is_inexact, is_transformed
from fshard.sharding.blocks import LocalAxes, blocks
from fshard.sharding.primitives import (
    CollectiveOp,
    FromLocal,
    Gather,
    Local,
    OffloadedCast,
    Scatter,
)
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import Sharded, dated_like, is_array, local_tensor
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, leaf

Gathered = tuple[list[Tensor], list[Tensor]]
"""Full tensors, and tokens through which backward reaches their reduction."""
Gathering = Callable[[Sequence[Sharded]], Gathered]


def gather_at_once(leaves: Sequence[Sharded]) -> Gathered:
    if is_transformed():
        for x in leaves:
            check_batch_dims(x.local_tensor, x.layout.parent or x.layout)
    return apply_with_tokens(Gather, [x.layout for x in leaves], [x.local_tensor for x in leaves])


def check_batch_dims(x: Tensor, layout: Layout) -> None:
    """Sharded dims count from the end, so taking out a later one would shift them."""
    layout.global_shape(x.shape)  # Raises if vmap took the split dim.
    first = min((dim for _, dim in layout.placements), default=0)
    if any(dim >= first for dim in torch_compat.batch_dims(x)):
        raise FshardError(
            f"vmap maps over a dim of {leaf(layout.path)} that is sharded, or follows one that "
            "is. Map over an earlier dim, or put vmap inside fshard.fsdp."
        )


def gather_leaves(leaves: Sequence[Sharded], how: Gathering = gather_at_once) -> Gathered:
    """Every gather of weights goes through this, so that `accumulate` can get at its gradients."""
    microbatch = grad_context.get().microbatch
    return how(leaves) if microbatch is None else microbatch.gather(leaves, how)


def derived(x: Sharded, shard: Tensor, layout: Layout | None = None) -> Sharded:
    """The same weight as `x`, with a `shard` that has been cast or fetched."""
    if (microbatch := grad_context.get().microbatch) is not None:
        microbatch.note_derived(shard, x.local_tensor)
    return Sharded(shard, layout or x.layout)


def cast_shard(x: Sharded, dtype: torch.dtype) -> Sharded:
    """`x` in `dtype`. If it is offloaded, so are the result and the gradient."""
    shard = x.local_tensor
    planning = recorder.get() is not None or x.layout.mesh.world.abstract
    if x.layout.offload is None or dtype == x.dtype or planning:
        return derived(x, shard.to(dtype))
    (cast,), _ = apply_with_tokens(OffloadedCast(x.dtype, dtype), [x.layout], [shard])
    return derived(x, cast)


def is_sharded(x: object) -> bool:
    return isinstance(x, Sharded)


def gather(tree: Tree, *, local: LocalAxes = ()) -> Tree:
    """All-gathers sharded values, differentiably. Its gradient is `scatter`.

    Args:
        tree: Any tree. Its shards may be offloaded.
        local: The axes to leave ungathered, as for `fsdp`.

    Returns:
        `tree`, with each `Sharded` leaf as a full tensor on the device, or this rank's block of it.

    Example:
        >>> fshard.gather(params)["w"].shape
        torch.Size([4, 4])
    """
    fetched = blocks(pytree.replace(tree, is_sharded, fetch), local)
    return pytree.replace(fetched, is_sharded, lambda xs: gather_leaves(xs)[0])


def scatter(tree: Tree, like: Tree, *, local: LocalAxes = ()) -> Tree:
    """Reduce-scatters full tensors, differentiably.

    Args:
        tree: This rank's full tensors.
        like: A tree of the same structure. Where its leaf is not `Sharded`, that of `tree` is kept.
        local: The axes along which `tree` holds only this rank's blocks, as for `fsdp`. A rank
            counts as zero outside its block, so that this stays the gradient of `gather`. It is
            then no inverse: `scatter` after `gather` divides a leaf by its number of blocks.

    Returns:
        The mean over ranks of each tensor, sharded and offloaded as its leaf in `like`.

    Example:
        >>> fshard.scatter({"w": x}, params)
        {'w': Sharded((4, 4), float32, {'shard': 0})}
    """
    models, structure = pytree.flatten(like)
    leaves = pytree.flatten_like(tree, structure, "scatter's tree", "`like`")
    places = [i for i, model in enumerate(models) if is_sharded(model)]
    layouts = [models[i].layout for i in places]
    targets = [x for x in pytree.leaves(blocks(like, local)) if is_sharded(x)]
    fulls = [_full(leaves[i], x) for i, x in zip(places, targets, strict=True)]
    parts = apply(Scatter, [x.layout for x in targets], fulls)
    for i, x in zip(places, offload_shards(layouts, parts), strict=True):
        leaves[i] = x
    return structure.unflatten(leaves)


def _full(x: object, like: Sharded) -> Tensor:
    name = leaf(like.layout.path)
    if not isinstance(x, Tensor) or x.shape[max(x.ndim - like.ndim, 0) :] != like.shape:
        found = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
        wanted = "this rank's block," if like.layout.parent else "a full tensor"
        raise FshardError(
            f"scatter got {found} for {name}. Pass {wanted} of shape {tuple(like.shape)}."
        )
    if not is_inexact(x):
        raise FshardError(
            f"scatter takes a mean, which {name} of {x.dtype} cannot hold. "
            "Convert it to a floating dtype, or use fshard.shard."
        )
    return x.to(like.layout.mesh.device)


def local_shards(leaves: Sequence[Any]) -> list[Any]:
    """`leaves` with each `Sharded` as its `.local`, sharing one collective in backward."""
    ours = [x for x in leaves if is_sharded(x)]
    parts = iter(apply(Local, [x.layout for x in ours], [x.local_tensor for x in ours]))
    return [next(parts) if is_sharded(x) else x for x in leaves]


def from_local(x: Tensor, like: Sharded) -> Sharded:
    """The inverse of `.local`.

    Args:
        x: This rank's shard. Replicas must pass equal values, which only `jit` checks.
        like: A value with the layout to use.

    Returns:
        The sharded value.

    Example:
        >>> doubled = fshard.from_local(params["w"].local * 2, params["w"])
    """
    if not isinstance(like, Sharded) or not isinstance(x, Tensor):
        raise FshardError(
            f"from_local takes a tensor and a Sharded, not a {type(x).__name__} and a "
            f"{type(like).__name__}. For trees, use fshard.tree.map."
        )
    if _collects_grad(x) and like.layout.shards.size > 1:
        raise FshardError(
            f"from_local got a tensor for {leaf(like.layout.path)} in which backward() would store "
            f"{like.layout.shards.size} times the gradient, summed over ranks and not averaged. "
            "Use fshard.grad. Or mark the shards themselves, with optree.tree_map(lambda x: "
            "x.detach().requires_grad_(), params), and read their `.grad` by optree.tree_map too."
        )
    return with_shard(x, like)


def _collects_grad(x: Tensor) -> bool:
    """Whether the user's own `backward()` would store a gradient in `x`."""
    if is_transformed() or is_differentiating() or not torch.is_grad_enabled():
        return False
    return x.requires_grad and x.is_leaf


def with_shard(x: Tensor, like: Sharded) -> Sharded:
    """`from_local`, except that a tensor that collects a gradient becomes the shard itself."""
    shape = local_tensor(like).shape
    if x.shape[max(x.ndim - len(shape), 0) :] != shape:
        raise FshardError(
            f"This rank's shard of {leaf(like.layout.path)} has shape {tuple(shape)}, not "
            f"{tuple(x.shape)}. Only elementwise work is right on a shard: to reduce, use "
            "fshard.tree.vdot or fshard.psum, and for the full tensor, fshard.fsdp."
        )
    layout = like.layout
    if layout.offload is None and not layout.mesh.world.abstract:
        x = x.to(layout.device)
    parts = [x] if _collects_grad(x) else apply(FromLocal, [layout], [x])
    return offload_shards([layout], parts)[0]


def fetch(leaves: Sequence[Sharded]) -> list[Sharded]:
    """Each leaf on its mesh's device. The adjoint sends gradients back."""
    parts = _transfer("fetch", [x.layout for x in leaves], [x.local_tensor for x in leaves])
    layouts = [x.layout.offloaded_to(None) for x in leaves]
    return list(map(derived, leaves, parts, layouts))


def offload_shards(layouts: Sequence[Layout], parts: Sequence[Tensor]) -> list[Sharded]:
    """The values with these local shards, each offloaded if its layout says so."""
    return list(map(Sharded, _transfer("store", layouts, parts), layouts))


def zeros_like(x: Tensor | Sharded, dtype: torch.dtype | None = None) -> Tensor | Sharded:
    """Zeros with the layout of `x`, offloaded as it is."""
    zeros = torch.zeros_like(local_tensor(x), dtype=dtype)
    return offload_shards([x.layout], [zeros])[0] if isinstance(x, Sharded) else zeros


def relocated(leaves: Sequence[Sharded], targets: Sequence[OffloadTarget | None]) -> list[Sharded]:
    """Each leaf where the matching one of `targets` says; on the device if that is `None`."""
    pairs = list(zip(leaves, targets, strict=True))
    inward = iter(fetch([x for x, target in pairs if target is None]))
    outward = [(x.layout.offloaded_to(to), x.local_tensor) for x, to in pairs if to is not None]
    stores = iter(offload_shards([at for at, _ in outward], [part for _, part in outward]))
    return [dated_like(next(inward if to is None else stores), x) for x, to in pairs]


def _transfer(kind: Kind, layouts: Sequence[Layout], parts: Sequence[Tensor]) -> list[Tensor]:
    # All in one call, since the host waits for a GPU at the end of each.
    away = [i for i, at in enumerate(layouts) if at.offload is not None]
    only_planning = recorder.get() is None and all(layouts[i].mesh.world.abstract for i in away)
    if not away or (only_planning and kind == "store"):
        return list(parts)
    moved = iter(apply(CollectiveOp(kind), [layouts[i] for i in away], [parts[i] for i in away]))
    return [x if at.offload is None else next(moved) for at, x in zip(layouts, parts, strict=True)]


def check_not_mixed(named: Sequence[tuple[str, Any]], who: str) -> None:
    """Raises if some tensors are sharded and some plain, since a plain one differs by rank."""
    kinds = {is_sharded(x): path for path, x in reversed(named) if is_array(x)}
    if len(kinds) == 2:
        raise FshardError(
            f"{who} got a tree in which {leaf(kinds[True])} is Sharded but {leaf(kinds[False])} is "
            "a plain tensor, which may differ between ranks. Shard every leaf (a rule that "
            "returns {} replicates one), or pass the two kinds separately."
        )
