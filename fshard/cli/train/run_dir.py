"""The folder of a run: `run.json` has the settings that it keeps, and `checkpoint` its state.

Rank 0 alone changes the folder, apart from the shards that `fshard.save` writes.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

import fshard
from fshard import FshardError, Mesh, Sharded
from fshard.cli.train import ranks
from fshard.cli.train.config import Settings
from fshard.cli.train.data.cache import Tokens
from fshard.cli.train.locks import try_lock
from fshard.cli.train.logs import Display
from fshard.cli.train.messages import writing
from fshard.cli.train.trainer import TrainState

RUNS = Path("fshard-runs")
"""Where a run with no --out gets a folder."""
VERSION = 3
"""That of a new run. One of version 1 began with no router loss, and read CSV as plain text. One
of version 2 trained on whatever the template wrote for a finished conversation."""
DATA_CHECKSUM = "the data's checksum"
_LOGS, _FROZEN_CHECKSUM = "logs", "the frozen weights' checksum"
_TOKENS_CHECKSUM = "the tokens' checksum"
_RECORD, _CHECKPOINT, _LOCK = "run.json", "checkpoint", "run.lock"
_MANIFEST = "fshard-manifest.json"
"""Its format is public: see docs/checkpoint-format.md."""
_MODELS = (
    *("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
_OTHER_FOLDER = "Use a writable directory with enough free space."


def new_folder(mesh: Mesh) -> Path:
    """The first in `RUNS` that no other run has taken. Every rank calls this."""
    with ranks.all_or_none(mesh):
        taken = _take_a_number() if mesh.rank == 0 else None
    return RUNS / str(ranks.broadcast(mesh, taken))


def _take_a_number() -> str:
    with writing(RUNS.absolute(), "Name a folder with --out."):
        RUNS.mkdir(exist_ok=True)
        for name in map(str, itertools.count(1)):
            with contextlib.suppress(FileExistsError):
                (RUNS / name).mkdir()
                break
    return name


def claim(
    folder: Path, record: dict[str, Any], mesh: Mesh, held: contextlib.ExitStack, *, resume: bool
) -> bool:
    """Makes `folder` the home of the run that `record` describes. True if it has a checkpoint."""
    with ranks.all_or_none(mesh):
        if mesh.rank == 0:
            held.enter_context(_locked(folder))
    with ranks.all_or_none(mesh):
        found = os.path.lexists(folder / _CHECKPOINT / _MANIFEST)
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
    seen = {f"The checkpoint in {folder}": "there" if found else "missing"}
    ranks.check_same(mesh, seen, "Put --out where every host can see it.")
    with ranks.all_or_none(mesh):
        if mesh.rank == 0 and not found:
            _write_record(folder, record | {"version": VERSION, _LOGS: []})
    return found


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with writing(folder, _OTHER_FOLDER):
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / _LOCK).open("a")
    with file:
        # A file with no links has just been removed by the run that held it.
        if not try_lock(file) or not os.fstat(file.fileno()).st_nlink:
            raise FshardError(
                f"Another run is using {folder}. Wait for it to end, or name another --out."
            )
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                (folder / _LOCK).unlink()


class EarlierStart(NamedTuple):
    """What an earlier start has left in a folder. `step` is that of its checkpoint, or 0."""

    record: dict[str, Any]
    step: int

    @property
    def is_lenient(self) -> bool:
        """Whether it began before lost words were refused. Its data can no longer be mended."""
        return self.step > 0 and self.record["version"] in (1, 2)

    def logged_to(self, folder: Path, path: Path) -> bool:
        """A record that lists no logs at all may have used any."""
        ours = _relative(path, folder)
        return bool(self.record) and ours in self.record.get(_LOGS, [ours])


def earlier_start(folder: Path | None) -> EarlierStart:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # `claim` reports these.
        if folder:
            record = _saved_record(folder)
            record["--length"] = int(record["--length"])
            saved = (folder / _CHECKPOINT / _MANIFEST).exists()
            return EarlierStart(record, _read_manifest(folder).step if saved else 0)
    return EarlierStart({}, 0)


class _Newest(NamedTuple):
    """The run's newest checkpoint: its step, the names of its data files, and its leaves' paths."""

    step: int
    files: list[str]
    paths: set[str]


def _read_manifest(folder: Path) -> _Newest:
    manifest = json.loads((folder / _CHECKPOINT / _MANIFEST).read_bytes())
    leaves, files = manifest["leaves"], [x["name"] for x in manifest["files"]]
    return _Newest(int(leaves["step"]["value"]), files, set(leaves))


def note_logs(folder: Path, paths: Iterable[Path]) -> None:
    record = _saved_record(folder)
    logs = sorted({*record.get(_LOGS, ()), *(_relative(path, folder) for path in paths)})
    if logs != record.get(_LOGS):
        _write_record(folder, record | {_LOGS: logs})


def note_tokens(folder: Path, data: Tokens, display: Display) -> None:
    """Says once if the same data now gives other tokens than when the run last started."""
    record = _saved_record(folder)
    if (before := record.get(_TOKENS_CHECKSUM)) == data.digest:
        return
    if before or (data.revised and record["version"] in (1, 2)):
        display.warn(
            "resuming", "this run's tokens have changed since it began, so its loss may jump"
        )
    _write_record(folder, record | {_TOKENS_CHECKSUM: data.digest})


def check_frozen(folder: Path, frozen: dict[str, Sharded], mesh: Mesh) -> None:
    """A checkpoint has no frozen weights, and the model that gives them may have been replaced."""
    if not frozen:
        return
    totals = _sums_of_bytes([frozen[name] for name in sorted(frozen)], mesh)
    checksum = f"{zlib.crc32(repr(totals).encode()):08x}"
    with ranks.all_or_none(mesh):
        if mesh.rank == 0:
            record = _saved_record(folder)
            if _FROZEN_CHECKSUM not in record:
                _write_record(folder, record | {_FROZEN_CHECKSUM: checksum})
            elif record[_FROZEN_CHECKSUM] != checksum:
                raise FshardError(
                    f"The weights of {record['--model']} have changed since the run in {folder} "
                    "began. Restore that model, or name another --out."
                )


def _sums_of_bytes(weights: list[Sharded], mesh: Mesh) -> list[int]:
    """Sums of integers are exact, and so the same however the weights are sharded."""
    own = []
    for x in weights:
        pieces = x.local.reshape(-1).view(torch.uint8).split(2**24)
        own.append([int(sum(piece.sum() for piece in pieces)), x.local.numel()])
    sums = fshard.psum(torch.tensor(own), mesh).tolist()
    # A shard that several ranks hold has been counted by each.
    return [
        total * x.numel() // max(count, 1) for x, (total, count) in zip(weights, sums, strict=True)
    ]


def _relative(path: Path, folder: Path) -> str:
    """A run's folder and its logs can then be moved together."""
    return os.path.relpath(path.resolve(), folder.resolve())


