"""Gradient clipping."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from fshard import tree
from fshard.core.mesh import Mesh
from fshard.distributed import host_memory
from fshard.optim.kernels import on_each_device
from fshard.optim.narrow_state import widened
from fshard.sharding import pytree
from fshard.sharding.autograd import is_traced
from fshard.sharding.collectives import all_gather
from fshard.sharding.gather import local_shards
from fshard.sharding.norms import exact_norm
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import Sharded, local_tensor
from fshard.transforms.grad import differentiable_leaves
from fshard.utils.errors import FshardError


def clip_by_global_norm(
    grads: Tree, max_norm: float | Tensor, *, norm_type: float = 2.0
) -> tuple[Tree, Tensor]:
    """`clip_grad_norm_`, as a pure function.

    Args:
        grads: A tree of gradients.
        max_norm: The largest norm to leave them with.
        norm_type: The order of the norm, above 0. `math.inf` takes the largest magnitude.

    Returns:
        The scaled gradients, and their norm beforehand, the same on every rank.

    Example:
        >>> clipped, norm = fshard.optim.clip_by_global_norm(grads, 1.0)
    """
    if not isinstance(max_norm, Tensor) and not max_norm >= 0:
        raise FshardError(f"max_norm is {max_norm!r}. Pass a number, 0 or more.")
    if not isinstance(norm_type, int | float) or not norm_type > 0:
        raise FshardError(f"norm_type is {norm_type!r}. Pass a number above 0, or math.inf.")
    norm = tree.norm(grads) if norm_type == 2 else _norm(grads, norm_type)
    scale = on_each_device((max_norm / (norm + 1e-6)).clamp(max=1))
    return tree.map_shards(lambda g: (g * scale(g.device)).to(g.dtype), grads), norm


def _norm(grads: Tree, order: float) -> Tensor:
    leaves = differentiable_leaves(grads)[0]
    tree.check_one_mesh(list(pytree.items(grads)), "Clipping")
    traced = is_traced(list(map(local_tensor, leaves)))
    return _differentiable_norm(leaves, order) if traced else exact_norm(leaves, order)


def _differentiable_norm(leaves: Sequence[Tensor | Sharded], order: float) -> Tensor:
    """The norm of a whole is that of its parts' norms: of leaves, then devices, then ranks."""

    def norm_of(parts: list[Tensor]) -> Tensor:
        joined: Tensor = torch.linalg.vector_norm(torch.stack(parts), order)
        return joined

    norms: dict[tuple[Mesh | None, torch.device], list[Tensor]] = defaultdict(list)
    for leaf, x in zip(leaves, map(widened, local_shards(leaves)), strict=True):
        # An empty shard has no largest element, but backward must reach it as on other ranks.
        norm = torch.linalg.vector_norm(x, order if x.numel() else 1)
        norms[leaf.layout.shards if isinstance(leaf, Sharded) else None, x.device].append(norm)
        if isinstance(leaf, Sharded) and leaf.layout.offload:
            host_memory.release(leaf.local_tensor)
    totals: list[Tensor] = []
    for (group, _), parts in norms.items():
        total = norm_of(parts) if group is None else norm_of(parts).to(group.device)
        if group is not None and group.size > 1:
            total = torch.linalg.vector_norm(all_gather(total[None], group), order)
        totals.append(total)
    return norm_of(totals) if totals else torch.zeros(())
