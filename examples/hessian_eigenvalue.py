"""Finds the Hessian's eigenvalue of largest magnitude, by power iteration on sharded vectors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fshard
from fshard import tree

Tree = Any  # Nested dicts, lists and tuples of sharded tensors.


def loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
    return F.mse_loss(torch.tanh(x @ weights["hidden"]) @ weights["out"], y)


@fshard.jit
def iterate(params: Tree, vector: Tree, x: Tensor, y: Tensor) -> tuple[Tree, Tensor]:
    """Normalises `vector`, and returns its product with the Hessian and its Rayleigh quotient."""
    norm = tree.norm(vector)
    vector = tree.map(lambda v: v / norm, vector)
    _, product = torch.func.jvp(
        lambda params: torch.func.grad(fshard.fsdp(loss))(params, x, y), (params,), (vector,)
    )
    return product, tree.vdot(vector, product)


def problem() -> tuple[dict[str, Tensor], Tensor, Tensor]:
    torch.manual_seed(0)
    weights = {"hidden": torch.randn(5, 7), "out": torch.randn(7, 1)}
    return weights, torch.randn(24, 5), torch.randn(24, 1)


def main(mesh: fshard.Mesh) -> float:
    weights, *data = problem()
    x, y = (part.chunk(mesh.size)[mesh.rank].to(mesh.device) for part in data)
    params = fshard.shard(weights, mesh)
    vector = fshard.shard(tree.map(torch.randn_like, weights), mesh)
    for _ in range(50):
        vector, eigenvalue = iterate(params, vector, x, y)
    return eigenvalue.item()


if __name__ == "__main__":
    print(f"largest eigenvalue {fshard.launch(main, ranks=2)[0]:.4f}")
