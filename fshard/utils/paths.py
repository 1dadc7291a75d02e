"""Paths as users write them."""

import os
import re
from pathlib import Path

from fshard.utils.errors import FshardError

StrPath = str | os.PathLike[str]


def local_path(path: StrPath, *, reading: bool = False) -> Path:
    """`path`, with `~` expanded. Older releases took it and URLs literally, so a reader may too."""
    given, expanded = Path(path), Path(os.path.expanduser(path))
    is_url = re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+:/", os.fspath(path))
    if reading and given.exists() and (is_url or not expanded.exists()):
        return given
    if is_url:
        raise FshardError(
            f"{path} is a URL, and fshard reads and writes only files. Pass a folder on a file "
            "system that all ranks share, and copy it from there."
        )
    return expanded
