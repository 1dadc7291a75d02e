"""Causal attention over a sequence that is split across ranks.

Blocks of keys and values pass around the ring "cp". If a block comes from later in the sequence,
the causal mask hides it, so the rank only passes it on. Under `jit`, sending a block overlaps with
attending to it, in both forward and backward.
"""

import torch
import torch.nn.functional as F
from fit import fit
from torch import Tensor

import fshard

AXES = {"shard": 2, "cp": 2}
WIDTH = 6


def ring_attention(q: Tensor, k: Tensor, v: Tensor, cp: fshard.Mesh) -> Tensor:
    ring = [(rank, (rank + 1) % cp.size) for rank in range(cp.size)]
    future = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    block, outputs, log_sums = torch.stack([k, v]), [], []
    for hops in range(cp.size):
        if hops:
            block = fshard.ppermute(block, cp, ring)
        if hops <= cp.rank:  # Otherwise the block came from a later rank.
            k, v = block
            scores = q @ k.mT / q.shape[-1] ** 0.5
            scores = scores if hops else scores.masked_fill(future, -torch.inf)
            outputs.append(scores.softmax(-1) @ v)
            log_sums.append(scores.logsumexp(-1, keepdim=True))
    return (torch.stack(log_sums).softmax(0) * torch.stack(outputs)).sum(0)


@fshard.fsdp
def loss(w: dict[str, Tensor], x: Tensor, mesh: fshard.Mesh) -> Tensor:
    q, k, v = (x @ w["qkv"]).chunk(3, -1)
    return F.mse_loss(ring_attention(q, k, v, mesh["cp"]) @ w["out"], x)


def problem() -> tuple[dict[str, Tensor], Tensor]:
    torch.manual_seed(0)
    weights = {"qkv": 0.3 * torch.randn(WIDTH, 3 * WIDTH), "out": 0.3 * torch.randn(WIDTH, WIDTH)}
    return weights, torch.randn(2, 12, WIDTH)


def own_batch(x: Tensor, mesh: fshard.Mesh) -> Tensor:
    """Splits the batch over "shard", and each sequence over "cp"."""
    sequences = x.chunk(mesh["shard"].size)[mesh["shard"].rank]
    return sequences.chunk(mesh["cp"].size, 1)[mesh["cp"].rank].to(mesh.device)


def main(mesh: fshard.Mesh) -> list[float]:
    weights, data = problem()
    return fit(loss, fshard.shard(weights, mesh), own_batch(data, mesh), mesh)


if __name__ == "__main__":
    losses, *_ = fshard.launch(main, axes=AXES)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
