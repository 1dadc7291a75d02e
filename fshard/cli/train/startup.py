"""What each rank of `fshard train` does before the first step."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fshard import Mesh
from fshard.cli.train import dashboard, hf_model, metrics, parallel, run_dir, tokenizing
from fshard.cli.train.config import Settings, flag
from fshard.cli.train.corpus import Corpus, arrange, holding_all
from fshard.cli.train.model import LanguageModel, built_in
from fshard.cli.train.progress import Display
from fshard.cli.train.saver import Saver
from fshard.cli.train.step import State, Trainer
from fshard.cli.train.token_cache import Tokens
from fshard.cli.train.tokenizer import Tokenizer, bytewise
from fshard.distributed.consistency import agree, all_gather_json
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
    attempts = [x for x in all_gather_json(mesh, run_dir.earlier_attempt()) if x is not None]
    if settings.needs_folder and any(attempts):
        settings = dataclasses.replace(settings, out=Path(max(attempts)))
    resume, first = settings.resume or bool(attempts), mesh.rank == 0
    flags = {flag(k): x for k, x in dataclasses.asdict(settings).items() if k not in _BY_HOST}
    _agree_on(mesh, flags | settings.decisive())
    mesh = parallel.arranged(mesh, settings)
    with all_or_none(mesh, "finding the data"):
        parallel.check_batch(settings, mesh)
        past = run_dir.past_of(settings.out if resume else None)
        if past.step:  # A default may have changed since, and the run keeps its own.
            length = settings.length if settings.cuts else past.record["--length"]
            kept = {"version": past.record["version"], "length": length, "cuts": True}
            settings = dataclasses.replace(settings, **kept)
        if first and not attempts:
            _check_logs(settings, past)
        source, other = tokenizing.sources(settings, display)
    base = hf_model.read_base(settings, mesh) if settings.model else None
    tokenizer = base.tokenizer if base else bytewise()

    data = tokenizing.tokenized(source, tokenizer, mesh, display, stopping)
    held_out = tokenizing.tokenized(other, tokenizer, mesh, display, stopping) if other else None
    checksum = {"the data's checksum": data.checksum}
    _agree_on(mesh, checksum | {"the checksum of --eval-data": held_out and held_out.checksum})
    if not settings.cuts:
        length = holding_all(
            [data, held_out or data], settings.length, base.longest if base else None
        )
        settings = dataclasses.replace(settings, length=length)
    if settings.needs_folder:
        settings = dataclasses.replace(settings, out=run_dir.new_folder(mesh))
    out, record = settings.out, settings.decisive() | checksum | {"version": settings.version}
    found = out is not None and run_dir.claim(out, record, mesh, held, resume=resume)
    with all_or_none(mesh, "noting where the run writes"):
        run_dir.note_attempt(out)
        if out and first:
            run_dir.note_logs(out, filter(None, (settings.metrics, settings.tensorboard)))

    model, params, frozen = (
        hf_model.pretrained(base, settings, mesh) if base else built_in(settings, mesh)
    )
    if out:
        run_dir.check_frozen(out, frozen, mesh)
    trainer = Trainer(model, settings, mesh, functools.partial(display.warn, "no plan"))
    state, done = trainer.start(params, frozen), 0
    del params, frozen
    packed = data.is_chat and trainer.keeps_apart(state)
    if data.is_chat and not packed:
        display.warn("unpacked", "the model cannot keep conversations apart, so each has a row")
    with all_or_none(mesh, "arranging the data"):
        _check_vocabulary(settings, model, data, held_out or data)
        corpus = arrange(data, held_out, settings.length, display.say, packed=packed)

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


def _check_logs(s: Settings, past: run_dir.Past) -> None:
    """A run replaces what its logs say of later steps, so those must be its own."""

    def is_ours(path: Path) -> bool:
        return s.out is not None and run_dir.logs_in(s.out, past, path)

    # Without --resume, `claim` has the better thing to say of a folder with a checkpoint.
    if not s.resume and run_dir.past_of(s.out).step:
        return
    if s.metrics:
        metrics.check_ours(s.metrics, None if is_ours(s.metrics) else past.step)
    if s.tensorboard and not is_ours(s.tensorboard) and not past.step:
        dashboard.check_unused(s.tensorboard)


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
    if s.out:
        run.display.say("out", str(s.out))
