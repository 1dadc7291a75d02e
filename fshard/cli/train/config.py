"""What `fshard train` was asked to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Settings:
    """One field for each flag. The parser in `command.py` has their meanings and defaults."""

    data: Path | None
    field: str
    batch: int
    length: int

    model: str | None
    lora: int | None
    width: int | None
    layers: int | None
    heads: int | None
    dropout: float

    steps: int
    seed: int
    lr: float
    warmup: int
    decay_steps: int | None
    weight_decay: float
    clip: float

    ranks: int
    device: str | None
    timeout: float
    precision: str
    remat: bool
    microbatches: int
    offload: str
    offload_dir: Path | None
    compile: bool

    out: Path | None
    save_every: int
    keep: int | None
    resume: bool
    metrics: Path | None
    sample: int

    def decisive(self) -> dict[str, Any]:
        """The flags that a run keeps for life. The others leave its losses alone."""
        names = (
            *("model", "lora", "width", "layers", "heads", "dropout", "batch", "length", "seed"),
            *("lr", "warmup", "decay_steps", "weight_decay", "clip", "precision"),
        )
        return {flag(name): getattr(self, name) for name in names}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
