"""MAML: learns sharded weights from which one gradient step fits a new task.

Each rank draws its own task. The inner step happens inside `fsdp`, on full weights, so it stays
private to the rank. The outer gradient goes through that step and is averaged over ranks.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fshard
from fshard import optim

Tree = Any  # Nested dicts, lists and tuples of sharded tensors.
Sample = tuple[Tensor, Tensor]


def loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
    return F.mse_loss(torch.tanh(x @ weights["hidden"]) @ weights["out"], y)


def loss_after_adapting(weights: dict[str, Tensor], support: Sample, query: Sample) -> Tensor:
    grads = torch.func.grad(loss)(weights, *support)
    return loss(fshard.tree.map(lambda w, g: w - 0.1 * g, weights, grads), *query)


def task(device: torch.device) -> tuple[Sample, Sample]:
    """Two samples of one random linear function."""
    slope, x = 1 + 0.5 * torch.randn(3, 1, device=device), torch.randn(2, 16, 3, device=device)
    return (x[0], x[0] @ slope), (x[1], x[1] @ slope)


def main(mesh: fshard.Mesh) -> list[float]:
    torch.manual_seed(0)
    weights = {"hidden": 0.1 * torch.randn(3, 16), "out": 0.1 * torch.randn(16, 1)}
    params, adamw = fshard.shard(weights, mesh), optim.adamw(0.02)

    @fshard.jit
    def step(
        params: Tree, moments: Tree, support: Sample, query: Sample
    ) -> tuple[Tree, Tree, Tensor]:
        value, grads = fshard.value_and_grad(fshard.fsdp(loss_after_adapting))(
            params, support, query
        )
        return *adamw.step(params, grads, moments), value

    torch.manual_seed(1 + mesh.rank)
    moments, losses = adamw.init(params), []
    for _ in range(60):
        params, moments, value = step(params, moments, *task(mesh.device))
        losses.append(value.item())
    return losses


if __name__ == "__main__":
    losses, _ = fshard.launch(main, ranks=2)
    print(f"loss after adapting {losses[0]:.3f} -> {losses[-1]:.3f}")
