"""`fshard train`: its flags, and the start of its ranks. `loop.py` has what each rank does."""

import argparse
import dataclasses
import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import fshard
from fshard.cli.arguments import nbytes, number
from fshard.cli.train.config import Settings, flag
from fshard.cli.train.data.formats import FORMATS
from fshard.cli.train.logs import erase_bar
from fshard.cli.train.run import train
from fshard.cli.train.run_dir import RUNS
from fshard.utils.errors import FshardError, RankError
from fshard.utils.paths import local_path

_LENGTH = 96
_DECODER = {"width": 96, "layers": 3, "heads": 4}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "decoder": {**_DECODER, "lr": 5e-3, "sample": 160},
    "pretrained": {"lr": 2e-5, "sample": 24},
    "lora": {"lr": 2e-4, "sample": 24},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def section(title: str) -> Callable[..., None]:
        group = parser.add_argument_group(title)

        def add(name: str, text: str, **details: Any) -> None:
            shown = "" if details.get("default") is None else " (default: %(default)s)"
            group.add_argument(name, help=text + shown, **details)

        return add

    count: dict[str, Any] = {"type": number(int, 1), "metavar": "N"}
    whole: dict[str, Any] = {"type": number(int, 0), "metavar": "N"}
    real: dict[str, Any] = {"type": number(float, 0), "metavar": "X"}
    file: dict[str, Any] = {"type": Path, "metavar": "FILE"}
    folder: dict[str, Any] = {"type": Path, "metavar": "DIR"}

    add = section("data")
    paths: dict[str, Any] = {"type": Path, "nargs": "+", "metavar": "PATH"}
    add("--data", f"files or folders of {FORMATS} (default: Python's own help)", **paths)
    add("--field", "the key or column that holds the text", default="text", metavar="KEY")
    encoding = {"type": _encoding, "metavar": "NAME"}
    add("--encoding", "of the files (default: UTF-8, UTF-16 or UTF-32)", **encoding)
    add("--batch", "rows in a step, over all ranks", default=16, **count)
    add("--length", f"tokens in a row (default: {_LENGTH}, or the longest conversation)", **count)
    add("--eval-data", "to evaluate on (default: the last twentieth of --data)", **paths)
    add("--eval-every", "steps between evaluations (default: only at the end)", **count)

    add = section("model")
    add("--model", "a Hugging Face causal model or its folder, to fine-tune", metavar="NAME")
    add("--lora", "train adapters only, of rank N (default: 8)", nargs="?", const=8, **count)
    for name, size in _DECODER.items():
        add(flag(name), f"of the built-in decoder (default: {size})", **count)
    chance: dict[str, Any] = {"type": number(float, 0, below=1), "metavar": "P"}
    add("--dropout", "in the model; with --lora, in the adapters", default=0.0, **chance)

    add = section("optimizer (AdamW)")
    add("--steps", "the step to stop at", default=300, **count)
    add("--seed", "for weights, data order and dropout", default=0, **whole)
    add("--lr", "peak rate (default: 5e-3; --model: 2e-5; --lora: 2e-4)", **real)
    add("--warmup", "steps over which the rate rises", default=10, **whole)
    add("--decay-steps", "fall to a tenth of the rate by step N (default: never)", **count)
    add("--weight-decay", "decoupled", default=0.01, **real)
    add("--clip", "largest gradient norm; 0 for no limit", default=1.0, **real)

    add = section("execution")
    add("--ranks", "local processes (default: one for each GPU; on the CPU, 2)", **count)
    add("--tensor-parallel", "ranks that split each layer of a --model", default=1, **count)
    add("--expert-parallel", "ranks that split the experts of a --model", default=1, **count)
    add("--device", "(default: cuda, if each rank can have a GPU)", choices=("cpu", "cuda"))
    seconds = {"type": number(float, 1, below=1e9), "metavar": "SECONDS"}
    add("--timeout", "how long a rank waits for another", default=600, **seconds)
    add("--precision", "of the computation", default="fp32", choices=("fp32", "bf16", "fp16"))
    add(
        "--memory",
        "plan the fastest step within this per rank, say 70GiB",
        type=nbytes,
        metavar="SIZE",
    )
    add("--remat", "recompute each block in backward", action="store_true")
    add("--microbatches", "pieces of each rank's batch", default=1, **count)
    add("--offload", "where shards are offloaded", default="none", choices=("none", "host", "disk"))
    add("--offload-dir", "for --offload disk (default: the temporary directory)", **folder)
    add("--compile", "hand the computation to Inductor", action="store_true")

    add = section("results")
    add("--out", f"for checkpoints and the trained model (default: {RUNS}/N)", **folder)
    add("--save-every", "steps between checkpoints", default=100, **count)
    add("--keep", "checkpoints to keep, the newest first (default: 1)", **count)
    add("--resume", "continue from the checkpoint in --out, if it has one", action="store_true")
    add("--metrics", "JSON Lines, one row a step", **file)
    add("--tensorboard", "for TensorBoard's logs", **folder)
    add("--sample", "tokens to generate at the end (default: 160; --model: 24)", **whole)


def _encoding(name: str) -> str:
    try:
        "text".encode(name)
    except (LookupError, UnicodeError):
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding, such as cp1252") from None
    return name


def run(options: argparse.Namespace) -> int:
    settings = settings_from(options)
    try:
        where: dict[str, Any] = {"ranks": settings.ranks, "device": settings.device}
        return fshard.launch(train, settings, **where, timeout=settings.timeout)[0]
    except (FshardError, KeyboardInterrupt) as error:
        erase_bar()
        if isinstance(error, RankError) and error.terminated:
            return 128 + signal.SIGTERM
        raise


def settings_from(options: argparse.Namespace) -> Settings:
    """The parsed flags, with the defaults that depend on model and host, unless they conflict."""
    flags = (x.name for x in dataclasses.fields(Settings) if x.default is dataclasses.MISSING)
    given = {name: getattr(options, name) for name in flags}
    given["cuts"] = options.length is not None
    for name in ("data", "eval_data"):
        given[name] = given[name] and [local_path(path, reading=True) for path in given[name]]
    for name in ("out", "metrics", "tensorboard", "offload_dir"):
        given[name] = given[name] and local_path(given[name], reading=options.resume)
    _check_conflicts(Settings(**given))
    kind = "lora" if options.lora else "pretrained" if options.model else "decoder"
    gpus = 0 if options.device == "cpu" else torch.cuda.device_count()
    group = options.tensor_parallel * options.expert_parallel
    defaults: dict[str, Any] = _DEFAULTS[kind] | {"ranks": gpus or max(group, 2)}
    defaults |= {"length": _LENGTH}
    if options.offload == "disk":
        defaults |= {"offload_dir": Path(tempfile.gettempdir())}
    return Settings(**given | {k: x for k, x in defaults.items() if given[k] is None})


def _check_conflicts(s: Settings) -> None:
    def same(a: Path | str | None, b: Path | None) -> bool:
        return bool(a and b and os.path.exists(a) and os.path.exists(b) and b.samefile(a))

    sizes = " and ".join(flag(name) for name in _DECODER if getattr(s, name))
    conflicts = {
        "--lora adapts a pretrained model. Name one with --model.": s.lora and not s.model,
        f"--model has its own sizes. Leave out {sizes}.": s.model and sizes,
        "Tensor and expert parallelism split a pretrained model. Name one with --model.": (
            s.tensor_parallel * s.expert_parallel > 1 and not s.model
        ),
        "--resume needs the run's folder. Name it with --out.": s.resume and not s.out,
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
