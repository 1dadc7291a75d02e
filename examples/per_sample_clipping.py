"""Clips each sample's gradient before averaging, as DP-SGD does before it adds noise.

Samples belong to one rank, so the per-sample work goes inside `fsdp`, on full weights. `scatter`
then takes the mean over ranks and shards it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fshard
from fshard import optim

Tree = Any  # Nested dicts, lists and tuples of sharded tensors.

MAX_NORM = 0.5


def loss(weights: dict[str, Tensor], x: Tensor, label: Tensor) -> Tensor:
    return F.cross_entropy(torch.tanh(x @ weights["hidden"]) @ weights["out"], label)


def clipped_mean(weights: dict[str, Tensor], xs: Tensor, labels: Tensor) -> dict[str, Tensor]:
    def one(x: Tensor, label: Tensor) -> dict[str, Tensor]:
        grads = torch.func.grad(loss)(weights, x, label)
        return optim.clip_by_global_norm(grads, MAX_NORM)[0]

    return fshard.tree.map(lambda g: g.mean(0), torch.func.vmap(one)(xs, labels))


@fshard.jit
def clipped_gradient(params: Tree, xs: Tensor, labels: Tensor) -> Tree:
    return fshard.scatter(fshard.fsdp(clipped_mean)(params, xs, labels), params)


def problem() -> tuple[dict[str, Tensor], Tensor, Tensor]:
    torch.manual_seed(0)
    weights = {"hidden": 0.3 * torch.randn(5, 7), "out": 0.3 * torch.randn(7, 3)}
    xs = torch.randn(24, 5)
    return weights, xs, xs[:, :3].argmax(1)


def main(mesh: fshard.Mesh) -> dict[str, Tensor]:
    weights, *data = problem()
    xs, labels = (x.chunk(mesh.size)[mesh.rank].to(mesh.device) for x in data)
    return fshard.gather(clipped_gradient(fshard.shard(weights, mesh), xs, labels))


if __name__ == "__main__":
    gradient, _ = fshard.launch(main, ranks=2)
    print(f"the mean of the clipped gradients has norm {fshard.tree.norm(gradient):.4f}")
