"""`save`: each rank writes a file under a fresh name, and one rename of the manifest publishes all.

No file that the committed manifest names is ever changed or removed, so a writer may die anywhere.
"""

import contextlib
import hashlib
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from fshard.checkpoint import atomic_io, manifest, metadata
from fshard.checkpoint.atomic_io import TEMPORARY, AtomicFile, StrPath
from fshard.checkpoint.manifest import File, Manifest
from fshard.checkpoint.safetensors_io import make_header, storable
from fshard.core import Mesh
from fshard.distributed import all_gather_json, all_or_none, host_memory
from fshard.sharding import Tree, is_array, local_tensor
from fshard.utils import FshardError, raw

_OURS = re.compile(f"{manifest.DATA_NAME}({TEMPORARY})?|{re.escape(manifest.NAME)}{TEMPORARY}")


def save(directory: StrPath, tree: Tree, *, mesh: Mesh | None = None) -> None:
    """Writes a checkpoint, replacing any that is there in one step. Every rank must call this.

    Args:
        directory: One that all ranks can see.
        tree: `Sharded` values; and tensors, ints, floats, strs, bools or `None` that are equal on
            all ranks.
        mesh: For a tree with no `Sharded` leaf, the ranks to talk over. The default is the newest
            mesh.

    Example:
        >>> fshard.save("run", {"params": params, "step": 120})
    """
    folder = Path(directory)
    named, _ = metadata.named_leaves(tree)
    mesh = metadata.resolve_mesh("save", named, mesh)
    entries = metadata.agreed_contents(named, mesh)
    stamp = all_gather_json(mesh, secrets.token_hex(8))[0]
    with contextlib.ExitStack() as held:
        with all_or_none(mesh, "opening a checkpoint"):
            if mesh.rank == 0:
                held.enter_context(_claimed(folder))
        with all_or_none(mesh, "writing a checkpoint"):
            file = _write(folder / f"fshard-{stamp}-{mesh.rank:05}.safetensors", named, mesh)
        files = tuple(File(*other) for other in all_gather_json(mesh, file))
        with all_or_none(mesh, "publishing a checkpoint"), held:
            if mesh.rank == 0:
                _commit(folder, Manifest(files, entries))


def _write(path: Path, named: metadata.Named, mesh: Mesh) -> File:
    held = ((n, x) for n, x in named if is_array(x) and metadata.first_holder(x, mesh) == mesh.rank)
    ours = {name: storable(local_tensor(x).detach()) for name, x in held}
    header, order = make_header(ours)
    digest = hashlib.sha256(header)
    with AtomicFile(path) as temporary:
        temporary.write(header)
        for name in order:
            data = raw(ours[name])
            digest.update(data)
            temporary.write(data)
            host_memory.release(ours[name])
        temporary.commit()
    return File(path.name, len(header) + sum(x.nbytes for x in ours.values()), digest.hexdigest())


def _commit(folder: Path, contents: Manifest) -> None:
    for rank, file in enumerate(contents.files):
        if not (folder / file.name).is_file():
            raise FshardError(
                f"Rank 0 cannot see {folder / file.name}, which rank {rank} wrote. "
                "Pass the same directory on every rank, on a file system that they share."
            )
    atomic_io.write_atomically(folder / manifest.NAME, manifest.encode(contents))


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """Keeps other writers out of `folder`, and clears it of unused files before and after."""
    try:
        import fcntl
    except ImportError:
        raise FshardError(
            "save locks and syncs a directory, which takes Linux or macOS. On Windows, use WSL."
        ) from None
    with atomic_io.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FshardError(
                f"Another job is saving to {folder}. Give each job a directory of its own."
            ) from None
        except OSError:
            pass  # This file system has no locks.
        else:
            # Closing would not unlock it if a data loader had forked meanwhile.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        _sweep(folder)
        stack.callback(_sweep, folder)
        yield


def _sweep(folder: Path) -> None:
    """Removes files of ours that the manifest does not name; none, if it cannot be read."""
    with contextlib.suppress(FshardError, OSError):
        names = set(os.listdir(folder))
        if manifest.NAME in names:
            names -= {file.name for file in manifest.read(folder).files}
        atomic_io.sync_directory(
            folder
        )  # Else a power cut could bring back the manifest before this one.
        for name in sorted(filter(_OURS.fullmatch, names)):
            os.unlink(folder / name)
