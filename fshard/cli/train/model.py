"""What `fshard train` needs of a model, and its own decoder in that form."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import fshard
from fshard import Mesh
from fshard.cli import llama
from fshard.cli.train.config import Settings
from fshard.sharding import Tree

Logits = Callable[[Tree, Tree, Tensor], Tensor]
"""From full parameters, full frozen weights and tokens."""


@dataclass(frozen=True)
class LanguageModel:
    """Everything about a model but its weights. `export` takes a folder, params and frozen."""

    title: str
    training: Logits
    evaluating: Logits
    encode: Callable[[list[str]], Tensor]
    decode: Callable[[list[int]], str]
    export: Callable[[Path, Tree, Tree], None]


def built_in(settings: Settings, mesh: Mesh) -> tuple[LanguageModel, Tree, Tree]:
    """The decoder over bytes, with its sharded params and its frozen weights, which are none."""
    assert settings.width and settings.layers and settings.heads
    config = llama.Config(256, settings.width, settings.layers, settings.heads)
    dropping = dataclasses.replace(config, dropout=settings.dropout)

    def encode(documents: list[str]) -> Tensor:
        return torch.frombuffer(bytearray("\n".join(documents).encode()), dtype=torch.uint8)

    model = LanguageModel(
        title=f"decoder over bytes ({config.layers} layers of width {config.width})",
        training=lambda params, _, x: llama.forward(dropping, params, x, remat=settings.remat),
        evaluating=lambda params, _, x: llama.forward(config, params, x),
        encode=encode,
        decode=lambda tokens: bytes(tokens).decode(errors="replace"),
        export=lambda folder, params, _: fshard.export(folder / "model.safetensors", params),
    )
    return model, fshard.init(llama.shapes(config), mesh, llama.fill, seed=settings.seed), {}
