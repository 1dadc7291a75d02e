"""The safetensors format, written a tensor at a time and read a slice at a time.

The safetensors library wants every tensor in memory to write a file, and maps a file to read it,
which leaves its pages resident. Either would cost a rank the whole model.
"""

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fshard.checkpoint.atomic_io import damaged, parse_json, reading
from fshard.utils.errors import FshardError, dtype_name, leaf
from fshard.utils.tensors import raw

CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}
_IN_CHECKPOINTS = frozenset(CODES)
"""Format 1 stores any other dtype as bytes."""
CODES |= {
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float4_e2m1fn_x2: "F4",
}
_PAIRS = "F4"
"""torch packs two of these in an element, where the format counts each."""
_DTYPES = {code: dtype for dtype, code in CODES.items()}

MAX_HEADER_BYTES = 100_000_000
MAX_DIMS = 64
MAX_ELEMENTS = 2**48
_METADATA = "__metadata__"
_PAGE, _CHUNK = 4096, 2**20


def storable(x: Tensor) -> Tensor:
    """`x`, or if the format lacks its dtype, a view with each element's bytes on a new last dim."""
    return x if x.dtype in _IN_CHECKPOINTS else x.resolve_conj().unsqueeze(-1).view(torch.uint8)


def make_header(tensors: Mapping[str, Any]) -> tuple[bytes, list[str]]:
    """How a file of tensors with these shapes and dtypes begins, and the order of their data."""
    table: dict[str, Any] = {_METADATA: {"format": "pt"}}
    # The widest dtypes come first, so that every tensor is aligned.
    names, end = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize), 0
    for name in names:
        x = tensors[name]
        if name == _METADATA:
            raise FshardError(f"safetensors reserves the name of {leaf(name)}. Rename it.")
        if x.dtype not in CODES:
            raise FshardError(
                f"safetensors cannot hold {leaf(name)}, which is {dtype_name(x.dtype)}. "
                "Convert it, or use fshard.save."
            )
        start, end = end, end + math.prod(x.shape) * x.dtype.itemsize
        shape = (
            [*x.shape[:-1], 2 * math.prod(x.shape[-1:])] if CODES[x.dtype] == _PAIRS else x.shape
        )
        table[name] = {"dtype": CODES[x.dtype], "shape": [*shape], "data_offsets": [start, end]}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise FshardError(f"{len(names)} tensors are too many for one file. Split the tree.")
    return len(text).to_bytes(8, "little") + text, names


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def fill(self, out: Tensor, offsets: Sequence[int]) -> None:
        """Copies into `out` the slice of its shape that begins at `offsets`."""
        if out.numel():
            with reading(self.path) as file:
                if self.shape:
                    self._fill(file, out, self.offset, self.shape, offsets)
                else:
                    out.copy_(self._read(file, self.offset, ()))

    def read(self) -> Tensor:
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.fill(out, [0] * out.ndim)
        return out

    def _fill(
        self, file: FileIO, out: Tensor, offset: int, shape: Sequence[int], offsets: Sequence[int]
    ) -> None:
        inner = tuple(shape[1:])
        row = math.prod(inner) * self.dtype.itemsize
        offset += offsets[0] * row
        # The system reads whole pages, so nothing is saved by reading a part of a shorter row.
        if row > (_CHUNK if out.shape[1:] == inner else _PAGE):
            for i in range(len(out)):
                self._fill(file, out[i], offset + i * row, inner, offsets[1:])
            return
        box = [slice(at, at + n) for at, n in zip(offsets[1:], out.shape[1:], strict=True)]
        step = _CHUNK // row
        for i in range(0, len(out), step):
            part = out[i : i + step]
            part.copy_(self._read(file, offset + i * row, (len(part), *inner))[:, *box])

    def _read(self, file: FileIO, offset: int, shape: tuple[int, ...]) -> Tensor:
        found = torch.empty(shape, dtype=self.dtype, device="cpu")
        left = raw(found)
        file.seek(offset)
        while left:
            if not (count := file.readinto(left)):
                raise damaged(self.path, "it ends too soon")
            left = left[count:]
        return found


def read_header(path: Path) -> dict[str, Stored]:
    with reading(path) as file:
        size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
        if length > min(size - 8, MAX_HEADER_BYTES):
            raise damaged(path, "it does not begin with a safetensors header")
        table = parse_json(path, file.read(length))
    table.pop(_METADATA, None)
    return {name: _entry(path, name, entry, 8 + length, size) for name, entry in table.items()}


def _entry(path: Path, name: str, entry: Any, base: int, size: int) -> Stored:
    match entry:
        case {"dtype": str(code), "shape": shape, "data_offsets": [int(start), int(end)]} if (
            is_shape(shape)
        ):
            if code not in _DTYPES:
                raise FshardError(
                    f"{path} holds {name!r:.200} as {code!r:.20}, which fshard cannot read. "
                    f"Convert it to one of {', '.join(_DTYPES)}."
                )
            if code == _PAIRS and shape:
                shape = [*shape[:-1], shape[-1] // 2]
            if start < 0 or end - start != math.prod(shape) * _DTYPES[code].itemsize:
                raise damaged(path, f"the offsets of {name!r:.200} do not fit its shape")
            if base + end > size:
                raise damaged(path, f"it ends before {name!r:.200} does")
            return Stored(path, base + start, _DTYPES[code], tuple(shape))
    raise damaged(path, f"its header does not describe {name!r:.200}")


def is_shape(x: Any) -> bool:
    """Whether a JSON value is a shape within the limits."""
    return (
        isinstance(x, list)
        and len(x) <= MAX_DIMS
        and all(type(n) is int and 0 <= n <= MAX_ELEMENTS for n in x)
        and math.prod(filter(None, x)) <= MAX_ELEMENTS
    )
