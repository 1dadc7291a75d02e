"""Nudges to Linux, without which CPU ranks lose much of a step."""

import contextlib
import ctypes
import mmap
import os
import platform
from collections.abc import Iterator

from torch import Tensor

_MAPPED_BYTES = 32 * 2**20
"""glibc maps a block this large afresh each time."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_malloc() -> None:
    """Has glibc keep up to 1 GiB of freed memory, unless the environment configures its malloc.

    A step frees all that it has made. glibc would give that back, for the next to fault in again.
    """
    configured = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    if configured or "malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # Setting either stops glibc from raising the first by itself, which it does up to 32 MiB.
        if mallopt(_M_MMAP_THRESHOLD, _MAPPED_BYTES):
            mallopt(_M_TRIM_THRESHOLD, 2**30)


def with_huge_pages(x: Tensor) -> Tensor:
    """Has a large tensor that is still untouched fault in 2 MiB at a time, and not 4 KiB."""
    if x.is_cpu and x.nbytes >= _MAPPED_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        start = ctypes.c_void_p(x.data_ptr() - x.data_ptr() % mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(x.nbytes), mmap.MADV_HUGEPAGE)
    return x


@contextlib.contextmanager
def sched_batch() -> Iterator[None]:
    """Threads started within inherit Linux's batch policy, so that waking preempts no one.

    Gloo's thread spins on a lock that a sender holds. With every core busy, it would otherwise
    preempt that very sender, and spin until its time slice ends.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
