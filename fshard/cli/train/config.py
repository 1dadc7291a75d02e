"""The flags of `fshard train`, as one table. `fshard plan` takes some of its flags from here."""

# ruff: noqa: RUF009 (`_flag` makes a field)

import argparse
import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fshard import FshardError
from fshard.cli import arguments

_COUNT: dict[str, Any] = {"type": arguments.positive, "metavar": "N"}
_WHOLE: dict[str, Any] = {"type": arguments.number(int, 0), "metavar": "N"}
_REAL: dict[str, Any] = {"type": arguments.number(float, 0), "metavar": "X"}
_CHANCE: dict[str, Any] = {"type": arguments.number(float, 0, below=1), "metavar": "P"}
_SECONDS: dict[str, Any] = {"type": arguments.number(float, 1, below=1e9), "metavar": "SECONDS"}
_SIZE: dict[str, Any] = {"type": arguments.nbytes, "metavar": "SIZE"}
_ENCODING: dict[str, Any] = {"type": arguments.encoding, "metavar": "NAME"}
_DIR: dict[str, Any] = {"type": arguments.path, "metavar": "DIR"}
_PATHS: dict[str, Any] = {"type": arguments.path, "metavar": "PATH", "nargs": "+"}
_SWITCH: dict[str, Any] = {"action": "store_true"}


def _flag(text: str, default: Any = None, **options: Any) -> Any:
    """A field with its arguments for `add_argument`."""
    text += " (default: %(default)s)" if default is not None else ""
    return dataclasses.field(metadata={"help": text, "default": default, **options})


@dataclass(frozen=True)
class Settings:
    """One field for each flag. `command.settings_from` fills in defaults that depend on others."""

    data: list[Path] | None = _flag("text or conversations (default: Python's own help)", **_PATHS)
    field: str = _flag("the key or column that holds the text", "text", metavar="KEY")
    encoding: str | None = _flag("of the files (default: UTF-8, UTF-16 or UTF-32)", **_ENCODING)
    batch: int = _flag("rows in a step, over all ranks", 16, **_COUNT)
    length: int = _flag("tokens in a row (default: 96, or the longest conversation)", **_COUNT)
    eval_data: list[Path] | None = _flag("(default: the last twentieth of --data)", **_PATHS)
    eval_every: int | None = _flag("steps between evaluations (default: at the end)", **_COUNT)

    model: str | None = _flag("a Hugging Face causal model or its folder", metavar="NAME")
    lora: int | None = _flag("train only adapters, of rank N or 8", nargs="?", const=8, **_COUNT)
    quantize: str | None = _flag("hold the base of --lora in 4 bits", choices=("nf4", "fp4"))
    width: int | None = _flag("of the built-in decoder (default: 96)", **_COUNT)
    layers: int | None = _flag("of the built-in decoder (default: 3)", **_COUNT)
    heads: int | None = _flag("of the built-in decoder (default: 4)", **_COUNT)
    dropout: float = _flag("in the model; with --lora, in the adapters", 0.0, **_CHANCE)

    steps: int = _flag("the step to stop at", 300, **_COUNT)
    seed: int = _flag("for weights, data order and dropout", 0, **_WHOLE)
    lr: float = _flag("peak rate (default: 5e-3; --model: 2e-5; --lora: 2e-4)", **_REAL)
    warmup: int = _flag("steps over which the rate rises", 10, **_WHOLE)
    decay_steps: int | None = _flag("fall to a tenth of the rate by step N", **_COUNT)
    weight_decay: float = _flag("decoupled", 0.01, **_REAL)
    clip: float = _flag("largest gradient norm; 0 for no limit", 1.0, **_REAL)

    ranks: int = _flag("local processes (default: one for each GPU; on the CPU, 2)", **_COUNT)
    tensor_parallel: int = _flag("ranks that split each layer of a --model", 1, **_COUNT)
    expert_parallel: int = _flag("ranks that split the experts of a --model", 1, **_COUNT)
    device: str | None = _flag("(default: cuda, if each rank has a GPU)", choices=("cpu", "cuda"))
    timeout: float = _flag("how long a rank waits for another", 600, **_SECONDS)
    precision: str = _flag("of the computation", "fp32", choices=("fp32", "bf16", "fp16"))
    memory: float | None = _flag("plan the fastest step within this per rank, say 70GiB", **_SIZE)
    host_memory: float | None = _flag("per rank, for activations that --memory offloads", **_SIZE)
    remat: bool = _flag("recompute each block in backward", **_SWITCH)
    microbatches: int = _flag("pieces of each rank's batch (default: 1)", **_COUNT)
    reproducible: bool = _flag(
        "the same weights, bit for bit, on any number of ranks; --microbatches then counts over "
        "all ranks, and is 8 unless given",
        **_SWITCH,
    )
    offload: str = _flag("of weights and their state", "none", choices=("none", "host", "disk"))
    offload_dir: Path | None = _flag("for --offload disk (default: the temporary one)", **_DIR)
    compile: bool = _flag("hand the computation to Inductor", **_SWITCH)

    out: Path | None = _flag("for checkpoints and the model (default: fshard-runs/N)", **_DIR)
    save_every: int = _flag("steps between checkpoints", 100, **_COUNT)
    keep: int | None = _flag("checkpoints to keep, the newest first (default: 1)", **_COUNT)
    resume: bool = _flag("continue from the checkpoint in --out, if it has one", **_SWITCH)
    metrics: Path | None = _flag("JSON Lines, one row a step", type=arguments.path, metavar="FILE")
    tensorboard: Path | None = _flag("for TensorBoard's logs", **_DIR)
    sample: int = _flag("tokens to generate at the end (default: 160; --model: 24)", **_WHOLE)

    length_is_fixed: bool = True
    """Not a flag. If false, `length` is only a default, and grows to hold every conversation."""

    @property
    def needs_folder(self) -> bool:
        """Whether it has no --out and is worth keeping, as all but the demonstration is."""
        return not self.out and bool(self.model or self.data)

    def kept_for_life(self) -> dict[str, Any]:
        """The flags that decide the losses, and that a resumed run may therefore not change."""
        flags = {flag(name): getattr(self, name) for name in _KEPT_FOR_LIFE}
        pieces = f"--microbatches {self.microbatches}"
        flags["--reproducible"] = f"on with {pieces}" if self.reproducible else None
        # With --eval-data, none of --data is held out.
        return flags | {"--eval-data": "given" if self.eval_data else None}

    def same_on_all_hosts(self) -> dict[str, Any]:
        names = (name for name in FLAGS if name not in _MAY_DIFFER_BY_HOST)
        return {flag(name): getattr(self, name) for name in names} | self.kept_for_life()


