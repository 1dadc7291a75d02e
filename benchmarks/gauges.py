"""This process's memory, and the loopback traffic, as Linux and torch's allocator count them."""

import ctypes
import gc
import itertools
from collections.abc import Callable
from pathlib import Path

from torch.profiler import ProfilerActivity, profile


def resident(field: str = "VmHWM") -> int:
    """The peak of resident memory in bytes; with "VmRSS", the present amount."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def return_freed_memory() -> None:
    ctypes.CDLL(None).malloc_trim(0)


def forget_peak() -> None:
    """Returns freed memory to the system, and starts the peak again from what is left."""
    gc.collect()
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")


def loopback_bytes() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return int(
        next(line for line in lines if line.split(":")[0].strip() == "lo").split(":")[1].split()[8]
    )


def allocated(work: Callable[[], object]) -> int:
    """The most that torch's allocator holds during `work`, beyond what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
