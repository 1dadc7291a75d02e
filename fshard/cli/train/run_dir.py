"""The folder of a run: `run.json` has the settings that it keeps, and `checkpoint` its state."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

import fshard
from fshard import Mesh
from fshard.checkpoint import locks, manifest, write_atomically
from fshard.checkpoint.atomic_io import writing
from fshard.cli.train.step import State
from fshard.distributed import agree, all_or_none
from fshard.distributed.background import Pending
from fshard.utils import FshardError

_RECORD, _CHECKPOINT, _LOCK = "run.json", "checkpoint", "run.lock"
_MODELS = (
    *("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


def claim(
    folder: Path, record: dict[str, Any], mesh: Mesh, held: contextlib.ExitStack, *, resume: bool
) -> bool:
    """Makes `folder` the home of the run that `record` describes. True if it has a checkpoint."""
    with all_or_none(mesh, "locking the folder"):
        if mesh.rank == 0:
            refusal = f"Another run is using {folder}. Wait for it to end, or name another --out."
            held.enter_context(locks.sole_writer(folder / _LOCK, refusal))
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
            write_atomically(folder / _RECORD, json.dumps(record, indent=2).encode())
        if (note := _launch_note()) is not None:
            with contextlib.suppress(OSError):
                note.touch()
    return found


def version_of(folder: Path) -> int | None:
    """The `Settings.version` of the run whose checkpoint is in `folder`, if there is one."""
    with contextlib.suppress(OSError, ValueError, TypeError):  # `claim` reports these.
        if (folder / _CHECKPOINT / manifest.NAME).exists():
            return int(_saved_record(folder)["version"])
    return None


def _saved_record(folder: Path) -> dict[str, Any]:
    return {"version": 1} | dict(json.loads((folder / _RECORD).read_bytes()))


def is_restart() -> bool:
    """Whether torchrun has started this rank again, after an attempt that got to train."""
    note = _launch_note()
    again = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    return again and (note is None or note.exists())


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
        older.mkdir(exist_ok=True)
        for name in (*(file.name for file in saved.files), manifest.NAME):
            (older / name).unlink(missing_ok=True)
            os.link(newest / name, older / name)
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
