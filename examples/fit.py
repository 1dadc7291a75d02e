"""The training loop of the parallelism examples. It is the same whatever axes the mesh has."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import fshard

Tree = Any  # Nested dicts, lists and tuples of sharded tensors.


def fit(loss: Callable[..., Tensor], params: Tree, batch: Tensor, mesh: fshard.Mesh) -> list[float]:
    """The values of `loss(params, batch, mesh)` over 30 steps of AdamW."""
    adamw = fshard.optim.adamw(0.03)

    @fshard.jit
    def step(params: Tree, moments: Tree, batch: Tensor) -> tuple[Tree, Tree, Tensor]:
        value, grads = fshard.value_and_grad(loss)(params, batch, mesh)
        return *adamw.step(params, grads, moments), value

    moments, losses = adamw.init(params), []
    for _ in range(30):
        params, moments, value = step(params, moments, batch)
        losses.append(value.item())
    return losses
