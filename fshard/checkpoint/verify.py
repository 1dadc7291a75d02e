"""Checks a checkpoint's files against its manifest. Ranks that see the same copy share the work."""

import hashlib
import os
import socket
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from fshard.checkpoint import manifest
from fshard.checkpoint.atomic_io import damaged, reading
from fshard.checkpoint.manifest import File, Manifest
from fshard.core import Mesh
from fshard.distributed import all_gather_json, all_or_none


def verify(folder: Path, saved: Manifest, read: Collection[int], mesh: Mesh) -> None:
    """Verifies every file, and each copy of it that a rank will `read`."""
    with all_or_none(mesh, "finding a checkpoint"):
        status = folder.stat()
    copy = [socket.gethostname(), status.st_dev, status.st_ino]
    needed = sorted({*read, *range(mesh.rank, len(saved.files), mesh.size)})
    readers: dict[int, list[int]] = {}
    for rank, (theirs, numbers) in enumerate(all_gather_json(mesh, [copy, needed])):
        for number in numbers if theirs == copy else ():
            readers.setdefault(number, []).append(rank)
    load = Counter[int]()
    with all_or_none(mesh, "verifying a checkpoint"):
        for number, ranks in sorted(readers.items(), key=lambda entry: len(entry[1])):
            load[chosen := min(ranks, key=load.__getitem__)] += 1
            if chosen == mesh.rank:
                _verify(folder, saved.files[number])


def _verify(folder: Path, expected: File) -> None:
    path = folder / expected.name
    with reading(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size != expected.size:
            claim = f"{manifest.NAME} says {expected.size!s:.20}"
            raise damaged(path, f"it has {size} bytes, where {claim}")
        if hashlib.file_digest(file, "sha256").hexdigest() != expected.sha256:
            raise damaged(path, f"its checksum is not the one in {manifest.NAME}")
