"""What each rank of `fshard train` does."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import resource
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

import fshard
from fshard import Mesh
from fshard.cli.train import dataloader, metrics, run_dir
from fshard.cli.train.config import Settings, flag
from fshard.cli.train.dataset import read_documents
from fshard.cli.train.hf_model import pretrained
from fshard.cli.train.model import LanguageModel, built_in
from fshard.cli.train.progress import Display
from fshard.cli.train.saver import Saver
from fshard.cli.train.step import Outcome, State, Trainer
from fshard.distributed.consistency import agree, all_gather_json, on_any_rank
from fshard.distributed.failure import all_or_none
from fshard.plan.report.text import size
from fshard.sharding import Tree, pytree
from fshard.utils import FshardError

INTERRUPTED = 128 + signal.SIGTERM
"""The exit status of a run that was asked to stop early."""
_MOST_SKIPS = 5
"""How many steps in a row may be non-finite, not counting those that only find the loss scale."""
_HELD_OUT_BATCHES = 4


@dataclass(frozen=True)
class _Run:
    mesh: Mesh
    settings: Settings
    display: Display
    model: LanguageModel
    corpus: dataloader.Corpus
    trainer: Trainer
    saver: Saver


def train(mesh: Mesh, settings: Settings) -> int:
    """Trains until `settings.steps` or SIGTERM, and returns the exit status."""
    with _noting_sigterm() as terminated, contextlib.ExitStack() as held:
        run, state, done = _prepare(mesh, settings, held)
        held.enter_context(run.saver)
        # Each rank gets its signal at its own time, or none at all.
        if on_any_rank(mesh, "a request to stop", terminated.is_set()):
            run.display.warn("stopped", f"by SIGTERM before step {done + 1}.")
            return INTERRUPTED
        skips = 0
        with run.display.steps(done + 1, settings.steps) as show:
            for step in range(done + 1, settings.steps + 1):
                state, outcome, speed = _take_step(run, state, step)
                show(step, outcome.loss, speed)
                skips = _count_skips(run, step, outcome, skips)
                if on_any_rank(mesh, "a request to stop", terminated.is_set()):
                    return _stop(run, state, step)
                run.saver.poll()
                if settings.out and (step % settings.save_every == 0 or step == settings.steps):
                    _held_out_loss(run, state, step, 1)
                    run.saver.start(state, step)
        run.saver.finish()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _finish(run, state)
    return 0


@contextlib.contextmanager
def _noting_sigterm() -> Iterator[threading.Event]:
    terminated = threading.Event()
    before = signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    try:
        yield terminated
    finally:
        signal.signal(signal.SIGTERM, before)


def _prepare(mesh: Mesh, settings: Settings, held: contextlib.ExitStack) -> tuple[_Run, State, int]:
    """The run, its state, and how many steps it has taken already."""
    display = Display(speaks=mesh.rank == 0)
    with all_or_none(mesh, "reading the data"):
        _check_batch(settings, mesh)
        if settings.metrics and mesh.rank == 0:
            metrics.check_ours(settings.metrics)
        documents = read_documents(settings.data, settings.field)
    record = {**settings.decisive(), "the data's checksum": _checksum(documents)}
    _agree_on(mesh, settings, record)
    resume, out = (
        on_any_rank(mesh, "a restart", run_dir.is_restart()) or settings.resume,
        settings.out,
    )
    found = out is not None and run_dir.claim(out, record, mesh, held, resume=resume)

    model, params, frozen = (pretrained if settings.model else built_in)(settings, mesh)
    with all_or_none(mesh, "tokenizing"):
        corpus = dataloader.cut(model.encode(documents), settings.length)
    trainer = Trainer(model, settings, mesh, functools.partial(display.warn, "no plan"))
    state, done = trainer.start(params, frozen), 0
    del params, frozen
    if settings.out and found:
        state, done = run_dir.load(settings.out, state)
    if done > settings.steps:
        raise FshardError(
            f"The checkpoint in {settings.out} is at step {done}, past --steps {settings.steps}. "
            f"Pass --steps {done} or more."
        )
    with all_or_none(mesh, "opening the metrics"):
        if settings.metrics and mesh.rank == 0:
            metrics.rewind(settings.metrics, done)

    run = _Run(mesh, settings, display, model, corpus, trainer, Saver(mesh, settings, display))
    _introduce(run, state)
    if settings.out and resume:
        where = f"after step {done}" if found else "there is no checkpoint yet, so from the start"
        display.say("resuming", f"{settings.out}: {where}")
    return run, state, done


def _check_batch(settings: Settings, mesh: Mesh) -> None:
    if settings.batch < (least := mesh.size * settings.microbatches):
        raise FshardError(
            f"--batch {settings.batch} is for all ranks together, and {mesh.size} ranks with "
            f"--microbatches {settings.microbatches} need a window for each. "
            f"Pass --batch {least} or more."
        )


def _checksum(documents: list[str]) -> str:
    total = hashlib.blake2b(digest_size=8)
    for document in documents:
        total.update(document.encode() + b"\xff")  # No UTF-8 text has this byte.
    return total.hexdigest()


def _agree_on(mesh: Mesh, settings: Settings, record: dict[str, Any]) -> None:
    """Under torchrun, each host has a command line and a copy of the data of its own."""
    local = ("data", "ranks", "device", "timeout", "offload_dir", "metrics")
    flags = {flag(k): x for k, x in dataclasses.asdict(settings).items() if k not in local}
    fingerprints = [(name, str(value)) for name, value in (flags | record).items()]
    agree(mesh, fingerprints, "Give every host the same flags and the same data.")


def _introduce(run: _Run, state: State) -> None:
    def count(tree: Tree) -> int:
        return sum(math.prod(x.shape) for x in pytree.leaves(tree))

    s, mesh = run.settings, run.mesh
    frozen = f", {count(state.frozen):,} frozen" if state.frozen else ""
    run.display.say("model", f"{run.model.title}, {count(state.params):,} parameters{frozen}")
    training, held_out = (len(x) * s.length for x in (run.corpus.training, run.corpus.held_out))
    source = s.data or "Python's help"
    run.display.say("data", f"{source}, {training:,} tokens, and {held_out:,} held out")
    details = {
        f"{mesh.size} on {mesh.device.type}": True,
        f"{s.batch} x {s.length} tokens a step": True,
        s.precision: True,
        "remat": s.remat,
        f"{s.microbatches} microbatches": s.microbatches > 1,
        f"offload to {s.offload}": s.offload != "none",
        "compiled": s.compile,
    }
    run.display.say("ranks", ", ".join(text for text, applies in details.items() if applies))


def _take_step(run: _Run, state: State, step: int) -> tuple[State, Outcome, float]:
    """The new state, what the step found, and its tokens per second."""
    s, began = run.settings, time.perf_counter()
    torch.manual_seed(dataloader.derive_seed("dropout", s.seed, step, run.mesh.rank))
    state, outcome = run.trainer.step(state, dataloader.batch_at(run.corpus, s.batch, s.seed, step))
    speed = s.batch * s.length / (time.perf_counter() - began)
    row = {"step": step, "loss": outcome.loss, "tokens_per_second": speed}
    with all_or_none(run.mesh, f"the end of step {step}"):
        if s.metrics and run.mesh.rank == 0:
            more = {"grad_norm": outcome.norm, "skipped": not outcome.finite}
            metrics.append(s.metrics, row | more)
    return state, outcome, speed


def _count_skips(run: _Run, step: int, outcome: Outcome, skips: int) -> int:
    if outcome.finite:
        return 0
    if outcome.overflowed:
        cause = f"a gradient is not finite at a loss scale of {outcome.scale:g}, which is halved"
    else:
        cause = f"{'a gradient' if math.isfinite(outcome.loss) else 'the loss'} is not finite"
        skips += 1
    run.display.warn(f"step {step}", f"skipped on every rank: {cause}")
    if skips == _MOST_SKIPS:
        raise _diverged(run, step, f"{cause}, for {skips} steps in a row")
    return skips


def _held_out_loss(run: _Run, state: State, step: int, count: int) -> float:
    """The loss of `count` batches. Weights that have gone bad never get past this."""
    rows = dataloader.spread(run.corpus.held_out, count * run.settings.batch)
    loss = run.trainer.evaluate(state, rows)
    if not math.isfinite(loss):
        raise _diverged(run, step, "the held-out loss is not finite")
    _check_weights(run, state, step)
    return loss


def _check_weights(run: _Run, state: State, step: int) -> None:
    if not fshard.tree.norm(state.params).isfinite():
        raise _diverged(run, step, "the norm of the weights is not finite")


def _diverged(run: _Run, step: int, cause: str) -> FshardError:
    out = run.settings.out
    kept = f" These weights were not saved, and {out} is as the last save left it." if out else ""
    other = " or --precision bf16" if run.settings.precision == "fp16" else ""
    return FshardError(
        f"Every rank stopped at step {step}: {cause}.{kept} Start again with a lower --lr{other}."
    )


def _stop(run: _Run, state: State, step: int) -> int:
    advice = "There is no --out, so nothing was saved."
    if run.settings.out:
        _check_weights(run, state, step)  # A launcher allows only seconds: too few to evaluate.
        run.saver.start(state, step)
        run.saver.finish()
        advice = "To go on, run the same command with --resume."
    run.display.warn("stopped", f"by SIGTERM after step {step}. {advice}")
    return INTERRUPTED


def _finish(run: _Run, state: State) -> None:
    s, display, model = run.settings, run.display, run.model
    display.say("held out", f"loss {_held_out_loss(run, state, s.steps, _HELD_OUT_BATCHES):.4f}")
    if s.out:
        model.export(s.out, state.params, state.frozen)
        display.say("exported", str(s.out), style="green")
    shards = sum(x.local.nbytes for x in pytree.leaves(state) if isinstance(x, fshard.Sharded))
    held, peak = map(max, (0, 0), *all_gather_json(run.mesh, [shards, _peak_bytes(run.mesh)]))
    display.say("memory", f"per rank: {size(held)} of weights and moments, {size(peak)} at peak")
    if s.sample:
        starts = dataloader.spread(run.corpus.held_out, 16)[:, : min(s.sample, s.length) // 4 + 1]
        prompt = max(starts.tolist(), key=lambda row: len(set(row)))  # Not a run of spaces.
        seed = dataloader.derive_seed("sample", s.seed)
        drawn = run.trainer.sample(state, prompt, s.sample, seed)
        display.quote("sample", model.decode(prompt + drawn))


def _peak_bytes(mesh: Mesh) -> int:
    """The most that tensors took on a GPU, or else that the whole process took."""
    if mesh.device.type == "cuda":
        return torch.cuda.max_memory_allocated(mesh.device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
