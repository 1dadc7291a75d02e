"""What the null device has been asked to do."""

import contextlib
import ctypes
from typing import NamedTuple

_native = ctypes.CDLL("libcuda.so.1")
_native.null_take_log.restype = ctypes.c_char_p

fill = ctypes.c_long.in_dll(_native, "null_fill")
"""The byte that a read of device memory gives."""
pinned_bytes = ctypes.c_long.in_dll(_native, "null_pinned_bytes")
_logging = ctypes.c_long.in_dll(_native, "null_logging")


class Call(NamedTuple):
    kind: str
    """"launch" (a kernel, a copy or a group of collectives), "wait", "nccl" or "pin"."""
    name: str
    nbytes: int


class Log(list):
    def names(self, kind):
        return [call.name for call in self if call.kind == kind]

    def nbytes(self, kind):
        return sum(call.nbytes for call in self if call.kind == kind)


@contextlib.contextmanager
def logged():
    """Gives a `Log`, which is filled when the block ends."""
    log, _logging.value = Log(), 1
    try:
        yield log
    finally:
        _logging.value = 0
        rows = (line.split("\t") for line in _native.null_take_log().decode().splitlines())
        log += [Call(kind, name, int(nbytes)) for kind, name, nbytes in rows]
