"""Paths as users write them, and the errors that the file system gives for them."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from fshard.utils.errors import FshardError

StrPath = str | os.PathLike[str]


def local_path(path: StrPath) -> Path:
    """`path`, with `~` expanded."""
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", os.fspath(path)):
        raise FshardError(
            f"{path} is a URL, and fshard reads and writes only files. Pass a folder on a file "
            "system that all ranks share, and copy it from there."
        )
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def explaining_os_errors(
    failure: str, remedy: str = "Use a writable directory with enough free space."
) -> Iterator[None]:
    """Turns an `OSError` within into an error of ours, with the system's reason in the middle."""
    try:
        yield
    except OSError as error:
        raise FshardError(f"{failure}: {error.strerror}. {remedy}") from error
