"""Differentiable passages between `Sharded` values and plain tensors."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fshard.core.layout import Layout, OffloadTarget
from fshard.sharding import pytree
from fshard.sharding.autograd import apply, apply_with_tokens, is_inexact, is_transformed
from fshard.sharding.primitives import CollectiveOp, FromLocal, Gather, Local, Scatter
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import Sharded, is_array, local_tensor
from fshard.utils.errors import FshardError, leaf

before_use: ContextVar[Callable[[Tensor], Tensor] | None] = ContextVar(
    "fshard.before_use", default=None
)
"""Applied to each gathered tensor, so that its adjoint sees gradients before they are reduced."""


def is_sharded(x: object) -> bool:
    return isinstance(x, Sharded)


def gather(tree: Tree) -> Tree:
    """`tree` with each `Sharded` leaf as a full tensor on the device. Its adjoint is `scatter`."""
    return pytree.replace(tree, is_sharded, lambda leaves: gather_leaves(fetch(leaves))[0])


def gather_leaves(leaves: Sequence[Sharded]) -> tuple[list[Tensor], list[Tensor]]:
    """The full tensors, and tokens through which backward reaches their reduction."""
    taps = [x.tap for x in leaves]
    if is_transformed():
        taps = [None] * len(leaves)
        for x in leaves:
            x.layout.global_shape(x.local_tensor.shape)  # Raises if vmap has taken the split dim.
    parts = [
        x.local_tensor if t is None else x.local_tensor.detach()
        for x, t in zip(leaves, taps, strict=True)
    ]
    fulls, tokens = apply_with_tokens(Gather, [x.layout for x in leaves], parts)
    fulls = [x if t is None else _Tap.apply(x, t) for x, t in zip(fulls, taps, strict=True)]
    adapt = before_use.get()
    return fulls if adapt is None else list(map(adapt, fulls)), tokens


class _Tap(torch.autograd.Function):
    """`full`, with its gradient sent to `tap`."""

    @staticmethod
    def forward(ctx: Any, full: Tensor, tap: Tensor) -> Tensor:
        return full.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor]:
        return None, cotangent


def scatter(tree: Tree, like: Tree) -> Tree:
    """The mean over ranks of each full tensor in `tree`, laid out as its leaf in `like`.

    Where the leaf of `like` is not `Sharded`, that of `tree` is returned as it is.
    """
    models, structure = pytree.flatten(like)
    leaves = pytree.flatten_like(tree, structure, "scatter's tree", "`like`")
    places = [i for i, model in enumerate(models) if is_sharded(model)]
    layouts = [models[i].layout for i in places]
    fulls = [_full(leaves[i], models[i]) for i in places]
    parts = apply(Scatter, layouts, fulls)
    for i, x in zip(places, offload_shards(layouts, parts), strict=True):
        leaves[i] = x
    return structure.unflatten(leaves)


def _full(x: object, like: Sharded) -> Tensor:
    name = leaf(like.layout.path)
    if not isinstance(x, Tensor) or x.shape[max(x.ndim - like.ndim, 0) :] != like.shape:
        found = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
        raise FshardError(
            f"scatter got {found} for {name}. Pass a full tensor of shape {tuple(like.shape)}."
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
    """The inverse of `.local`: the value laid out as `like` of which this rank's shard is `x`.

    Replicas must pass equal values. That is not checked, since it would take communication.
    """
    if not isinstance(like, Sharded) or not isinstance(x, Tensor):
        raise FshardError(
            f"from_local takes a tensor and a Sharded, not a {type(x).__name__} and a "
            f"{type(like).__name__}. For trees, use fshard.tree.map."
        )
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
    return offload_shards([layout], apply(FromLocal, [layout], [x]))[0]


def fetch(leaves: Sequence[Sharded]) -> list[Sharded]:
    """Each leaf on its mesh's device. The adjoint sends gradients back to where it came from."""
    parts = _transfer("fetch", [x.layout for x in leaves], [x.local_tensor for x in leaves])
    return [
        Sharded(p, x.layout.offloaded_to(None), x.tap) for x, p in zip(leaves, parts, strict=True)
    ]


def offload_shards(layouts: Sequence[Layout], parts: Sequence[Tensor]) -> list[Sharded]:
    """The values with these local shards, each offloaded if its layout says so."""
    return list(map(Sharded, _transfer("store", layouts, parts), layouts))


def relocated(leaves: Sequence[Sharded], targets: Sequence[OffloadTarget | None]) -> list[Sharded]:
    """Each leaf where the matching one of `targets` says; on the device if that is `None`."""
    pairs = list(zip(leaves, targets, strict=True))
    inward = iter(fetch([x for x, target in pairs if target is None]))
    outward = [
        (x.layout.offloaded_to(target), x.local_tensor) for x, target in pairs if target is not None
    ]
    stores = iter(offload_shards([at for at, _ in outward], [part for _, part in outward]))
    return [next(inward if target is None else stores) for target in targets]


def _transfer(kind: Any, layouts: Sequence[Layout], parts: Sequence[Tensor]) -> list[Tensor]:
    # All in one call, since the host waits for a GPU at the end of each.
    places = [i for i, at in enumerate(layouts) if at.offload is not None]
    if not places:
        return list(parts)
    moved = iter(
        apply(CollectiveOp(kind), [layouts[i] for i in places], [parts[i] for i in places])
    )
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
