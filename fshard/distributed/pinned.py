"""Pinned memory for shards, in blocks that fit them.

torch rounds each pinned block up to a power of two, which for some models nearly doubles the host
memory that a run takes. So large blocks come from the CUDA runtime itself. Pinning is slow and
unpinning waits for the device, so, as in torch, a block that is freed is kept for the next use.
"""

import collections
import ctypes
import weakref
from typing import Any

import torch
from torch import Tensor

SMALL = 2**16
"""Smaller blocks are left to torch."""
_PRECISION = 6
"""A block's size is rounded up to this many bits, which wastes at most one part in 32."""

_Free = collections.deque[tuple[int, torch.cuda.Event]]
_free: dict[tuple[torch.device, int], _Free] = collections.defaultdict(collections.deque)
"""By GPU and size, oldest first: each block's address, and the point after its last use."""
_from_torch: list[Tensor] = []


def empty(like: Tensor, gpu: torch.device, *, for_download: bool) -> Tensor:
    """A contiguous tensor of the size and dtype of `like`, with a storage of its own.

    With `for_download`, the first to write it must be a copy that follows the current stream's
    work. It can then take a block that this work is still reading, which the host could not.
    """
    if like.nbytes < SMALL:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)
    unit = 1 << max(like.nbytes.bit_length() - _PRECISION, 0)
    size = -(-like.nbytes // unit) * unit
    free = _free[gpu, size]
    if free and for_download:
        address, _ = free.pop()
    elif free and free[0][1].query():
        address, _ = free.popleft()
    else:
        address = _pin(size)
    block = (ctypes.c_byte * like.nbytes).from_address(address)
    weakref.finalize(block, _give_back, free, address, gpu).atexit = False
    return torch.frombuffer(block, dtype=like.dtype).view(like.shape).detach()


def _give_back(free: _Free, address: int, gpu: torch.device) -> None:
    free.append((address, torch.cuda.current_stream(gpu).record_event()))


def _pin(size: int) -> int:
    """The address of a new block. torch makes it where the runtime is not at hand, or fails."""
    allocate: Any = getattr(ctypes.CDLL(None), "cudaHostAlloc", None)
    address = ctypes.c_void_p()
    if allocate and allocate(ctypes.byref(address), ctypes.c_size_t(size), 0) == 0:
        return address.value or 0
    _from_torch.append(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True))
    return _from_torch[-1].data_ptr()
