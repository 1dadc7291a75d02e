"""What Linux says about this process and its loopback traffic."""

import ctypes
import gc
from pathlib import Path


def resident(field="VmHWM"):
    """The peak of resident memory in bytes; with "VmRSS", the present amount."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def forget_peak():
    """Returns freed memory to the system, and starts the peak again from what is left."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def loopback_bytes():
    lines = Path("/proc/net/dev").read_text().splitlines()
    return int(
        next(line for line in lines if line.split(":")[0].strip() == "lo").split(":")[1].split()[8]
    )
