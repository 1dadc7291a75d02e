"""Memory off the device: pinned host memory, and memory-mapped files."""

import collections
import contextlib
import ctypes
import functools
import glob
import mmap
import os
import tempfile
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fshard.core.context import TensorMeta, recorder
from fshard.core.layout import Layout
from fshard.utils import torch_compat
from fshard.utils.errors import leaf
from fshard.utils.paths import explaining_os_errors


def allocate(like: Tensor, layout: Layout, *, for_download: bool = False) -> Tensor:
    """An empty contiguous tensor of the size and dtype of `like`, where `layout` places it.

    `for_download` is as for `empty`.
    """
    if layout.offload is not None and layout.offload.directory is not None and like.numel():
        return _mapped(like, layout.offload.directory, layout.path)
    if layout.offload is not None and layout.mesh.device.type == "cuda":
        return empty(like, layout.mesh.device, for_download=for_download)
    return torch.empty(like.shape, dtype=like.dtype, device=layout.device)


def _mapped(like: Tensor, directory: str, path: str) -> Tensor:
    """The file loses its name at once, so it goes with the tensor, or with a killed process."""
    remedy = "Offload to a writable directory with enough free space."
    with explaining_os_errors(
        f"Cannot put {like.nbytes} bytes of {leaf(path)} in {directory}", remedy
    ):
        os.makedirs(directory, exist_ok=True)
        _sweep(directory)
        descriptor, name = tempfile.mkstemp(".shard", "fshard-", directory)
        with open(descriptor, "wb") as file:
            try:
                file.truncate(like.nbytes)
                flat = torch.from_file(name, True, like.numel(), dtype=like.dtype, device="cpu")
            finally:
                _remove(name)
            # Reserve the blocks now: on a full disk, a write through the map would kill us.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(descriptor, 0, like.nbytes)
            else:
                file.write(bytes(like.nbytes))
    return flat.view(like.shape).detach()


@functools.cache
def _sweep(directory: str) -> None:
    """Removes the files of processes that were killed before they could. A map needs no name."""
    for name in glob.glob("fshard-????????.shard", root_dir=directory):
        _remove(os.path.join(directory, name))


def _remove(name: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(name)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _advise(x: Tensor, advice: int) -> int:
    """Advises the kernel on the pages of `x`, if it is on disk. Returns their size."""
    storage = torch_compat.bare(x).untyped_storage()
    # Only a shared map of a file has a name. Dropping the pages of any other memory would zero it.
    if storage.device.type != "cpu" or storage.filename is None:
        return 0
    _libc().madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), advice)
    return storage.nbytes()


def read_ahead(*xs: Tensor) -> None:
    """Has the kernel begin to read those of `xs` that are on disk."""
    for x in xs:
        _advise(x, mmap.MADV_WILLNEED)


def release(*xs: Tensor) -> None:
    """Lets the pages of tensors on disk leave this process. Others are left alone."""
    if recorder.get() is not None:  # A plan has releases of its own.
        return
    released = sum(_advise(x, mmap.MADV_DONTNEED) for x in xs)
    # glibc cannot reuse the hole of one aligned block for the next of that size, so the copies that
    # pass through memory would stay resident, and add up to the model.
    if released >= 2**20 and hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


@dataclass(frozen=True)
class Duplicate:
    """Copies a tensor to fresh memory where `layout` places it."""

    layout: Layout

    def __call__(self, x: Tensor) -> list[Tensor]:
        copy = allocate(x, self.layout).copy_(x)
        release(x, copy)
        return [copy]


def duplicate(x: Tensor, layout: Layout | None) -> Tensor:
    """A contiguous copy of `x` to update in place. A plan skips the copy if `x` was donated."""
    if layout is None or layout.offload is None:
        return x.clone(memory_format=torch.contiguous_format)
    active = recorder.get()
    if active is None:
        return Duplicate(layout)(x)[0]
    return active.call(Duplicate(layout), [x], [TensorMeta(x.shape, x.dtype, layout.device)])[0]


SMALL = 2**16
"""Smaller blocks are left to torch."""
_PRECISION = 6
"""A block's size is rounded up to this many bits, which wastes at most one part in 32."""

_Free = collections.deque[tuple[int, torch.cuda.Event]]
_free: dict[tuple[torch.device, int], _Free] = collections.defaultdict(collections.deque)
"""By GPU and size, oldest first: each block's address, and the point after its last use."""
_from_torch: list[Tensor] = []
"""Keeps alive the blocks that torch made in place of the CUDA runtime."""


def empty(like: Tensor, gpu: torch.device, *, for_download: bool) -> Tensor:
    """A contiguous tensor in pinned memory, of the size and dtype of `like`.

    torch rounds each pinned block up to a power of two, which for some models nearly doubles the
    host memory of a run. So large blocks come from the CUDA runtime itself. Pinning is slow and
    unpinning waits for the device, so, as in torch, a block that is freed is kept for the next use.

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
