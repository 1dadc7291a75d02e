"""Gradient clipping."""

from torch import Tensor

from fshard import tree
from fshard.optim.placement import on_each_device
from fshard.sharding import Tree
from fshard.utils import FshardError


def clip_by_global_norm(grads: Tree, max_norm: float | Tensor) -> tuple[Tree, Tensor]:
    """`clip_grad_norm_`, as a pure function.

    Args:
        grads: A tree of gradients.
        max_norm: The largest norm to leave them with.

    Returns:
        The scaled gradients, and their norm beforehand, the same on every rank.

    Example:
        >>> clipped, norm = fshard.optim.clip_by_global_norm(grads, 1.0)
    """
    if not isinstance(max_norm, Tensor) and not max_norm >= 0:
        raise FshardError(f"max_norm is {max_norm!r}. Pass a number, 0 or more.")
    norm = tree.norm(grads)
    scale = on_each_device((max_norm / (norm + 1e-6)).clamp(max=1))
    return tree.map(lambda g: (g * scale(g.device)).to(g.dtype), grads), norm
