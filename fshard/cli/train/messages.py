"""The phrases and errors that several parts of `fshard train` share."""

import contextlib
import importlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fshard import FshardError


def first_few(names: Iterable[object], most: int = 8) -> str:
    words = list(map(str, names))
    if len(words) <= most:
        return ", ".join(words)
    return f"{', '.join(words[:most])} and {len(words) - most} more"


def in_units(nbytes: float) -> str:
    unit, name = (2**30, "GiB") if nbytes >= 2**30 else (2**20, "MiB")
    return f"{nbytes / unit:.4g} {name}"


@contextlib.contextmanager
def writing(path: Path, remedy: str) -> Iterator[None]:
    """Reports an `OSError` in one line, with no traceback."""
    try:
        yield
    except OSError as error:
        raise FshardError(f"Cannot write {path}: {error.strerror}. {remedy}") from error


def require(module: str, purpose: str, extra: str = "hf") -> Any:
    """Imports a module of an extra, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FshardError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f"In a clone of fshard, run: pip install '.[{extra}]'"
        ) from error
