"""What each rank of `fshard train` does: it starts or resumes a run, and then takes its steps."""

import contextlib
import dataclasses
import functools
import math
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

import fshard
from fshard import FshardError, Mesh
from fshard.cli.llama import Tree
from fshard.cli.train import logs, models, ranks, run_dir, tokenizing
from fshard.cli.train.config import Settings
from fshard.cli.train.data.batches import (
    IGNORED,
    Corpus,
    Windows,
    arrange,
    derive_seed,
    length_for_all,
    numbers_at,
    spread,
)
from fshard.cli.train.data.cache import Tokens
from fshard.cli.train.data.tokenizer import Tokenizer, bytewise
from fshard.cli.train.logs import Display
from fshard.cli.train.messages import in_units
from fshard.cli.train.models import LanguageModel, built_in
from fshard.cli.train.run_dir import Saver
from fshard.cli.train.tokenizing import Stopped
from fshard.cli.train.trainer import StepResult, Trainer, TrainState, sharded_leaves

_MOST_SKIPS = 5
"""How many steps in a row may be non-finite, not counting those that only find the loss scale."""
_HELD_OUT_BATCHES = 4
_SAME_ON_HOSTS = "Give every host the same flags and the same data."


@dataclass(frozen=True)
class Run:
    """All that stays the same from step to step."""

    mesh: Mesh
    settings: Settings
    display: Display
    model: LanguageModel
    tokenizer: Tokenizer
    corpus: Corpus
    trainer: Trainer
    saver: Saver
    log: logs.Log


def train(mesh: Mesh, settings: Settings) -> int:
    """Trains until `settings.steps`, SIGTERM or Ctrl-C, and returns the exit status."""
    display, heard = Display(speaks=mesh.rank == 0), list[int]()
    with (
        _noting(signal.SIGTERM, heard.append),
        contextlib.ExitStack() as saving,  # A launcher's copy of Ctrl-C may come as `held` closes.
        contextlib.ExitStack() as held,
    ):
        if settings.reproducible and mesh.device.type == "cuda":
            held.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Or torch refuses cuBLAS.
            torch.use_deterministic_algorithms(True)
        try:
            run, state, done = prepare(mesh, settings, display, held, lambda: bool(heard))
        except Stopped:
            display.warn("stopped", "by SIGTERM while tokenizing.")
            return 128 + signal.SIGTERM
        held.callback(run.saver.close)
        settings = run.settings
        if stop := _check_in(run, heard):
            run.display.warn("stopped", f"by {stop.name} before step {done + 1}.")
            return 128 + stop
        # Until now, Ctrl-C had nothing to save. A second one is the launcher's to act on.
        saving.enter_context(_noting(signal.SIGINT, heard.append))
        skips, held_out = 0, None
        with run.display.steps(done + 1, settings.steps) as show:
            for step in range(done + 1, settings.steps + 1):
                state, result, speed, stop = _take_step(run, state, step, heard)
                show(step, result.loss, speed)
                every, last = settings.eval_every, step == settings.steps
                due = every is not None and (step % every == 0 or last)
                held_out = _evaluate(run, state) if due else None
                _record(run, step, result, speed, held_out)
                if due and not last:
                    display.say("held out", f"loss {held_out:.4f} after step {step}")
                if due and not stop:  # An evaluation may take long.
                    stop = _check_in(run, heard)
                skips = _count_skips(run, step, result, skips)
                if stop:
                    return _stop(run, state, step, stop)
                if settings.out and (step % settings.save_every == 0 or last):
                    loss = _evaluate(run, state, 1) if held_out is None else held_out
                    _check(run, state, step, loss)
                    run.saver.start(state, step)
        run.saver.finish()
        saving.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _finish(run, state, held_out)
    return 0


