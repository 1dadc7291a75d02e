"""The JSON file that says what a checkpoint holds. docs/checkpoint-format.md describes it.

Its size grows with the leaves plus the ranks, not their product: a leaf records how it was sharded,
and the chunks follow from that.
"""

import dataclasses
import hashlib
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fshard.checkpoint.atomic_io import damaged, read_json
from fshard.checkpoint.safetensors_io import MAX_DIMS, MAX_ELEMENTS, is_shape
from fshard.core.layout import chunk_span
from fshard.utils.errors import FshardError

NAME = "fshard-manifest.json"
VERSION = 1
MAX_BYTES = 64 * 2**20
MAX_RANKS = 2**17
DATA_NAME = r"fshard-[0-9a-f]{16}-[0-9]{5,6}\.safetensors"

Value = bool | int | float | str | None


class NewerFormatError(FshardError):
    pass


class Placement(NamedTuple):
    """`dim` is chunked into `parts`, and the ranks that wrote them are `stride` apart."""

    dim: int
    parts: int
    stride: int


class Chunk(NamedTuple):
    rank: int
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]
    cuts: tuple[Placement, ...]

    def chunks(self) -> list[Chunk]:
        """The chunks that tile the full tensor, and who wrote each."""
        found = [Chunk(0, (0,) * len(self.shape), self.shape)]
        for placement in self.cuts:
            found = [_chunk(chunk, placement, i) for chunk in found for i in range(placement.parts)]
        return found


def _chunk(chunk: Chunk, placement: Placement, index: int) -> Chunk:
    offsets, shape = list(chunk.offsets), list(chunk.shape)
    start, shape[placement.dim] = chunk_span(shape[placement.dim], placement.parts, index)
    offsets[placement.dim] += start
    return Chunk(chunk.rank + index * placement.stride, tuple(offsets), tuple(shape))


class File(NamedTuple):
    name: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """`files` has one entry for each rank that saved."""

    files: tuple[File, ...]
    leaves: dict[str, Array | Value]


def encode(manifest: Manifest) -> bytes:
    body = {
        "version": VERSION,
        "files": [file._asdict() for file in manifest.files],
        "leaves": {path: _leaf_json(x) for path, x in manifest.leaves.items()},
    }
    text = json.dumps(body | {"checksum": checksum(body)}).encode()
    if len(text) > MAX_BYTES:
        raise FshardError(
            f"This tree's manifest would have {len(text)} bytes, and the limit is {MAX_BYTES}. "
            "Keep long lists of numbers in tensors, or save the tree in parts."
        )
    return text


def checksum(body: dict[str, Any]) -> str:
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _leaf_json(x: Array | Value) -> dict[str, Any]:
    if isinstance(x, Array):
        return dataclasses.asdict(x)
    return {"float": str(x)} if isinstance(x, float) and not math.isfinite(x) else {"value": x}


def read(directory: Path) -> Manifest:
    """The manifest in `directory`, which is trusted for nothing."""
    path = directory / NAME
    body = read_json(path, MAX_BYTES)
    match body:
        case {"version": int(version)} if version > VERSION:
            raise NewerFormatError(
                f"{path} has format version {version!s:.20}, and this fshard reads up to version "
                f"{VERSION}. Upgrade fshard."
            )
        case {"version": 1, "files": [*files], "leaves": dict(leaves), "checksum": str(claim)} if (
            len(body) == 4
        ):
            if not 0 < len(files) <= MAX_RANKS:
                raise damaged(path, f"it lists {len(files)} files, not 1 to {MAX_RANKS}")
            manifest = Manifest(
                tuple(_file(path, rank, entry) for rank, entry in enumerate(files)),
                {name: _leaf(path, name, entry, len(files)) for name, entry in leaves.items()},
            )
            del body["checksum"]
            if checksum(body) != claim:
                raise damaged(path, "its checksum does not match its contents")
            return manifest
    raise damaged(path, "it does not hold just a version, files, leaves and a checksum")


def _file(path: Path, rank: int, entry: Any) -> File:
    match entry:
        case {"name": str(name), "size": int(size), "sha256": str(sha256)} if len(entry) == 3:
            if not re.fullmatch(DATA_NAME, name) or f"-{rank:05}." not in name:
                raise damaged(path, f"{name!r:.200} is not the name of file {rank} in its folder")
            return File(name, size, sha256)
    raise damaged(path, "a file is not described by its name, size and sha256")


def _leaf(path: Path, name: str, entry: Any, ranks: int) -> Array | Value:
    match entry:
        case {"value": int() | float() | str() | None as value} if len(entry) == 1:
            return value
        case {"float": "nan" | "inf" | "-inf" as text} if len(entry) == 1:
            return float(text)
        case {"dtype": str(dtype), "shape": shape, "cuts": [*cuts]} if len(entry) == 3:
            if not is_shape(shape):
                limits = f"at most {MAX_DIMS} dims and {MAX_ELEMENTS} elements"
                raise damaged(path, f"{name!r:.200} has no shape of {limits}")
            if not _are_placements(cuts, len(shape), ranks):
                raise damaged(
                    path, f"the placements of {name!r:.200} do not fit its shape or files"
                )
            return Array(dtype[:40], tuple(shape), tuple(Placement(*cut) for cut in cuts))
    raise damaged(path, f"{name!r:.200} is neither a tensor nor a value")


def _are_placements(cuts: list[Any], ndim: int, ranks: int) -> bool:
    """Whether each chunk falls to a file of its own."""
    for placement in cuts:
        match placement:
            case [int(dim), int(parts), int(stride)] if (
                0 <= dim < ndim and parts > 1 and stride > 0 and parts * stride <= ranks
            ):
                ranks = stride
            case _:
                return False
    return True
