"""`load`: the ranks verify the files between them, and then each reads the slices that it needs."""

import contextlib
import functools
import hashlib
import os
import socket
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fshard.checkpoint import atomic_io, manifest, per_rank, python_state
from fshard.checkpoint.atomic_io import damaged, reading
from fshard.checkpoint.manifest import Array, Chunk, File, Manifest, Value
from fshard.checkpoint.materialize import Fill, box, copier, filled
from fshard.checkpoint.metadata import Named, describe, named_leaves, outline
from fshard.checkpoint.safetensors_io import Stored, read_header, storable
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import agree, all_gather_json, on_any_rank
from fshard.distributed.agreement.failure import all_or_none, job_wide
from fshard.distributed.agreement.rounds import digest
from fshard.sharding.autograd import is_inexact
from fshard.sharding.job_barrier import job_barrier
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import Sharded
from fshard.utils.errors import FshardError, differences, dtype_name, leaf
from fshard.utils.paths import StrPath, local_path

Headers = Callable[[int], tuple[Path, dict[str, Stored]]]
_SAME = "Pass the same directory and tree on every rank."


def load(directory: StrPath, like: Tree, *, mesh: Mesh | None = None, strict: bool = True) -> Tree:
    """Reads a checkpoint, at any world size, mesh and rule. Every rank must call this.

    Args:
        directory: Where `save` wrote it, or the file that `export` wrote.
        like: Gives the paths, shapes and dtypes. Its values are neither read nor changed. A part
            that holds no tensor, such as `None` or `[]`, comes back as it was saved.
        mesh: As for `save`.
        strict: Whether a stored key that `like` lacks is an error.

    Returns:
        The saved tree, with each leaf sharded and placed as its twin in `like`.

    Example:
        >>> fshard.save("run", {"params": params, "step": 120})
        >>> fshard.load("run", {"step": 0}, strict=False)
        {'step': 120}
    """
    mesh = job_barrier("load", mesh, named_leaves(like)[0])
    with job_wide([mesh]), contextlib.ExitStack() as held:
        with all_or_none(mesh, "finding a checkpoint"):
            source = local_path(directory)
        if on_any_rank(mesh, "whether it is a file", source.is_file()):
            return _load_exported(source, like, mesh, strict)
        saved = _pinned(source, mesh, held)
        with all_or_none(mesh, "reading a manifest"):
            like = python_state.template(like, saved.leaves, strict=strict)
        named, structure = named_leaves(like)
        which = digest([(file.name, file.sha256) for file in saved.files]).hex()
        entries = {p: x for p, x in saved.leaves.items() if not p.endswith(python_state.FORM)}
        for path, x in named:
            if _was_averaged(x, entries.get(path)):
                entries[path] = Array(dtype_name(x.dtype), tuple(x.shape), ())
        _match(source / manifest.NAME, which, entries, named, mesh, strict)
        read = {chunk.rank for path, x in named for chunk in _needed(saved.leaves[path], x)}
        _verify_all(source, saved, read, mesh)
        with all_or_none(mesh, "reading a checkpoint"):
            headers = _headers(source, saved)
            leaves = [_leaf(path, x, saved.leaves[path], headers) for path, x in named]
            return python_state.decoded(structure.unflatten(leaves))


def _load_exported(file: Path, like: Tree, mesh: Mesh, strict: bool) -> Tree:
    named, structure = named_leaves(like)
    with all_or_none(mesh, "reading a header"):
        stored = read_header(file)
    entries = {path: Array(dtype_name(x.dtype), x.shape, ()) for path, x in stored.items()}
    _match(file, "a file", entries, [(path, x) for path, x in named if x is not None], mesh, strict)
    with all_or_none(mesh, "reading a file"):
        leaves = [None if x is None else _made(x, stored[path].fill) for path, x in named]
    return structure.unflatten(leaves)