def prepare(
    mesh: Mesh,
    settings: Settings,
    display: Display,
    held: contextlib.ExitStack,
    stopping: Callable[[], bool],
) -> tuple[Run, TrainState, int]:
    """The run, its state, and how many steps it has taken already.

    What must last as long as the run, such as the lock on its folder, is entered in `held`.
    """
    # Under torchrun, each host has a command line and a copy of the data of its own.
    attempts = [x for x in ranks.gather(mesh, run_dir.earlier_attempt()) if x is not None]
    if settings.needs_folder and any(attempts):
        settings = dataclasses.replace(settings, out=Path(max(attempts)))
    resume, first = settings.resume or bool(attempts), mesh.rank == 0
    fixed = {"Whether --length is given": settings.length_is_fixed}
    ranks.check_same(mesh, settings.same_on_all_hosts() | fixed, _SAME_ON_HOSTS)
    mesh = models.with_axes(mesh, settings)
    with ranks.all_or_none(mesh):
        models.check_batch(settings, mesh)
        past = run_dir.earlier_start(settings.out if resume else None)
        if past.step and not settings.length_is_fixed:
            length = past.record["--length"]
            settings = dataclasses.replace(settings, length=length, length_is_fixed=True)
        if first and not attempts:
            _check_logs(settings, past)
        source, other = tokenizing.sources(settings, display, past)
    files = models.read_model_files(settings, mesh) if settings.model else None
    tokenizer = files.tokenizer if files else bytewise()

    data = tokenizing.tokenized(source, tokenizer, mesh, display, stopping)
    held_out = tokenizing.tokenized(other, tokenizer, mesh, display, stopping) if other else None
    checksums = {
        "The data's checksum": data.checksum,
        "The checksum of --eval-data": held_out and held_out.checksum,
    }
    ranks.check_same(mesh, checksums, _SAME_ON_HOSTS)
    if not settings.length_is_fixed:
        longest = files.longest if files else None
        length = length_for_all([data, held_out or data], settings.length, longest)
        settings = dataclasses.replace(settings, length=length)
    if settings.needs_folder:
        settings = dataclasses.replace(settings, out=run_dir.new_folder(mesh))
    out, record = settings.out, settings.kept_for_life() | {run_dir.DATA_CHECKSUM: data.checksum}
    found = out is not None and run_dir.claim(out, record, mesh, held, resume=resume)
    with ranks.all_or_none(mesh):
        run_dir.note_attempt(out)
        if out and first:
            run_dir.note_logs(out, filter(None, (settings.metrics, settings.tensorboard)))

    model, params, frozen = (
        models.pretrained(files, settings, mesh, data.stops) if files else built_in(settings, mesh)
    )
    if out:
        run_dir.check_frozen(out, frozen, mesh)
    trainer = Trainer(model, settings, mesh, functools.partial(display.warn, "no plan"))
    state, done = trainer.start(params, frozen), 0
    del params, frozen
    packed = data.is_chat and trainer.keeps_apart(state)
    if data.is_chat and not packed:
        display.warn("unpacked", "the model cannot keep conversations apart, so each has a row")
    with ranks.all_or_none(mesh):
        _check_vocabulary(settings, model, data, held_out or data)
        corpus = arrange(data, held_out, settings.length, display.say, packed=packed)

    if out and found:
        state, done = run_dir.load(out, state)
    if done > settings.steps:
        raise FshardError(
            f"The checkpoint in {out} is at step {done}, past --steps {settings.steps}. "
            f"Pass --steps {done} or more."
        )
    with ranks.all_or_none(mesh):
        log = held.enter_context(logs.logging_to(settings.tensorboard if first else None, done))
        if settings.metrics and first:
            logs.rewind(settings.metrics, done)
        if out and first:
            run_dir.note_tokens(out, data, display)

    saver = Saver(mesh, settings, display)
    run = Run(mesh, settings, display, model, tokenizer, corpus, trainer, saver, log)
    _introduce(run, state, str(source))
    if out and resume:
        where = f"after step {done}" if found else "there is no checkpoint yet, so from the start"
        display.say("resuming", f"{out}: {where}")
    if found and model.has_router_loss and past.record.get("version") == 1:
        display.warn("resuming", "this run began without its router loss, which it now has")
    return run, state, done


def _check_logs(s: Settings, past: run_dir.EarlierStart) -> None:
    """A run replaces what its logs say of later steps, so those must be its own."""

    def is_ours(path: Path) -> bool:
        return s.out is not None and past.logged_to(s.out, path)

    # Without --resume, `claim` has the better thing to say of a folder with a checkpoint.
    if not s.resume and run_dir.earlier_start(s.out).step:
        return
    if s.metrics:
        logs.check_ours(s.metrics, None if is_ours(s.metrics) else past.step)
    if s.tensorboard and not is_ours(s.tensorboard) and not past.step:
        logs.check_unused(s.tensorboard)


