"""The models and batches that the benchmarks train."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Workload(NamedTuple):
    vocabulary: int
    width: int
    layers: int
    heads: int
    rows: int
    length: int

    @property
    def hidden(self) -> int:
        return -(-self.width // 12) * 32


WORKLOADS = {
    "small": Workload(1024, 128, 12, 4, 2, 32),
    "wide": Workload(8192, 768, 8, 12, 1, 128),
    "long": Workload(4096, 384, 6, 6, 4, 256),
    "large": Workload(32768, 1536, 12, 12, 2, 2048),  # For a GPU.
    "real": Workload(49152, 576, 8, 9, 1, 1024),
}
_SMOLLM2 = {
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "initializer_range": 1 / 24,
}
"""With these, the Llama of `real` is SmolLM2-135M with 8 of its 30 layers."""


def chunked_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """torch's own loss without logits, in chunks of the size that is fastest here."""
    rows = 256 if hidden.is_cpu else 2048
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=rows, chunking_method=None)
    return F.linear_cross_entropy(hidden.flatten(0, 1), weight, targets.flatten(), options=options)


class Block(nn.Module):
    def __init__(self, size: Workload) -> None:
        super().__init__()
        self.heads = size.heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(size.width), nn.RMSNorm(size.width)
        self.query, self.key, self.value, self.output = (
            nn.Linear(size.width, size.width, bias=False) for _ in range(4)
        )
        self.gate, self.up = (nn.Linear(size.width, size.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(size.hidden, size.width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def heads(y: Tensor) -> Tensor:
            return y.unflatten(-1, (self.heads, -1)).transpose(1, 2)

        def rotated(y: Tensor) -> Tensor:
            a, b = y.chunk(2, -1)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

        y = self.attention_norm(x)
        q, k, v = heads(self.query(y)), heads(self.key(y)), heads(self.value(y))
        mixed = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        y = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class Decoder(nn.Module):
    """A Llama-style decoder as a module, since the peers need one. It returns its loss."""

    chunked = False

    def __init__(self, size: Workload) -> None:
        super().__init__()
        self.embed = nn.Embedding(size.vocabulary, size.width)
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.norm = nn.RMSNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)
        half = size.width // size.heads // 2
        angles = torch.outer(torch.arange(size.length), 1e4 ** -(torch.arange(half) / half))
        self.register_buffer("angles", angles, persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x, cos, sin = self.embed(tokens[:, :-1]), self.angles.cos(), self.angles.sin()
        for block in self.blocks:
            x = block(x, cos.to(x.dtype), sin.to(x.dtype))
        if self.chunked:
            return chunked_cross_entropy(self.norm(x), self.head.weight, tokens[:, 1:])
        logits = self.head(self.norm(x)).float()
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class Llama(nn.Module):
    """Hugging Face's Llama of the same size, with the same interface."""

    chunked = False

    def __init__(self, size: Workload) -> None:
        import transformers

        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=size.vocabulary,
            hidden_size=size.width,
            intermediate_size=size.hidden,
            num_hidden_layers=size.layers,
            num_attention_heads=size.heads,
            use_cache=False,
            **(_SMOLLM2 if size == WORKLOADS["real"] else {}),
        )
        self.llama = transformers.LlamaForCausalLM(config)

    @property
    def blocks(self) -> nn.ModuleList:
        return self.llama.model.layers

    def forward(self, tokens: Tensor) -> Tensor:
        if self.chunked:
            hidden = self.llama.model(input_ids=tokens[:, :-1]).last_hidden_state
            targets = F.pad(tokens[:, 1:-1], (0, 1), value=-100)
            return chunked_cross_entropy(hidden, self.llama.lm_head.weight, targets)
        return self.llama(input_ids=tokens[:, :-1], labels=tokens[:, :-1]).loss


MODELS = {"decoder": Decoder, "llama": Llama}


def batch(size: Workload, step: int, rank: int) -> Tensor:
    generator = torch.Generator().manual_seed(1000 * step + rank)
    # Skewed, so that there is something to learn and a wrong update shows in the loss.
    return (
        torch.rand(size.rows, size.length + 1, generator=generator) ** 4 * size.vocabulary
    ).long()
