"""`load`: the ranks verify the files between them, and then each reads the slices that it needs."""

import functools
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fshard.checkpoint import manifest
from fshard.checkpoint.atomic_io import StrPath, damaged, reading
from fshard.checkpoint.manifest import Array, File, Manifest, Value
from fshard.checkpoint.materialize import box, filled
from fshard.checkpoint.metadata import describe, named_leaves, outline, resolve_mesh
from fshard.checkpoint.safetensors_io import Stored, read_header, storable
from fshard.core import Mesh
from fshard.distributed import agree, all_or_none, digest
from fshard.sharding import Sharded, Tree
from fshard.utils import FshardError, leaf, listing

Headers = Callable[[int], tuple[Path, dict[str, Stored]]]


def load(directory: StrPath, like: Tree, *, mesh: Mesh | None = None) -> Tree:
    """Reads a checkpoint, at any world size, mesh and rule. Every rank must call this.

    Args:
        directory: Where `save` wrote it.
        like: Gives the paths, shapes and dtypes. Its values are neither read nor changed.
        mesh: As for `save`.

    Returns:
        The saved tree, with each leaf sharded and placed as its twin in `like`.

    Example:
        >>> fshard.save("run", {"params": params, "step": 120})
        >>> fshard.load("run", {"params": params, "step": 0})["step"]
        120
    """
    folder = Path(directory)
    named, structure = named_leaves(like)
    mesh = resolve_mesh("load", named, mesh)
    with all_or_none(mesh, "reading a manifest"):
        wanted = describe(named)
        if not os.path.lexists(folder / manifest.NAME):
            raise FshardError(
                f"There is no checkpoint in {folder}: {manifest.NAME} is missing. "
                "Pass a directory in which fshard.save has finished."
            )
        saved = manifest.read(folder)
        _check_same_tree(folder, saved.leaves, wanted)
    which = digest([(file.name, file.sha256) for file in saved.files]).hex()
    fingerprints = [("the checkpoint", which), *outline(wanted)]
    agree(mesh, fingerprints, "Pass the same directory and tree on every rank.")
    with all_or_none(mesh, "verifying a checkpoint"):
        for file in saved.files[mesh.rank :: mesh.size]:
            _verify(folder, file)
    with all_or_none(mesh, "reading a checkpoint"):
        headers = _headers(folder, saved)
        leaves = [_leaf(path, x, saved.leaves[path], headers) for path, x in named]
    return structure.unflatten(leaves)


def _check_same_tree(
    folder: Path, saved: Mapping[str, Array | Value], wanted: Mapping[str, Array | Value]
) -> None:
    def kind(x: Array | Value) -> str:
        return f"{x.shape} {x.dtype}" if isinstance(x, Array) else "a Python value"

    differences = {
        "It lacks": [f'"{path}"' for path in wanted if path not in saved],
        "It has the extra": [f'"{path:.200}"' for path in saved if path not in wanted],
        "It has": [
            f'"{path}" as {kind(saved[path])} instead of {kind(x)}'
            for path, x in wanted.items()
            if path in saved and kind(saved[path]) != kind(x)
        ],
    }
    if how := [f"{words} {listing(some, 20)}." for words, some in differences.items() if some]:
        raise FshardError(
            f"{folder / manifest.NAME} describes another tree than `like`. {' '.join(how)} "
            "Pass a tree with the paths, shapes and dtypes that were saved."
        )


def _verify(folder: Path, expected: File) -> None:
    path = folder / expected.name
    with reading(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size != expected.size:
            claim = f"{manifest.NAME} says {expected.size!s:.20}"
            raise damaged(path, f"it has {size} bytes, where {claim}")
        if hashlib.file_digest(file, "sha256").hexdigest() != expected.sha256:
            raise damaged(path, f"its checksum is not the one in {manifest.NAME}")


def _headers(folder: Path, saved: Manifest) -> Headers:
    @functools.cache
    def header(rank: int) -> tuple[Path, dict[str, Stored]]:
        path = folder / saved.files[rank].name
        return path, read_header(path)

    return header


def _leaf(path: str, like: Any, saved: Array | Value, headers: Headers) -> Any:
    if not isinstance(saved, Array):
        return saved
    fill = functools.partial(_fill, path, saved, headers)
    if isinstance(like, Sharded):
        return filled(like, like.layout, fill)
    with torch.inference_mode(False):
        out = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        fill(out, [0] * out.ndim)
        return out if like.is_meta else out.to(like.device)


def _fill(path: str, saved: Array, headers: Headers, out: Tensor, offsets: Sequence[int]) -> None:
    for chunk in saved.chunks():
        spans = zip(offsets, out.shape, chunk.offsets, chunk.shape, strict=True)
        overlap = [(max(a, b), min(a + m, b + n)) for a, m, b, n in spans]
        if any(start >= end for start, end in overlap):
            continue
        into = [start - at for (start, _), at in zip(overlap, offsets, strict=True)]
        within = [start - at for (start, _), at in zip(overlap, chunk.offsets, strict=True)]
        target = storable(box(out, into, [end - start for start, end in overlap]))
        widened = target.shape[out.ndim :]
        file, tensors = headers(chunk.rank)
        source = tensors.get(path)
        if not source or (source.dtype, source.shape) != (target.dtype, (*chunk.shape, *widened)):
            raise damaged(file, f"it lacks the chunk of {leaf(path)} that {manifest.NAME} lists")
        source.fill(target, within + [0] * len(widened))
