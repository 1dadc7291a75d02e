"""Dynamic loss scaling for float16, as a pure function of its own state."""

import math

import torch
from torch import Tensor

from fshard import tree
from fshard.optim.base import Optimizer, OptimizerState
from fshard.optim.clip import clip_by_global_norm
from fshard.optim.kernels import on_each_device
from fshard.sharding.pytree import Tree
from fshard.utils.errors import FshardError


def loss_scaled(
    optimizer: Optimizer,
    *,
    init_scale: float = 2.0**16,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    growth_interval: int = 2000,
    max_norm: float | None = None,
) -> Optimizer:
    """Dynamic loss scaling, for the gradients of a loss multiplied by `moments["scale"]`.

    A step divides them by the scale. If any rank's are not finite, all ranks keep their parameters
    and moments, count the step in `moments["skipped"]` and lower the scale.

    Args:
        optimizer: What makes the update.
        init_scale, growth_factor, backoff_factor, growth_interval: As in `torch.amp.GradScaler`.
        max_norm: If given, the unscaled gradients are clipped to it.

    Returns:
        An optimizer.

    Example:
        >>> fshard.optim.loss_scaled(fshard.optim.adamw()).init(params)["scale"].item()
        65536.0
    """
    if not (init_scale > 0 and growth_factor >= 1 and 0 < backoff_factor <= 1 <= growth_interval):
        raise FshardError(
            "Loss scaling needs init_scale > 0, growth_factor >= 1, 0 < backoff_factor <= 1 and "
            "growth_interval >= 1."
        )

    def adjusted(moments: OptimizerState, finite: Tensor) -> dict[str, Tensor]:
        streak = torch.where(finite, moments["streak"] + 1, 0)
        due = streak >= growth_interval
        grown = moments["scale"] * growth_factor
        kept = torch.where(due & grown.isfinite(), grown, moments["scale"])
        return {
            "scale": torch.where(finite, kept, moments["scale"] * backoff_factor),
            "streak": torch.where(due, 0, streak),
            "skipped": moments["skipped"] + ~finite,
        }

    def init(params: Tree) -> OptimizerState:
        inner = optimizer.init(params)
        device = inner["step"].device
        return {
            "inner": inner,
            "scale": torch.full((), init_scale, dtype=torch.float32, device=device),
            "streak": torch.zeros((), dtype=torch.int64, device=device),
            "skipped": torch.zeros((), dtype=torch.int64, device=device),
        }

    def step(params: Tree, grads: Tree, moments: OptimizerState) -> tuple[Tree, OptimizerState]:
        scale = on_each_device(moments["scale"])
        grads = tree.map_shards(lambda g: (g / scale(g.device)).to(g.dtype), grads)
        grads, norm = clip_by_global_norm(grads, math.inf if max_norm is None else max_norm)
        finite = on_each_device(norm.isfinite())
        old = params, moments["inner"]
        new = optimizer.step(params, grads, moments["inner"])
        params, inner = tree.map_shards(lambda a, b: torch.where(finite(a.device), a, b), new, old)
        return params, {"inner": inner, **adjusted(moments, finite(moments["scale"].device))}

    return Optimizer(init, step)
