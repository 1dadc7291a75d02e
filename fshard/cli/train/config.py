"""What `fshard train` was asked to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Settings:
    """One field for each flag. The parser in `command.py` has their meanings and defaults."""

    data: list[Path] | None
    field: str
    encoding: str | None
    batch: int
    length: int
    eval_data: list[Path] | None
    eval_every: int | None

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
    tensor_parallel: int
    expert_parallel: int
    device: str | None
    timeout: float
    precision: str
    memory: float | None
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
    tensorboard: Path | None
    sample: int

    cuts: bool = True
    """Not a flag. Whether `length` was chosen, and so may cut a conversation."""
    version: int = 2
    """Not a flag. A run begun at version 1 reads CSV as plain text, and has no router loss."""

    @property
    def needs_folder(self) -> bool:
        """Whether it has no --out and is worth keeping, as all but the demonstration is."""
        return not self.out and bool(self.model or self.data)

    def decisive(self) -> dict[str, Any]:
        """The flags that a run keeps for life. The others leave its losses alone."""
        names = (
            *("model", "lora", "width", "layers", "heads", "dropout", "batch", "length", "seed"),
            *("lr", "warmup", "decay_steps", "weight_decay", "clip", "precision"),
        )
        flags = {flag(name): getattr(self, name) for name in names}
        # With --eval-data, none of --data is held out.
        return flags | {"--eval-data": "given" if self.eval_data else None}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
