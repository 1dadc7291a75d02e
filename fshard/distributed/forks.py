"""Keeps connections out of forked children, such as a data loader's.

A child that outlived a killed rank would hold them open, and the other ranks would wait for it.
"""

import contextlib
import os
import stat
from collections.abc import Iterator

_ours: dict[int, int] = {}
"""The inode of each descriptor, by which to tell that its number has not been reused."""


def keep_from_children(descriptor: int) -> None:
    _ours[descriptor] = os.fstat(descriptor).st_ino


@contextlib.contextmanager
def opening_connections() -> Iterator[None]:
    """Applies `keep_from_children` to the sockets and pipes opened within. gloo hides its own."""
    before = _connections()
    yield
    _ours.update(_connections().items() - before.items())


def _connections() -> dict[int, int]:
    found = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode):
                found[descriptor] = status.st_ino
    return found


def _disconnect() -> None:
    """The numbers stay taken, since their owners may yet close them."""
    for descriptor, inode in _ours.items():
        with contextlib.suppress(OSError):
            if os.fstat(descriptor).st_ino == inode:
                with open(os.devnull) as nothing:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)
    _ours.clear()


os.register_at_fork(after_in_child=_disconnect)