def _check_vocabulary(settings: Settings, model: LanguageModel, *data: Tokens) -> None:
    if (largest := max(x.largest for x in data)) >= model.vocabulary:
        raise FshardError(
            f"The tokenizer of {settings.model} gives token {largest}, and the model has only "
            f"{model.vocabulary}. Save the model with its own tokenizer, or resize its embeddings."
        )


def _introduce(run: Run, state: TrainState, source: str) -> None:
    def count(tree: Tree) -> int:
        return models.parameter_count(sharded_leaves(tree))

    s, mesh = run.settings, run.mesh
    frozen = f", {count(state.frozen):,} frozen" if state.frozen else ""
    run.display.say("model", f"{run.model.title}, {count(state.params):,} parameters{frozen}")
    run.display.say("data", f"{source}, {run.corpus.description}")
    details = {
        f"{mesh.size} on {mesh.device.type}": True,
        f"{s.batch} x {s.length} tokens a step": True,
        **{f"{axis} parallel over {n}": True for axis, n in models.axes(s).items()},
        s.precision: True,
        f"within {in_units(s.memory or 0)}": s.memory is not None,
        f"{in_units(s.host_memory or 0)} of host memory for activations": bool(s.host_memory),
        "remat": s.remat,
        f"{s.microbatches} microbatches": s.microbatches > 1,
        "reproducible": s.reproducible,
        f"offload to {s.offload}": s.offload != "none",
        "compiled": s.compile,
    }
    run.display.say("ranks", ", ".join(text for text, applies in details.items() if applies))
    if s.reproducible and s.microbatches % (takers := mesh["shard"].size):
        advice = f"A multiple of {takers} as --microbatches would keep all busy."
        run.display.warn("idle", f"some ranks have no microbatch in a step's last round. {advice}")
    if s.out:
        run.display.say("out", str(s.out))


@contextlib.contextmanager
def _noting(number: int, note: Callable[[int], None]) -> Iterator[None]:
    """Calls `note` on that signal, unless it is ignored, as Ctrl-C is in a background job."""
    if (before := signal.getsignal(number)) != signal.SIG_IGN:
        signal.signal(number, lambda *_: note(number))
    try:
        yield
    finally:
        signal.signal(number, before)


def _check_in(run: Run, heard: list[int]) -> signal.Signals | None:
    """The signal that any rank has heard. Each gets one at its own time, or none at all.

    This also finishes a save that all ranks have written, so that a full disk stops the run soon.
    """
    number, writing = ranks.maximum(run.mesh, max(heard, default=0), run.saver.is_writing)
    if not writing:
        run.saver.finish()
    return signal.Signals(int(number)) if number else None


def _take_step(
    run: Run, state: TrainState, step: int, heard: list[int]
) -> tuple[TrainState, StepResult, float, signal.Signals | None]:
    """The new state, the step's result, its tokens per second, and any signal to stop."""
    s, rows, began = run.settings, run.corpus.training, time.perf_counter()
    stop = None

    def check_in() -> None:
        nonlocal stop
        stop = _check_in(run, heard)

    torch.manual_seed(derive_seed("dropout", s.seed, step, models.data_mesh(run.mesh, s).rank))
    batch = rows.take(numbers_at(len(rows), s.batch, s.seed, step))
    state, result = run.trainer.step(state, batch, check_in)
    return state, result, s.batch * s.length / (time.perf_counter() - began), stop


def _record(run: Run, step: int, result: StepResult, speed: float, held_out: float | None) -> None:
    """If rank 0 cannot write, its process ends, and that ends the others."""
    figures = {"loss": result.loss, "tokens_per_second": speed, "grad_norm": result.norm}
    figures["skipped"] = not result.finite
    if held_out is not None:
        figures["eval_loss"] = held_out
    run.log(step, figures)
    if run.settings.metrics and run.mesh.rank == 0:
        logs.append(run.settings.metrics, {"step": step} | figures)


