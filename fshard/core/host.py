"""Two nudges to Linux, without which CPU ranks lose much of a small step."""

import contextlib
import os
from collections.abc import Iterator

import torch


def keep_heap_pages() -> None:
    """Allocates and frees one large block, without touching it.

    glibc returns spare heap to the system beyond twice the largest block that it has freed. With
    only small tensors, every step would give its buffers back and fault them in again.
    """
    torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")


@contextlib.contextmanager
def new_threads_wait_their_turn() -> Iterator[None]:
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
