"""The start of `fshard train`: it checks the flags, and launches `run.train` on each rank.

All of this package is an ordinary user of fshard, and imports only its public names.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

import fshard
from fshard import FshardError
from fshard.cli.train.config import FLAGS, Settings, add_flags, check_shared_flags, flag
from fshard.cli.train.logs import erase_bar
from fshard.cli.train.run import train

_LENGTH = 96
_REPRODUCIBLE = 8
"""The microbatches of --reproducible. The number may not depend on the ranks."""
_DECODER = {"width": 96, "layers": 3, "heads": 4}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "decoder": {**_DECODER, "lr": 5e-3, "sample": 160},
    "pretrained": {"lr": 2e-5, "sample": 24},
    "lora": {"lr": 2e-4, "sample": 24},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)


def run(options: argparse.Namespace) -> int:
    settings = settings_from(options)
    try:
        return fshard.launch(
            train, settings, ranks=settings.ranks, device=settings.device, timeout=settings.timeout
        )[0]
    except (FshardError, KeyboardInterrupt):
        erase_bar()
        raise


def settings_from(options: argparse.Namespace) -> Settings:
    """The parsed flags, with the defaults that depend on model and host, unless they conflict."""
    given = {name: getattr(options, name) for name in FLAGS}
    given["length_is_fixed"] = options.length is not None
    _check_conflicts(Settings(**given))
    kind = "lora" if options.lora else "pretrained" if options.model else "decoder"
    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    group = options.tensor_parallel * options.expert_parallel
    defaults: dict[str, Any] = _DEFAULTS[kind] | {"ranks": gpus or max(group, 2)}
    defaults |= {"length": _LENGTH}
    defaults |= {"microbatches": min(_REPRODUCIBLE, options.batch) if options.reproducible else 1}
    if options.offload == "disk":
        defaults |= {"offload_dir": Path(tempfile.gettempdir())}
    return Settings(**given | {k: x for k, x in defaults.items() if given[k] is None})


def _check_conflicts(s: Settings) -> None:
    def same(a: Path | str | None, b: Path | None) -> bool:
        return bool(a and b and os.path.exists(a) and os.path.exists(b) and b.samefile(a))

    check_shared_flags(s)
    sizes = " and ".join(flag(name) for name in _DECODER if getattr(s, name))
    conflicts = {
        f"--model has its own sizes. Leave out {sizes}.": s.model and sizes,
        "--resume needs the run's folder. Name it with --out.": s.resume and not s.out,
        "What Inductor fuses depends on the ranks. Leave out --compile or --reproducible.": (
            s.compile and s.reproducible
        ),
        "--keep needs the run's folder. Name it with --out.": (
            s.keep and not s.out and not s.needs_folder
        ),
        "--offload-dir is only used with --offload disk. Add that, or leave it out.": (
            s.offload_dir and s.offload != "disk"
        ),
        f"--decay-steps counts from the start. Make it more than --warmup, {s.warmup}.": (
            s.decay_steps and s.decay_steps <= s.warmup
        ),
        "--metrics would overwrite --data. Name another file.": any(
            same(path, s.metrics) for path in s.data or ()
        ),
        "--metrics would overwrite --eval-data. Name another file.": any(
            same(path, s.metrics) for path in s.eval_data or ()
        ),
        "--out would mix its files with those of --data. Name another folder.": any(
            same(path, s.out) for path in s.data or ()
        ),
        "--out would overwrite --model. Name another folder.": same(s.model, s.out),
    }
    for message, conflict in conflicts.items():
        if conflict:
            raise FshardError(message)