def _count_skips(run: Run, step: int, result: StepResult, skips: int) -> int:
    if result.finite:
        return 0
    if result.overflowed:
        cause = f"a gradient is not finite at a loss scale of {result.scale:g}, which is halved"
    else:
        cause = f"{'a gradient' if math.isfinite(result.loss) else 'the loss'} is not finite"
        skips += 1
    run.display.warn(f"step {step}", f"skipped on every rank: {cause}")
    if skips == _MOST_SKIPS:
        raise _diverged(run, step, f"{cause}, for {skips} steps in a row")
    return skips


def _evaluate(run: Run, state: TrainState, batches: int | None = None) -> float:
    """The loss of `batches` held-out batches: by default a few, or all of --eval-data."""
    s, rows = run.settings, run.corpus.held_out
    most = len(rows) if s.eval_data and not batches else (batches or _HELD_OUT_BATCHES) * s.batch
    return run.trainer.evaluate(state, rows, spread(len(rows), most))


def _check(run: Run, state: TrainState, step: int, held_out: float) -> None:
    """Weights that have gone bad never get past this."""
    if not math.isfinite(held_out):
        raise _diverged(run, step, "the held-out loss is not finite")
    _check_weights(run, state, step)


def _check_weights(run: Run, state: TrainState, step: int) -> None:
    if not fshard.tree.norm(state.params).isfinite():
        raise _diverged(run, step, "the norm of the weights is not finite")


def _diverged(run: Run, step: int, cause: str) -> FshardError:
    out = run.settings.out
    kept = f" These weights were not saved, and {out} is as the last save left it." if out else ""
    other = " or --precision bf16" if run.settings.precision == "fp16" else ""
    return FshardError(
        f"Every rank stopped at step {step}: {cause}.{kept} Start again with a lower --lr{other}."
    )


def _stop(run: Run, state: TrainState, step: int, cause: signal.Signals) -> int:
    advice = "There is no --out, so nothing was saved."
    if out := run.settings.out:
        if cause is signal.SIGINT:
            run.display.say("saving", f"step {step}. A second Ctrl-C gives that up.")
        _check_weights(run, state, step)  # A launcher allows only seconds: too few to evaluate.
        run.saver.start(state, step)
        run.saver.finish()
        advice = f"To go on, run the same command with --out {out} --resume."
    run.display.warn("stopped", f"by {cause.name} after step {step}. {advice}")
    return 128 + cause


def _finish(run: Run, state: TrainState, held_out: float | None) -> None:
    s, display, model = run.settings, run.display, run.model
    if held_out is None:
        held_out = _evaluate(run, state)
        with ranks.all_or_none(run.mesh):
            run.log(s.steps, {"eval_loss": held_out})
    _check(run, state, s.steps, held_out)
    display.say("held out", f"loss {held_out:.4f}")
    if s.out:
        model.export(s.out, state.params, state.frozen)
        display.say("exported", str(s.out), style="green")
        for remark in model.remarks:
            display.say("to use it", remark)
    shards = sum(x.local.nbytes for x in sharded_leaves(state))
    held, peak = map(in_units, ranks.maximum(run.mesh, shards, _peak_bytes(run.mesh)))
    display.say("memory", f"per rank: {held} of weights and moments, {peak} at peak")
    if s.sample:
        prompt, seed = _prompt(run), derive_seed("sample", s.seed)
        drawn = run.trainer.sample(state, prompt, s.sample, seed)
        display.quote("sample", run.tokenizer.decode(prompt + drawn))


def _prompt(run: Run) -> list[int]:
    """The start of a held-out window, or a held-out conversation up to the assistant's turn."""
    s, rows = run.settings, run.corpus.held_out
    tokens, targets, _ = rows.take(spread(len(rows), 16))
    if isinstance(rows, Windows):
        starts: list[list[int]] = tokens[:, : min(s.sample, s.length) // 4 + 1].tolist()
        return max(starts, key=lambda row: len(set(row)))  # Not a run of spaces.
    return tokens[0, : int((targets[0] != IGNORED).nonzero()[0]) + 1].tolist()


def _peak_bytes(mesh: Mesh) -> int:
    """The most that tensors took on a GPU, or else that the whole process took."""
    if mesh.device.type == "cuda":
        return torch.cuda.max_memory_allocated(mesh.device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
