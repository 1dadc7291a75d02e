"""A mixture of experts, in which tokens travel to the rank that holds their expert.

Experts are split over "ep", and their weights are sharded over "shard". Each rank has a different
number of tokens. No token is dropped, and nothing is padded.
"""

import torch
import torch.nn.functional as F
from fit import Tree, fit
from torch import Tensor

import fshard

AXES = {"shard": 2, "ep": 2}
EXPERTS, WIDTH, HIDDEN = 4, 6, 10


def rule(path: str, x: Tensor) -> dict[str, int]:
    return {"shard": 0} if path == "router" else {"ep": 0, "shard": 1}


def own_experts(w: dict[str, Tensor], rows: Tensor, experts: Tensor) -> Tensor:
    results = torch.zeros_like(rows)
    for expert, (up, down) in enumerate(zip(w["up"], w["down"], strict=True)):
        (chosen,) = (experts == expert).nonzero(as_tuple=True)
        results = results.index_add(0, chosen, F.gelu(rows[chosen] @ up) @ down)
    return results


def mixture(w: dict[str, Tensor], x: Tensor, ep: fshard.Mesh) -> Tensor:
    gates, experts = (x @ w["router"]).softmax(-1).max(-1)
    each, order = -(-EXPERTS // ep.size), experts.argsort()
    sizes = (experts[:, None] // each == torch.arange(ep.size, device=x.device)).sum(0)
    rows, received = fshard.ragged_all_to_all(x[order], sizes, ep)
    wanted, _ = fshard.ragged_all_to_all(experts[order] % each, sizes, ep)
    results, _ = fshard.ragged_all_to_all(own_experts(w, rows, wanted), received, ep)
    return gates[:, None] * torch.zeros_like(x).index_add(0, order, results)


def loss(params: Tree, x: Tensor, mesh: fshard.Mesh) -> Tensor:
    """The mean over all ranks' tokens, so that every token counts equally."""
    errors = fshard.fsdp(mixture, local="ep")(params, x, mesh["ep"]) - x.sin()
    return fshard.psum(errors.square().sum(), mesh) / fshard.psum(len(x), mesh)


def problem() -> tuple[dict[str, Tensor], Tensor]:
    torch.manual_seed(0)
    shapes = {
        "router": (WIDTH, EXPERTS),
        "up": (EXPERTS, WIDTH, HIDDEN),
        "down": (EXPERTS, HIDDEN, WIDTH),
    }
    weights = {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}
    return weights, torch.randn(30, WIDTH)


def own_batch(x: Tensor, mesh: fshard.Mesh) -> Tensor:
    """Later ranks take more tokens."""
    start, stop = (len(x) * rank**2 // mesh.size**2 for rank in (mesh.rank, mesh.rank + 1))
    return x[start:stop].to(mesh.device)


def main(mesh: fshard.Mesh) -> list[float]:
    weights, data = problem()
    return fit(loss, fshard.shard(weights, mesh, rule=rule), own_batch(data, mesh), mesh)


if __name__ == "__main__":
    losses, *_ = fshard.launch(main, axes=AXES)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
