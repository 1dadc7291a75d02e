"""What `fshard train` needs of a model, and its own decoder in that form."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

import fshard
from fshard import Mesh
from fshard.cli import llama
from fshard.cli.train.config import Settings
from fshard.sharding import Tree

Forward = Callable[[Tree, Tree, Tensor, Tensor | None], tuple[Tensor, Tensor | None]]
"""From full parameters, full frozen weights, tokens and their positions in packed rows.

It gives the logits, and what the model adds to the loss, if anything.
"""


@dataclass(frozen=True)
class LanguageModel:
    """Everything about a model but its weights. `export` takes a folder, params and frozen."""

    title: str
    vocabulary: int
    training: Forward
    evaluating: Forward
    export: Callable[[Path, Tree, Tree], None]
    takes_positions: bool = False
    local: Any = ()
    """The axes that `fsdp` is to leave ungathered."""


def built_in(settings: Settings, mesh: Mesh) -> tuple[LanguageModel, Tree, Tree]:
    """The decoder over bytes, with its sharded params and its frozen weights, which are none."""
    assert settings.width and settings.layers and settings.heads
    config = llama.Config(256, settings.width, settings.layers, settings.heads)

    def forward(config: llama.Config, remat: bool) -> Forward:
        return lambda params, _, x, __: (llama.forward(config, params, x, remat=remat), None)

    model = LanguageModel(
        title=f"decoder over bytes ({config.layers} layers of width {config.width})",
        vocabulary=config.vocabulary,
        training=forward(dataclasses.replace(config, dropout=settings.dropout), settings.remat),
        evaluating=forward(config, False),
        export=lambda folder, params, _: fshard.export(folder / "model.safetensors", params),
    )
    return model, fshard.init(llama.shapes(config), mesh, llama.fill, seed=settings.seed), {}
