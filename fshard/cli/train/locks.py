"""Locks between processes, for the run's folder and the token cache.

A lock lasts until its file is closed, so a process that is killed leaves none behind.
"""

import fcntl
from typing import IO, Any


def try_lock(file: IO[Any], *, shared: bool = False) -> bool:
    """False if another process has the lock. A file system without locks goes unguarded."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
