"""A two-stage pipeline in the order of GPipe, with each stage sharded over two ranks.

The stages' weights are stacked and split over "pp". Under `jit`, all ranks must use their weights
in the same order. So every stage computes at every tick, and `torch.where` discards the results
of the pipeline's bubbles. Autograd derives the backward pass.
"""

import torch
from fit import Tree, fit
from torch import Tensor

import fshard

AXES = {"pp": 2, "shard": 2}
WIDTH, HIDDEN, MICROBATCHES = 6, 10, 3


def rule(path: str, x: Tensor) -> dict[str, int]:
    return {"pp": 0, "shard": 1}


def stage(w: dict[str, Tensor], x: Tensor) -> Tensor:
    return x + torch.tanh(x @ w["up"][0]) @ w["down"][0]


def pipeline(w: dict[str, Tensor], x: Tensor, pp: fshard.Mesh) -> Tensor:
    first, last = (torch.full((), pp.rank == at, device=x.device) for at in (0, pp.size - 1))
    onward = [(rank, rank + 1) for rank in range(pp.size - 1)]
    inputs, outputs = x.chunk(MICROBATCHES), list[Tensor]()
    for tick in range(MICROBATCHES + pp.size - 1):
        fresh = inputs[min(tick, MICROBATCHES - 1)]
        arrived = fshard.ppermute(outputs[-1], pp, onward) if tick else fresh
        outputs.append(stage(w, torch.where(first, fresh, arrived)))
    error = (torch.cat(outputs[pp.size - 1 :]) - x.sin()).square().mean()
    # fshard averages the loss over all ranks, so every stage must return the last stage's loss.
    return fshard.psum(torch.where(last, error, 0), pp)


def loss(params: Tree, x: Tensor, mesh: fshard.Mesh) -> Tensor:
    return fshard.fsdp(pipeline, local="pp")(params, x, mesh["pp"])


def problem() -> tuple[dict[str, Tensor], Tensor]:
    torch.manual_seed(0)
    shapes = {"up": (AXES["pp"], WIDTH, HIDDEN), "down": (AXES["pp"], HIDDEN, WIDTH)}
    weights = {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}
    return weights, torch.randn(24, WIDTH)


def own_batch(x: Tensor, mesh: fshard.Mesh) -> Tensor:
    return x.chunk(mesh["shard"].size)[mesh["shard"].rank].to(mesh.device)


def main(mesh: fshard.Mesh) -> list[float]:
    weights, data = problem()
    return fit(loss, fshard.shard(weights, mesh, rule=rule), own_batch(data, mesh), mesh)


if __name__ == "__main__":
    losses, *_ = fshard.launch(main, axes=AXES)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