def _write_record(folder: Path, record: dict[str, Any]) -> None:
    path, draft = folder / _RECORD, folder / f"{_RECORD}.partial"
    with writing(path, _OTHER_FOLDER), draft.open("w") as file:
        if path.exists():
            _copy_access(path, draft)
        json.dump(record, file, indent=2)
        file.flush()
        os.fsync(file.fileno())
        draft.replace(path)


def _copy_access(source: Path, target: Path) -> None:
    """The user may have made `source` private, or given it to a group."""
    with contextlib.suppress(OSError):  # Some file systems have no modes or groups.
        target.chmod(source.stat().st_mode & 0o700)
        os.chown(target, -1, source.stat().st_gid)
        shutil.copymode(source, target)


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


def _set_aside(folder: Path) -> None:
    """Links the present checkpoint, if there is one, into a folder named after its step."""
    newest = folder / _CHECKPOINT
    if not (newest / _MANIFEST).exists():
        return
    step, names, _ = _read_manifest(folder)
    older = folder / f"{_CHECKPOINT}-{step}"
    with writing(older, "--keep needs a file system with hard links."):
        older.mkdir(0o700, exist_ok=True)
        for name in (*names, _MANIFEST):
            (older / name).unlink(missing_ok=True)
            os.link(newest / name, older / name)
        _copy_access(newest, older)


def _prune(folder: Path, keep: int) -> None:
    """Leaves `keep` checkpoints, counting the newest."""
    names = (re.fullmatch(f"{_CHECKPOINT}-([0-9]+)", name) for name in os.listdir(folder))
    older = [folder / name[0] for name in sorted(filter(None, names), key=lambda x: -int(x[1]))]
    for stale in [path for path in older if (path / _MANIFEST).exists()][keep - 1 :]:
        with writing(stale, _OTHER_FOLDER):
            shutil.rmtree(stale)


def load(folder: Path, like: TrainState) -> tuple[TrainState, int]:
    """A checkpoint may hold a vision tower, which is frozen. The model's own is taken instead."""
    stored = set[str]()
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # `load` reports these.
        stored = _read_manifest(folder).paths
    strict = not any(f"params.{name}" in stored for name in like.frozen)
    found = fshard.load(folder / _CHECKPOINT, _contents(like, 0), strict=strict)
    return TrainState(found["params"], found["moments"], like.frozen), found["step"]


def _contents(state: TrainState, step: int) -> dict[str, Any]:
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
    if not differences:
        return
    remedy = "Pass what it was started with, or name another --out."
    if saved["version"] == 1 and saved.get(DATA_CHECKSUM) != record.get(DATA_CHECKSUM):
        remedy += " If its data is a .csv or .tsv file, it read that as text: rename it to .txt."
    raise FshardError(
        f"The checkpoint in {folder} is of another run: {'; '.join(differences)}. {remedy}"
    )


class Saver:
    """Writes checkpoints while the run trains, one at a time. Every rank calls each method."""

    def __init__(self, mesh: Mesh, settings: Settings, display: Display) -> None:
        self._mesh, self._display = mesh, display
        self._out, self._keep = settings.out, settings.keep
        # A save can only be waited for. A thread does that, so that the run can ask if it is done.
        self._waiter = ThreadPoolExecutor(1)
        self._pending: tuple[Future[None], int] | None = None

    def start(self, state: TrainState, step: int) -> None:
        assert self._out is not None
        self.finish()
        with ranks.all_or_none(self._mesh):
            if self._mesh.rank == 0 and (self._keep or 1) > 1:
                _set_aside(self._out)
        save = fshard.save(self._out / _CHECKPOINT, _contents(state, step), background=True)
        self._pending = self._waiter.submit(save.wait), step

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending[0].done()

    def finish(self) -> None:
        """Waits for the last save, if there is one, and raises if it has failed."""
        if self._pending is None or self._out is None:
            return
        (saved, step), self._pending = self._pending, None
        saved.result()
        with ranks.all_or_none(self._mesh):
            if self._mesh.rank == 0 and self._keep:
                _prune(self._out, self._keep)
        self._display.say("saved", f"step {step} in {self._out}", style="green")

    def close(self) -> None:
        """Waits without raising, so that a failed run holds its lock until it has saved."""
        self._waiter.shutdown()
