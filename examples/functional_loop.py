"""Trains a small network, written as a pure function of a tree, with every weight sharded."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fshard
from fshard import optim

Tree = Any  # Nested dicts, lists and tuples of sharded tensors.


def loss(layers: list[dict[str, Tensor]], x: Tensor, y: Tensor) -> Tensor:
    for layer in layers[:-1]:
        x = torch.tanh(F.linear(x, layer["weight"], layer["bias"]))
    return F.mse_loss(F.linear(x, layers[-1]["weight"], layers[-1]["bias"]), y)


def main(mesh: fshard.Mesh) -> list[float]:
    torch.manual_seed(0)  # Every rank builds the same weights,
    layers = [
        {"weight": torch.randn(outputs, inputs) / inputs**0.5, "bias": torch.zeros(outputs)}
        for inputs, outputs in [(4, 32), (32, 32), (32, 1)]
    ]
    params = fshard.shard(layers, mesh)
    torch.manual_seed(1 + mesh.rank)  # and then draws its own data.

    optimizer = optim.partition(
        {"matrices": optim.muon(0.05), "rest": optim.adamw(0.01)},
        lambda path, x: "matrices" if x.ndim == 2 else "rest",
    )

    def step(params: Tree, moments: Tree, x: Tensor, y: Tensor) -> tuple[Tree, Tree, Tensor]:
        value, grads = fshard.value_and_grad(fshard.fsdp(loss))(params, x, y)
        return *optimizer.step(params, grads, moments), value

    step = fshard.jit(step, donate=(0, 1))
    moments, losses = optimizer.init(params), []
    for _ in range(40):
        x = torch.randn(64, 4, device=mesh.device)
        params, moments, value = step(params, moments, x, x[:, :1].sin() + x[:, 1:2])
        losses.append(value.item())
    return losses


if __name__ == "__main__":
    losses, _ = fshard.launch(main, ranks=2)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