def _pinned(folder: Path, mesh: Mesh, held: contextlib.ExitStack) -> Manifest:
    """The manifest, with a lock that keeps another job's save from removing its files."""
    while True:
        with all_or_none(mesh, "reading a manifest"):
            saved = _read_manifest(folder)
            # If the file has gone, either the manifest is stale, or `_verify_all` will say so.
            with contextlib.suppress(OSError, atomic_io.Busy):
                first = folder / saved.files[0].name
                held.enter_context(atomic_io.locked(first, os.O_RDONLY, shared=True))
        with all_or_none(mesh, "reading a manifest again"):
            stale = _read_manifest(folder).files != saved.files
        if not on_any_rank(mesh, "whether the manifest has changed", stale):
            return saved
        held.close()


def _read_manifest(folder: Path) -> Manifest:
    if os.path.lexists(folder / manifest.NAME):
        return manifest.read(folder)
    remedy = "Pass a directory in which fshard.save has finished, or a file from fshard.export."
    if (folder / ".metadata").exists():
        remedy = (
            "torch.distributed.checkpoint wrote this one: load it with that into "
            "fshard.to_dtensor(like), and pass the result to fshard.from_dtensor."
        )
    elif (folder / "config.json").exists():
        remedy = "It holds a Hugging Face model: read that with fshard.from_pretrained."
    raise FshardError(f"There is no checkpoint in {folder}: {manifest.NAME} is missing. {remedy}")


def _match(
    file: Path,
    which: str,
    saved: Mapping[str, Array | Value],
    named: Named,
    mesh: Mesh,
    strict: bool,
) -> None:
    """Raises unless all ranks want one tree, apart from their own keys, and `saved` has it."""
    apart = per_rank.is_used(named, mesh)
    others = set(range(mesh.size)) - {mesh.rank} if apart else set()
    with all_or_none(mesh, "comparing trees"):
        wanted = describe(named)
        relevant = (k for k in saved if k in wanted or (strict and per_rank.owner(k) not in others))
        _check_same_tree(file, {path: saved[path] for path in relevant}, wanted)
    common = {path: x for path, x in wanted.items() if not apart or per_rank.owner(path) is None}
    agree(mesh, [("the checkpoint", which), *outline(common)], _SAME)


def _check_same_tree(
    file: Path, saved: Mapping[str, Array | Value], wanted: Mapping[str, Array | Value]
) -> None:
    def kinds(leaves: Mapping[str, Array | Value]) -> dict[str, str]:
        return {
            path: f"{x.shape} {x.dtype}" if isinstance(x, Array) else "a Python value"
            for path, x in leaves.items()
        }

    if how := differences(kinds(wanted), kinds(saved)):
        raise FshardError(
            f"{file} describes another tree than `like`. It {how}. "
            "Pass a tree with the paths, shapes and dtypes that were saved. To read a part, "
            "pass strict=False. For state that is not sharded and whose structure you do not "
            "know, put None in its place."
        )


def _headers(folder: Path, saved: Manifest) -> Headers:
    @functools.cache
    def header(rank: int) -> tuple[Path, dict[str, Stored]]:
        path = folder / saved.files[rank].name
        return path, read_header(path)

    return header


def _was_averaged(like: Any, saved: Array | Value | None) -> bool:
    """Whether plain integers, such as batch norm's count, were saved as `pmean` returns them."""
    if not isinstance(like, Tensor) or is_inexact(like):
        return False
    return saved in [Array(dtype, tuple(like.shape), ()) for dtype in ("float32", "float64")]


def _leaf(path: str, like: Any, saved: Array | Value, headers: Headers) -> Any:
    if not isinstance(saved, Array):
        return saved
    if _was_averaged(like, saved):
        means = _leaf(
            path, torch.empty_like(like, dtype=getattr(torch, saved.dtype)), saved, headers
        )
        if not means.to(like.dtype).to(means.dtype).equal(means):
            raise FshardError(
                f"The checkpoint has {saved.dtype} values for {leaf(path)} that {like.dtype} "
                "cannot hold, as fshard.pmean gives for counts that differ between ranks. Load it "
                f"as {saved.dtype}, and round it. Before a save, take fshard.pmax of a count."
            )
        return _made(like, copier(lambda: means))
    if isinstance(like, Tensor) and like.is_meta and not saved.cuts:
        # Its size may come from the manifest alone, so check that before allocating it.
        _stored(path, saved.chunks()[0], like, headers)
    return _made(like, functools.partial(_fill, path, saved, headers))


