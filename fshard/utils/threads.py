"""A number of CPU threads that does not depend on the number of ranks."""

import contextlib
import os
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def fixed_threads() -> Iterator[None]:
    """Kernels split their sums among threads, and launchers share out a host's cores among ranks.

    So within, torch uses one thread, unless `OMP_NUM_THREADS` has chosen for every launcher.
    """
    before = torch.get_num_threads()
    if before == 1 or os.environ.get("OMP_NUM_THREADS"):
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
