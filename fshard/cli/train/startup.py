"""What each rank of `fshard train` does before the first step."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fshard import Mesh
from fshard.cli.train import dashboard, hf_model, metrics, parallel, run_dir, tokenizing
from fshard.cli.train.config import Settings, flag
from fshard.cli.train.corpus import Corpus, arrange
from fshard.cli.train.model import LanguageModel, built_in
from fshard.cli.train.progress import Display
from fshard.cli.train.saver import Saver
from fshard.cli.train.step import State, Trainer
from fshard.cli.train.token_cache import Tokens
from fshard.cli.train.tokenizer import Tokenizer, bytewise
from fshard.distributed.consistency import agree, on_any_rank
from fshard.distributed.failure import all_or_none
from fshard.plan.report.text import size
from fshard.sharding import Tree, pytree
from fshard.utils import FshardError

_BY_HOST = (
    *("data", "eval_data", "encoding", "metrics", "tensorboard"),
    *("ranks", "device", "timeout", "offload_dir"),
)
"""The flags in which hosts may differ."""


@dataclass(frozen=True)
class Run:
    mesh: Mesh
    settings: Settings
    display: Display
    model: LanguageModel
    tokenizer: Tokenizer
    corpus: Corpus
    trainer: Trainer
    saver: Saver
    log: dashboard.Log


def prepare(
    mesh: Mesh,
    settings: Settings,
    display: Display,
    held: contextlib.ExitStack,
    stopping: Callable[[], bool],
) -> tuple[Run, State, int]:
    """The run, its state, and how many steps it has taken already."""
    out, first = settings.out, mesh.rank == 0
    resume = on_any_rank(mesh, "a restart", run_dir.is_restart()) or settings.resume
    flags = {flag(k): x for k, x in dataclasses.asdict(settings).items() if k not in _BY_HOST}
    _agree_on(mesh, flags | settings.decisive())
    mesh = parallel.arranged(mesh, settings)
    with all_or_none(mesh, "finding the data"):
        parallel.check_batch(settings, mesh)
        if settings.metrics and first:
            metrics.check_ours(settings.metrics)
        if out and resume and (version := run_dir.version_of(out)):
            settings = dataclasses.replace(settings, version=version)
        source, other = tokenizing.sources(settings, display)
    base = hf_model.read_base(settings, mesh) if settings.model else None
    tokenizer = base.tokenizer if base else bytewise()

    data = tokenizing.tokenized(source, tokenizer, mesh, display, stopping)
    held_out = tokenizing.tokenized(other, tokenizer, mesh, display, stopping) if other else None
    checksum = {"the data's checksum": data.checksum}
    _agree_on(mesh, checksum | {"the checksum of --eval-data": held_out and held_out.checksum})
    record = settings.decisive() | checksum | {"version": settings.version}
    found = out is not None and run_dir.claim(out, record, mesh, held, resume=resume)

    model, params, frozen = (
        hf_model.pretrained(base, settings, mesh) if base else built_in(settings, mesh)
    )
    trainer = Trainer(model, settings, mesh, functools.partial(display.warn, "no plan"))
    state, done = trainer.start(params, frozen), 0
    del params, frozen
    packed = data.is_chat and trainer.keeps_apart(state)
    if data.is_chat and not packed:
        display.warn("unpacked", "the model cannot keep conversations apart, so each has a row")
    with all_or_none(mesh, "arranging the data"):
        _check_vocabulary(settings, model, data, held_out or data)
        corpus = arrange(data, held_out, settings.length, display.warn, packed=packed)

    if out and found:
        state, done = run_dir.load(out, state)
    if done > settings.steps:
        raise FshardError(
            f"The checkpoint in {out} is at step {done}, past --steps {settings.steps}. "
            f"Pass --steps {done} or more."
        )
    with all_or_none(mesh, "opening the metrics"):
        log = held.enter_context(
            dashboard.logging_to(settings.tensorboard if first else None, done)
        )
        if settings.metrics and first:
            metrics.rewind(settings.metrics, done)

    saver = Saver(mesh, settings, display)
    run = Run(mesh, settings, display, model, tokenizer, corpus, trainer, saver, log)
    _introduce(run, state, str(source))
    if out and resume:
        where = f"after step {done}" if found else "there is no checkpoint yet, so from the start"
        display.say("resuming", f"{out}: {where}")
    return run, state, done


def _check_vocabulary(settings: Settings, model: LanguageModel, *data: Tokens) -> None:
    if (largest := max(x.largest for x in data)) >= model.vocabulary:
        raise FshardError(
            f"The tokenizer of {settings.model} gives token {largest}, and the model has only "
            f"{model.vocabulary}. Save the model with its own tokenizer, or resize its embeddings."
        )


def _agree_on(mesh: Mesh, values: dict[str, Any]) -> None:
    """Under torchrun, each host has a command line and a copy of the data of its own."""
    fingerprints = [(name, str(value)) for name, value in values.items()]
    agree(mesh, fingerprints, "Give every host the same flags and the same data.")


def _introduce(run: Run, state: State, source: str) -> None:
    def count(tree: Tree) -> int:
        return sum(math.prod(x.shape) for x in pytree.leaves(tree))

    s, mesh = run.settings, run.mesh
    frozen = f", {count(state.frozen):,} frozen" if state.frozen else ""
    run.display.say("model", f"{run.model.title}, {count(state.params):,} parameters{frozen}")
    run.display.say("data", f"{source}, {run.corpus.description}")
    details = {
        f"{mesh.size} on {mesh.device.type}": True,
        f"{s.batch} x {s.length} tokens a step": True,
        **{f"{axis} parallel over {n}": True for axis, n in parallel.axes(s).items()},
        s.precision: True,
        f"within {size(s.memory or 0)}": s.memory is not None,
        "remat": s.remat,
        f"{s.microbatches} microbatches": s.microbatches > 1,
        f"offload to {s.offload}": s.offload != "none",
        "compiled": s.compile,
    }
    run.display.say("ranks", ", ".join(text for text, applies in details.items() if applies))
