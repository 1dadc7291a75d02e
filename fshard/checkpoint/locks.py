"""Keeps writers out of each other's way, and a reader's files from being removed.

Locks are on files, since one on a directory does not reach other hosts over NFS. A file system
without locks goes unguarded.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from fshard.checkpoint.atomic_io import writing
from fshard.distributed.forks import keep_from_children
from fshard.utils import FshardError

NAME = "fshard.lock"
"""The file that a folder's writer locks."""


class Busy(Exception):
    """Another process holds the lock."""


@contextlib.contextmanager
def locked(path: Path, flags: int, *, shared: bool = False) -> Iterator[int]:
    """The descriptor of `path`, opened with `flags` and locked."""
    try:
        import fcntl
    except ImportError:
        raise FshardError(
            "save locks and syncs a directory, which takes Linux or macOS. On Windows, use WSL."
        ) from None
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)
    try:
        keep_from_children(descriptor)  # Else a data loader's would hold the lock.
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Busy from None
        except OSError:
            pass
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def sole_writer(file: Path, refusal: str) -> Iterator[None]:
    """Holds a lock on `file`, which exists only meanwhile."""
    with contextlib.ExitStack() as held:
        try:
            with writing(file.parent):
                file.parent.mkdir(parents=True, exist_ok=True)
                descriptor = held.enter_context(locked(file, os.O_RDWR | os.O_CREAT))
                if not file.exists() or not os.path.samestat(os.fstat(descriptor), file.stat()):
                    raise Busy  # Its last holder has just removed it.
        except Busy:
            raise FshardError(refusal) from None
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.unlink(file)
