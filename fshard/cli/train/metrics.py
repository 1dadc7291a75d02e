"""The metrics file: JSON Lines, with one row for each step, however often the run is resumed."""

import contextlib
import io
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path

from fshard.utils import FshardError

_BEGINNING = b'{"step": '
_ROW = re.compile(_BEGINNING + rb'[0-9]+(, "loss": .*"tokens_per_second"|[^\n]*\Z)')
"""A row of ours, perhaps cut short."""


def check_ours(path: Path, kept: int | None) -> None:
    """Raises if `rewind` would erase something else: any rows after step `kept`, if it is given."""
    with contextlib.suppress(OSError), path.open("rb") if path.is_file() else io.BytesIO() as file:
        start = file.readline(1000)
        if not (_BEGINNING.startswith(start) or _ROW.match(start)):
            raise FshardError(f"{path} holds something other than metrics. Name another --metrics.")
        if start and kept is not None:
            file.seek(_end_of(path, kept))
            if file.readline().endswith(b"\n"):
                raise FshardError(
                    f"{path} holds the metrics of another run, which this one would erase. Name "
                    "another --metrics, or remove that file."
                )


def rewind(path: Path, step: int) -> None:
    """Drops the rows after `step`, which a resumed run is about to write again."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        if path.is_file():
            os.truncate(path, _end_of(path, step))
    except OSError as error:
        raise _unwritable(path, error) from error


def append(path: Path, row: Mapping[str, float]) -> None:
    # JSON has no NaN.
    line = json.dumps({name: x if math.isfinite(x) else None for name, x in row.items()})
    try:
        with path.open("a") as file:
            file.write(line + "\n")
    except OSError as error:
        raise _unwritable(path, error) from error


def _end_of(path: Path, step: int) -> int:
    end = 0
    with path.open("rb") as file:
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                break
            end += len(line)
    return end


def _unwritable(path: Path, error: OSError) -> FshardError:
    return FshardError(f"Cannot write {path}: {error.strerror}. Pass --metrics a writable file.")
