"""DiLoCo: islands of ranks train alone for a few steps, then average their weight updates.

The weights are sharded over the submesh "shard", so an island's gradients stay within it. Only the
outer step sends tensors between islands.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fshard
from fshard import optim

Tree = Any  # Nested dicts, lists and tuples of sharded tensors.
AXES = {"island": 2, "shard": 2}
ROUNDS, INNER_STEPS = 4, 5
inner, outer = optim.adamw(0.02), optim.sgd(0.7, momentum=0.9, nesterov=True)


def loss(w: dict[str, Tensor], x: Tensor) -> Tensor:
    return F.mse_loss(torch.tanh(x @ w["hidden"]) @ w["out"], x.sin())


def inner_step(params: Tree, moments: Tree, x: Tensor) -> tuple[Tree, Tree, Tensor]:
    value, grads = fshard.value_and_grad(fshard.fsdp(loss))(params, x)
    return *inner.step(params, grads, moments), value


def outer_step(start: Tree, end: Tree, momentum: Tree, islands: fshard.Mesh) -> Any:
    moved = {name: start[name].local - end[name].local for name in start}
    mean = fshard.pmean(moved, islands)
    grads = {name: fshard.from_local(mean[name], start[name]) for name in start}
    return outer.step(start, grads, momentum)


def problem() -> tuple[dict[str, Tensor], Tensor]:
    torch.manual_seed(0)
    return {"hidden": 0.3 * torch.randn(5, 9), "out": 0.3 * torch.randn(9, 5)}, torch.randn(32, 5)


def train(mesh: fshard.Mesh, jit: Callable[..., Any] = fshard.jit) -> tuple[Tree, list[float]]:
    weights, data = problem()
    shared, x = fshard.shard(weights, mesh["shard"]), data.chunk(mesh.size)[mesh.rank]
    moments, momentum, losses = inner.init(shared), outer.init(shared), []
    alone, together = jit(inner_step), jit(outer_step)
    for _ in range(ROUNDS):
        params = shared
        for _ in range(INNER_STEPS):
            params, moments, value = alone(params, moments, x.to(mesh.device))
            losses.append(value.item())
        shared, momentum = together(shared, params, momentum, mesh["island"])
    return shared, losses


def main(mesh: fshard.Mesh) -> list[float]:
    return train(mesh)[1]


if __name__ == "__main__":
    losses, *_ = fshard.launch(main, axes=AXES)
    print(f"first island's loss {losses[0]:.3f} -> {losses[-1]:.3f}")
