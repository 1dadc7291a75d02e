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


def surely_allocated(work: Callable[[], object]) -> int:
    """At most `allocated`. The profiler misses frees on gloo's threads, so that gloo's own
    collectives seem to leak. This leaves out each block whose free was not seen."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events, live, changes = list(profiler.profiler.kineto_results.experimental_event_tree()), {}, []
    for event in events:
        events += event.children
    for event in sorted((e for e in events if e.name == "[memory]"), key=lambda e: e.start_time_ns):
        address, change = (
            event.extra_fields.ptr,
            (event.start_time_ns, event.extra_fields.alloc_size),
        )
        if change[1] > 0:
            live[address] = change
        elif address in live:
            changes += [live.pop(address), change]
    return max(itertools.accumulate(nbytes for _, nbytes in sorted(changes)))
