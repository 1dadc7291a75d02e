"""The folder of a run: `run.json` has the settings that it keeps, and `checkpoint` its state."""

import contextlib
import itertools
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import fshard
from fshard import Mesh
from fshard.checkpoint import atomic_io, manifest
from fshard.checkpoint.atomic_io import access_to, write_atomically, writing
from fshard.checkpoint.metadata import first_holder
from fshard.cli.train.config import Settings
from fshard.cli.train.logs import Display
from fshard.cli.train.trainer import State
from fshard.distributed.agreement.consistency import agree, all_gather_json, on_any_rank
from fshard.distributed.agreement.failure import all_or_none
from fshard.distributed.background import Pending, is_done
from fshard.sharding import pytree
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import local_tensor
from fshard.utils.errors import FshardError

RUNS = Path("fshard-runs")
"""Where a run with no --out gets a folder."""
_RECORD, _CHECKPOINT, _LOCK = "run.json", "checkpoint", "run.lock"
_LOGS, _FROZEN = "logs", "the frozen weights' checksum"
_MODELS = (
    *("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


def new_folder(mesh: Mesh) -> Path:
    """The first in `RUNS` that no other run has taken. Every rank calls this."""
    taken = None
    with all_or_none(mesh, "making a folder"):
        if mesh.rank == 0:
            taken = _take_a_number()
    return RUNS / str(all_gather_json(mesh, taken)[0])


def _take_a_number() -> str:
    try:
        RUNS.mkdir(exist_ok=True)
        for name in map(str, itertools.count(1)):
            with contextlib.suppress(FileExistsError):
                (RUNS / name).mkdir()
                break
    except OSError as error:
        raise FshardError(
            f"Cannot keep a run in {RUNS.absolute()}: {error.strerror}. Name a folder with --out."
        ) from error
    return name


def claim(
    folder: Path, record: dict[str, Any], mesh: Mesh, held: contextlib.ExitStack, *, resume: bool
) -> bool:
    """Makes `folder` the home of the run that `record` describes. True if it has a checkpoint."""
    with all_or_none(mesh, "locking the folder"):
        if mesh.rank == 0:
            refusal = f"Another run is using {folder}. Wait for it to end, or name another --out."
            held.enter_context(atomic_io.sole_writer(folder / _LOCK, refusal))
    with all_or_none(mesh, "looking for a checkpoint"):
        found = os.path.lexists(folder / _CHECKPOINT / manifest.NAME)
        if found and not resume:
            raise FshardError(
                f"{folder} already holds a checkpoint. Add --resume to continue that run, or name "
                "another --out."
            )
        if found:
            _check_same_run(folder, record)
        elif models := [name for name in _MODELS if (folder / name).exists()]:
            raise FshardError(
                f"{folder} holds a model ({models[0]}) and no checkpoint, so this run would "
                "overwrite it. Name another --out."
            )
    remedy = "Put --out where every host can see it."
    agree(mesh, [(f"the checkpoint in {folder}", "there" if found else "missing")], remedy)
    with all_or_none(mesh, "recording the settings"):
        if mesh.rank == 0 and not found:
            _write_record(folder, record | {_LOGS: []})
    return found


class Past(NamedTuple):
    """What an earlier start has left in a folder. `step` is that of its checkpoint, or 0."""

    record: dict[str, Any]
    step: int


def past_of(folder: Path | None) -> Past:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # `claim` reports these.
        if folder and (record := _saved_record(folder)):
            if not (folder / _CHECKPOINT / manifest.NAME).exists():
                return Past(record, 0)
            step = manifest.read(folder / _CHECKPOINT).leaves.get("step")
            numbers = {name: int(record[name]) for name in ("version", "--length")}
            return Past(record | numbers, step if isinstance(step, int) else 0)
    return Past({}, 0)


def logs_in(folder: Path, past: Past, path: Path) -> bool:
    """Whether the earlier start wrote to `path`. Older releases did not note where they wrote."""
    ours = _from(folder, path)
    return bool(past.record) and ours in past.record.get(_LOGS, [ours])


def note_logs(folder: Path, paths: Iterable[Path]) -> None:
    record = _saved_record(folder)
    logs = sorted({*record.get(_LOGS, ()), *(_from(folder, path) for path in paths)})
    if logs != record.get(_LOGS):
        _write_record(folder, record | {_LOGS: logs})


def check_frozen(folder: Path, frozen: Tree, mesh: Mesh) -> None:
    """A checkpoint has no frozen weights, and the model that gives them may have been replaced."""
    if not (leaves := pytree.leaves(frozen)):
        return
    # Sums of integers are exact, and so the same however the weights are sharded.
    sums = [_sum_of_bytes(x) if first_holder(x, mesh) == mesh.rank else 0 for x in leaves]
    totals = list(map(sum, zip(*all_gather_json(mesh, sums), strict=True)))
    checksum = f"{zlib.crc32(repr(totals).encode()):08x}"
    with all_or_none(mesh, "comparing the frozen weights"):
        if mesh.rank == 0:
            record = _saved_record(folder)
            if _FROZEN not in record:
                _write_record(folder, record | {_FROZEN: checksum})
            elif record[_FROZEN] != checksum:
                raise FshardError(
                    f"The weights of {record['--model']} have changed since the run in {folder} "
                    "began. Restore that model, or name another --out."
                )


def _sum_of_bytes(x: Any) -> int:
    pieces = local_tensor(x).reshape(-1).view(torch.uint8).split(2**24)
    return int(sum(piece.sum() for piece in pieces))


def _from(folder: Path, path: Path) -> str:
    """Relative, so that they can move together."""
    return os.path.relpath(path.resolve(), folder.resolve())


def _write_record(folder: Path, record: dict[str, Any]) -> None:
    write_atomically(folder / _RECORD, json.dumps(record, indent=2).encode())


def _saved_record(folder: Path) -> dict[str, Any]:
    return {"version": 1} | dict(json.loads((folder / _RECORD).read_bytes()))


def earlier_attempt() -> str | None:
    """If torchrun restarted this rank after an attempt that got to train, its folder, if any."""
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        return None
    if (note := _launch_note()) is None:
        return ""
    return note.read_text() if note.exists() else None


def note_attempt(folder: Path | None) -> None:
    if (note := _launch_note()) is not None:
        with contextlib.suppress(OSError):
            note.write_text(str(folder or ""))


def _launch_note() -> Path | None:
    """A file beside torchrun's own for each attempt, in a folder that is new at each launch."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return error_file.parents[2] / "fshard-trains" if len(error_file.parents) > 2 else None


def save(folder: Path, state: State, step: int) -> Pending:
    pending: Pending = fshard.save(folder / _CHECKPOINT, _contents(state, step), background=True)
    return pending


def set_aside(folder: Path) -> None:
    """Links the present checkpoint, if there is one, into a folder named after its step."""
    newest = folder / _CHECKPOINT
    if not (newest / manifest.NAME).exists():
        return
    saved = manifest.read(newest)
    older = folder / f"{_CHECKPOINT}-{saved.leaves['step']}"
    try:
        older.mkdir(0o700, exist_ok=True)
        for name in (*(file.name for file in saved.files), manifest.NAME):
            (older / name).unlink(missing_ok=True)
            os.link(newest / name, older / name)
        if access := access_to([newest]):
            access.grant(older)
    except OSError as error:
        raise FshardError(
            f"Cannot keep {older}: {error.strerror}. --keep needs a file system with hard links."
        ) from error


def prune(folder: Path, keep: int) -> None:
    """Leaves `keep` checkpoints, counting the newest."""
    names = (re.fullmatch(f"{_CHECKPOINT}-([0-9]+)", name) for name in os.listdir(folder))
    older = [folder / name[0] for name in sorted(filter(None, names), key=lambda x: -int(x[1]))]
    for stale in [path for path in older if (path / manifest.NAME).exists()][keep - 1 :]:
        with writing(stale):
            shutil.rmtree(stale)


def load(folder: Path, like: State) -> tuple[State, int]:
    found = fshard.load(folder / _CHECKPOINT, _contents(like, 0))
    return State(found["params"], found["moments"], like.frozen), found["step"]


def _contents(state: State, step: int) -> dict[str, Any]:
    """The step is all that data order and dropout need. Frozen weights come from the model."""
    return {"params": state.params, "moments": state.moments, "step": step}


def _check_same_run(folder: Path, record: dict[str, Any]) -> None:
    try:
        saved = _saved_record(folder)
    except (OSError, ValueError, TypeError) as error:
        raise FshardError(
            f"Cannot read the run's settings from {folder / _RECORD}: {error}. Restore that file, "
            "or name another --out."
        ) from error

    def shown(value: Any) -> Any:
        return "unset" if value is None else value

    def is_same(name: str, old: Any, new: Any) -> bool:
        folders = name == "--model" and all(x and os.path.isdir(x) for x in (old, new))
        return bool(old == new or (folders and os.path.samefile(old, new)))

    differences = [
        f"{name} was {shown(saved.get(name))} and is now {shown(value)}"
        for name, value in record.items()
        if not is_same(name, saved.get(name), value)
    ]
    if differences:
        raise FshardError(
            f"The checkpoint in {folder} is of another run: {'; '.join(differences)}. Pass what "
            "it was started with, or name another --out."
        )


# The checkpoints of `fshard train`, which are written while it trains.


class Saver:
    """Has one save under way at most. Every rank calls each method."""

    def __init__(self, mesh: Mesh, settings: Settings, display: Display) -> None:
        self._mesh, self._display = mesh, display
        self._out, self._keep = settings.out, settings.keep
        self._pending: tuple[Pending, int] | None = None

    def start(self, state: State, step: int) -> None:
        assert self._out is not None
        self.finish()
        with all_or_none(self._mesh, "keeping a checkpoint"):
            if self._mesh.rank == 0 and (self._keep or 1) > 1:
                set_aside(self._out)
        self._pending = save(self._out, state, step), step

    def poll(self) -> None:
        """Reports a save that has ended, so that a full disk stops the run at once."""
        if self._pending and not on_any_rank(self._mesh, "a save", not is_done(self._pending[0])):
            self.finish()

    def finish(self) -> None:
        if self._pending is None or self._out is None:
            return
        (pending, step), self._pending = self._pending, None
        pending.wait()
        with all_or_none(self._mesh, "removing old checkpoints"):
            if self._mesh.rank == 0 and self._keep:
                prune(self._out, self._keep)
        self._display.say("saved", f"step {step} in {self._out}", style="green")

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        """A run that fails keeps its folder locked until its last save has ended."""
        with contextlib.suppress(Exception):
            if self._pending is not None:
                self._pending[0].wait()
