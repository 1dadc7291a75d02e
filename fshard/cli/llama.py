"""A Llama-style decoder, as a pure function of a pytree."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fshard
from fshard import FshardError, Mesh

Tree = Any


@dataclass(frozen=True)
class Config:
    """The decoder's sizes. `hidden` is 8/3 of `width` unless given, rounded up to 32s."""

    vocabulary: int
    width: int
    layers: int
    heads: int
    hidden: int = 0
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if self.heads < 1 or self.width % (2 * self.heads):
            raise FshardError(
                f"A width of {self.width} does not split into {self.heads} heads of even size, "
                "which rotary embeddings need. Make the width a multiple of twice the heads."
            )
        if not self.hidden:
            object.__setattr__(self, "hidden", -(-self.width // 12) * 32)


def shapes(config: Config) -> Tree:
    """The parameters as meta tensors. A matrix is (outputs, inputs), as in `nn.Linear`."""
    width, hidden = config.width, config.hidden
    blank = functools.partial(torch.empty, device="meta")

    def layer() -> dict[str, Tensor]:
        return {
            "attention_norm": blank(width),
            **{name: blank(width, width) for name in ("query", "key", "value", "output")},
            "mlp_norm": blank(width),
            "gate": blank(hidden, width),
            "up": blank(hidden, width),
            "down": blank(width, hidden),
        }

    return {
        "embed": blank(config.vocabulary, width),
        "layers": [layer() for _ in range(config.layers)],
        "norm": blank(width),
        "head": blank(config.vocabulary, width),
    }


def init(config: Config, mesh: Mesh, seed: int = 0) -> Tree:
    """The sharded parameters, with their first values."""

    def fill(path: str, x: Tensor) -> Tensor:
        return x.fill_(1) if x.ndim == 1 else x.normal_(std=0.02)

    return fshard.init(shapes(config), mesh, fill, seed=seed)


def forward(config: Config, params: Tree, tokens: Tensor, *, remat: bool = False) -> Tensor:
    """The logits (batch, length, vocabulary) of the token after each of `tokens`."""
    x = F.embedding(tokens, params["embed"])
    cos, sin = _rotations(x, config.width // config.heads)
    block = functools.partial(_block, config)
    for layer in params["layers"]:
        x = (fshard.remat(block) if remat else block)(layer, x, cos, sin)
    return F.linear(_normalize(x, params["norm"]), params["head"])


def loss(
    config: Config, params: Tree, tokens: Tensor, targets: Tensor, *, remat: bool = False
) -> Tensor:
    return cross_entropy(forward(config, params, tokens, remat=remat), targets)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over all tokens, computed in float32 at least."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide.flatten(0, -2), targets.flatten())


def _block(config: Config, layer: Tree, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    def dropped(y: Tensor) -> Tensor:
        return F.dropout(y, config.dropout) if config.dropout else y

    h = _normalize(x, layer["attention_norm"])
    q, k, v = (
        F.linear(h, layer[name]).unflatten(-1, (config.heads, -1)).transpose(-3, -2)
        for name in ("query", "key", "value")
    )
    q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
    h = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + dropped(F.linear(h.transpose(-3, -2).flatten(-2), layer["output"]))
    h = _normalize(x, layer["mlp_norm"])
    h = F.silu(F.linear(h, layer["gate"])) * F.linear(h, layer["up"])
    return x + dropped(F.linear(h, layer["down"]))


def _normalize(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps=1e-5)


def _rotations(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The cosine and sine of each position's angles, for heads of `size`."""
    wide = torch.promote_types(x.dtype, torch.float32)
    count = functools.partial(torch.arange, dtype=wide, device=x.device)
    angles = count(x.shape[-2])[:, None] * 10_000 ** (count(0, size, 2) / -size)
    return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