def _made(like: Any, fill: Fill) -> Any:
    if isinstance(like, Sharded):
        return filled(like, like.layout, fill)
    with torch.inference_mode(False):
        out = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        fill(out, [0] * out.ndim)
        return out if like.is_meta else out.to(like.device)


def _needed(saved: Array | Value, like: Any) -> list[Chunk]:
    if not isinstance(saved, Array):
        return []
    if not isinstance(like, Sharded):
        return saved.chunks()
    place = like.layout.local_shape(like.shape), like.offsets()
    return [chunk for chunk, _ in _overlaps(saved, *place)]


def _overlaps(
    saved: Array, shape: Sequence[int], offsets: Sequence[int]
) -> Iterator[tuple[Chunk, list[tuple[int, int]]]]:
    for chunk in saved.chunks():
        spans = zip(offsets, shape, chunk.offsets, chunk.shape, strict=True)
        overlap = [(max(a, b), min(a + m, b + n)) for a, m, b, n in spans]
        if all(start < end for start, end in overlap):
            yield chunk, overlap


def _stored(path: str, chunk: Chunk, like: Tensor, headers: Headers) -> Stored:
    form = storable(torch.empty(chunk.shape, dtype=like.dtype, device="meta"))
    file, tensors = headers(chunk.rank)
    source = tensors.get(path)
    if not source or (source.dtype, source.shape) != (form.dtype, form.shape):
        raise damaged(file, f"it lacks the chunk of {leaf(path)} that {manifest.NAME} lists")
    return source


def _fill(path: str, saved: Array, headers: Headers, out: Tensor, offsets: Sequence[int]) -> None:
    for chunk, overlap in _overlaps(saved, out.shape, offsets):
        into = [start - at for (start, _), at in zip(overlap, offsets, strict=True)]
        within = [start - at for (start, _), at in zip(overlap, chunk.offsets, strict=True)]
        target = storable(box(out, into, [end - start for start, end in overlap]))
        _stored(path, chunk, out, headers).fill(target, within + [0] * (target.ndim - out.ndim))


def _verify_all(folder: Path, saved: Manifest, read: Collection[int], mesh: Mesh) -> None:
    """Checks every file against the manifest, and so each host's copy of those that it will `read`.

    Ranks that see the same copy share the work.
    """
    with all_or_none(mesh, "finding a checkpoint"):
        status = folder.stat()
    copy = [socket.gethostname(), status.st_dev, status.st_ino]
    needed = sorted({*read, *range(mesh.rank, len(saved.files), mesh.size)})
    readers: dict[int, list[int]] = {}
    for rank, (theirs, numbers) in enumerate(all_gather_json(mesh, [copy, needed])):
        for number in numbers if theirs == copy else ():
            readers.setdefault(number, []).append(rank)
    load = Counter[int]()
    with all_or_none(mesh, "verifying a checkpoint"):
        for number, ranks in sorted(readers.items(), key=lambda entry: len(entry[1])):
            load[chosen := min(ranks, key=load.__getitem__)] += 1
            if chosen == mesh.rank:
                _verify(folder, saved.files[number])


def _verify(folder: Path, expected: File) -> None:
    path = folder / expected.name
    with reading(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size != expected.size:
            claim = f"{manifest.NAME} says {expected.size!s:.20}"
            raise damaged(path, f"it has {size} bytes, where {claim}")
        if hashlib.file_digest(file, "sha256").hexdigest() != expected.sha256:
            raise damaged(path, f"its checksum is not the one in {manifest.NAME}")
