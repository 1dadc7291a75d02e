"""Stores and gathers frozen matrices as int8, with a scale for each row, and trains another.

`decode` is a plain function. fshard runs it again in backward, so no rank keeps the float matrix.
"""

from typing import Any

import torch
from torch import Tensor

import fshard

Tree = Any  # Nested dicts, lists and tuples of sharded tensors.


def encode(w: Tensor) -> Tree:
    scales = w.abs().amax(dim=1, keepdim=True) / 127
    return {"codes": (w / scales).round().to(torch.int8), "scales": scales}


def decode(w: Tree) -> Tensor:
    return w["codes"] * w["scales"]


def loss(first: Tensor, frozen: Tree, x: Tensor) -> Tensor:
    y = x @ first
    for w in frozen:
        y = y + (y @ decode(w).T).tanh()
    return (y - x).square().mean()


def main(mesh: fshard.Mesh) -> list[float]:
    torch.manual_seed(0)
    frozen = [encode(torch.randn(64, 64) / 16) for _ in range(4)]
    first, frozen = fshard.shard((torch.eye(64), frozen), mesh)
    adamw = fshard.optim.adamw(0.02)

    def step(first: Tree, moments: Tree, frozen: Tree, x: Tensor) -> tuple[Tree, Tree, Tensor]:
        value, grad = fshard.value_and_grad(fshard.fsdp(loss))(first, frozen, x)
        return *adamw.step(first, grad, moments), value

    step = fshard.jit(step, donate=(0, 1))
    moments, losses = adamw.init(first), []
    torch.manual_seed(1 + mesh.rank)
    for _ in range(30):
        first, moments, value = step(first, moments, frozen, torch.randn(64, 64).to(mesh.device))
        losses.append(value.item())
    return losses


if __name__ == "__main__":
    losses, _ = fshard.launch(main, ranks=2)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
