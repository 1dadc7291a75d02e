"""A Megatron block with a vocabulary-parallel loss, on top of FSDP.

Heads, hidden units and the vocabulary are split over "tp", and need not divide evenly. The ranks of
a "tp" group take the same batch, and add up their partial results with `psum`.
"""

import torch
import torch.nn.functional as F
from fit import Tree, fit
from torch import Tensor

import fshard

AXES = {"shard": 2, "tp": 2}
VOCABULARY, WIDTH, HEADS, HEAD, HIDDEN = 11, 8, 3, 4, 13


def rule(path: str, x: Tensor) -> dict[str, int]:
    return {"shard": 0} if path.endswith("norm") else {"tp": 0, "shard": -1}


def embed(table: Tensor, ids: Tensor, tp: fshard.Mesh) -> Tensor:
    """`ids` are relative to this rank's first word. Each row comes from the rank that holds it."""
    ours = (ids >= 0) & (ids < len(table))
    return fshard.psum(F.embedding(ids * ours, table) * ours[..., None], tp)


def block(w: dict[str, Tensor], x: Tensor, tp: fshard.Mesh) -> Tensor:
    normed = F.rms_norm(x, [WIDTH], w["attention_norm"])
    q, k, v = torch.einsum("bsw,hpdw->pbhsd", normed, w["qkv"])
    future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
    heads = (q @ k.mT / HEAD**0.5).masked_fill(future, -torch.inf).softmax(-1) @ v
    x = x + fshard.psum(torch.einsum("bhsd,hdw->bsw", heads, w["out"]), tp)
    hidden = F.gelu(F.rms_norm(x, [WIDTH], w["mlp_norm"]) @ w["up"].T)
    return x + fshard.psum(hidden @ w["down"], tp)


def cross_entropy(logits: Tensor, ids: Tensor, tp: fshard.Mesh) -> Tensor:
    """Computes the loss without gathering the logits. Only three numbers per token are sent."""
    logits = logits - fshard.pmax(logits.detach().amax(-1, keepdim=True), tp)
    ours = (ids >= 0) & (ids < logits.shape[-1])
    chosen = logits.gather(-1, (ids * ours)[..., None])[..., 0] * ours
    total, chosen = fshard.psum(torch.stack([logits.exp().sum(-1), chosen]), tp)
    return (total.log() - chosen).mean()


def block_loss(w: dict[str, Tensor], ids: Tensor, tp: fshard.Mesh) -> Tensor:
    x = block(w, embed(w["words"], ids[:, :-1], tp), tp)
    return cross_entropy(x @ w["words"].T, ids[:, 1:], tp)


def loss(params: Tree, tokens: Tensor, mesh: fshard.Mesh) -> Tensor:
    first_word = params["words"].offsets(local="tp")[0]
    return fshard.fsdp(block_loss, local="tp")(params, tokens - first_word, mesh["tp"])


def problem() -> tuple[dict[str, Tensor], Tensor]:
    torch.manual_seed(0)
    shapes = {
        "words": (VOCABULARY, WIDTH),
        "qkv": (HEADS, 3, HEAD, WIDTH),
        "out": (HEADS, HEAD, WIDTH),
        "up": (HIDDEN, WIDTH),
        "down": (HIDDEN, WIDTH),
    }
    weights = {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}
    weights |= {"attention_norm": torch.ones(WIDTH), "mlp_norm": torch.ones(WIDTH)}
    return weights, torch.randint(VOCABULARY, (4, 7))


def own_batch(tokens: Tensor, mesh: fshard.Mesh) -> Tensor:
    return tokens.chunk(mesh["shard"].size)[mesh["shard"].rank].to(mesh.device)


def main(mesh: fshard.Mesh) -> list[float]:
    weights, data = problem()
    return fit(loss, fshard.shard(weights, mesh, rule=rule), own_batch(data, mesh), mesh)


if __name__ == "__main__":
    losses, *_ = fshard.launch(main, axes=AXES)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
