"""The folder of a run: `run.json` has the settings that it keeps, and `checkpoint` its state."""

import json
import os
from pathlib import Path
from typing import Any

import fshard
from fshard import Mesh
from fshard.checkpoint import manifest, write_atomically
from fshard.cli.train.step import State
from fshard.distributed import agree, all_or_none
from fshard.utils import FshardError

_RECORD, _CHECKPOINT = "run.json", "checkpoint"


def claim(folder: Path, record: dict[str, Any], mesh: Mesh, *, resume: bool) -> bool:
    """Makes `folder` the home of the run that `record` describes. True if it has a checkpoint."""
    with all_or_none(mesh, "looking for a checkpoint"):
        found = os.path.lexists(folder / _CHECKPOINT / manifest.NAME)
        if found and not resume:
            raise FshardError(
                f"{folder} already holds a checkpoint. Add --resume to continue that run, or name "
                "another --out."
            )
        if found:
            _check_same_run(folder, record)
    remedy = "Put --out where every host can see it."
    agree(mesh, [(f"the checkpoint in {folder}", "there" if found else "missing")], remedy)
    with all_or_none(mesh, "recording the settings"):
        if mesh.rank == 0 and not found:
            write_atomically(folder / _RECORD, json.dumps(record, indent=2).encode())
    return found


def save(folder: Path, state: State, step: int) -> None:
    fshard.save(folder / _CHECKPOINT, _contents(state, step))


def load(folder: Path, like: State) -> tuple[State, int]:
    found = fshard.load(folder / _CHECKPOINT, _contents(like, 0))
    return State(found["params"], found["moments"], like.frozen), found["step"]


def _contents(state: State, step: int) -> dict[str, Any]:
    """The step is all that data order and dropout need. Frozen weights come from the model."""
    return {"params": state.params, "moments": state.moments, "step": step}


def _check_same_run(folder: Path, record: dict[str, Any]) -> None:
    try:
        saved = dict(json.loads((folder / _RECORD).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise FshardError(
            f"Cannot read the run's settings from {folder / _RECORD}: {error}. Restore that file, "
            "or name another --out."
        ) from error

    def shown(value: Any) -> Any:
        return "unset" if value is None else value

    differences = [
        f"{name} was {shown(saved.get(name))} and is now {shown(value)}"
        for name, value in record.items()
        if saved.get(name) != value
    ]
    if differences:
        raise FshardError(
            f"The checkpoint in {folder} is of another run: {'; '.join(differences)}. Pass what "
            "it was started with, or name another --out."
        )