FLAGS = {x.name: x.metadata for x in dataclasses.fields(Settings) if x.metadata}
_SECTIONS = {
    "data": "data",
    "model": "model",
    "steps": "optimizer (AdamW)",
    "ranks": "execution",
    "out": "results",
}
"""The headings of --help, each under the first of its fields."""
_KEPT_FOR_LIFE = (
    *("model", "lora", "quantize", "width", "layers", "heads", "dropout", "batch", "length"),
    *("seed", "lr", "warmup", "decay_steps", "weight_decay", "clip", "precision"),
)
_MAY_DIFFER_BY_HOST = (
    *("data", "eval_data", "encoding", "metrics", "tensorboard"),
    *("ranks", "device", "timeout", "offload_dir"),
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser, names: Collection[str] = FLAGS) -> None:
    for name, options in FLAGS.items():
        if name in _SECTIONS:
            section = parser.add_argument_group(_SECTIONS[name])
        if name in names:
            section.add_argument(flag(name), **options)


def check_shared_flags(s: Settings | argparse.Namespace) -> None:
    """Refuses what conflicts among the flags that both commands have."""
    if s.lora and not s.model:
        raise FshardError("--lora adapts a pretrained model. Name one with --model.")
    if s.quantize and not s.model:
        raise FshardError("--quantize is for a pretrained model. Name one with --model.")
    if s.quantize and s.tensor_parallel > 1:
        raise FshardError("--tensor-parallel cannot split a base in 4 bits. Leave out one of them.")
    if s.host_memory is not None and s.memory is None:
        raise FshardError(
            "--host-memory is only used to fit in --memory. Add that, or leave it out."
        )
    if s.tensor_parallel * s.expert_parallel > 1 and not s.model:
        raise FshardError(
            "Tensor and expert parallelism split a pretrained model. Name one with --model."
        )
