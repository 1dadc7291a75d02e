"""`save`: each rank writes a file under a fresh name, and one rename of the manifest publishes all.

No file that the committed manifest names is ever changed or removed, so a writer may die anywhere.
"""

import contextlib
import hashlib
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fshard.checkpoint import atomic_io, manifest, metadata, per_rank, python_state
from fshard.checkpoint.atomic_io import TEMPORARY, Access, AtomicFile, access_to
from fshard.checkpoint.manifest import Array, File, Manifest, Value
from fshard.checkpoint.safetensors_io import make_header, storable
from fshard.core.mesh import Mesh
from fshard.distributed import host_memory
from fshard.distributed.agreement.consistency import all_gather_json
from fshard.distributed.agreement.failure import all_or_none, job_wide, reporting_failure
from fshard.distributed.background import start
from fshard.sharding.job_barrier import job_barrier
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import Sharded, is_array, local_tensor
from fshard.utils.errors import FshardError
from fshard.utils.paths import StrPath, local_path
from fshard.utils.tensors import raw, untracked

_FIRST = "-00000.safetensors"
_OURS = re.compile(f"{manifest.DATA_NAME}({TEMPORARY})?|{re.escape(manifest.NAME)}{TEMPORARY}")


def save(
    directory: StrPath, tree: Tree, *, mesh: Mesh | None = None, background: bool = False
) -> Any:
    """Writes a checkpoint, replacing any that is there in one step. Every rank must call this.

    Args:
        directory: One that all ranks can see.
        tree: `Sharded` values; and tensors, NumPy arrays, numbers, strs, bytes or `None` that are
            equal on all ranks, except under a key that names this one, such as "rank3".
        mesh: For a tree with no `Sharded` leaf, the ranks to talk over. The default is the newest
            mesh.
        background: Whether to return as soon as the shards are copied, and write them meanwhile.

    Returns:
        With `background`, an object whose `wait()` returns once the checkpoint is in place, and
        raises on every rank if any failed. The next save or load waits too.

    Example:
        >>> fshard.save("run", {"params": params, "step": 120})
        >>> fshard.save("run", {"params": params, "step": 121}, background=True).wait()
    """
    tree = python_state.encoded(tree)
    named, _ = metadata.named_leaves(tree)
    mesh = job_barrier("save in the background" if background else "save", mesh, named)
    with job_wide([mesh]):
        named = per_rank.pooled([*named, *python_state.forms(tree)], mesh)
        entries = metadata.agreed_contents(named, mesh)
        with reporting_failure(mesh):  # The next round is that of `_publish`, or of `start`.
            folder = local_path(directory).absolute() if background else local_path(directory)
            held = {
                name: x
                for name, x in named
                if is_array(x) and metadata.first_holder(x, mesh) == mesh.rank
            }
            copies = snapshot(held) if background else dict
        if not background:
            shards = {name: local_tensor(x).detach() for name, x in held.items()}
            return _publish(folder, entries, shards.copy, mesh)
        return start(mesh, lambda side: _publish(folder, entries, copies, side))


def _publish(
    folder: Path,
    entries: dict[str, Array | Value],
    shards: Callable[[], Mapping[str, Tensor]],
    mesh: Mesh,
) -> None:
    with contextlib.ExitStack() as held:
        with all_or_none(mesh, "opening a checkpoint"):
            earlier = None
            if mesh.rank == 0:
                held.enter_context(_claimed(folder))
                earlier = access_to([*folder.glob("fshard-*.safetensors"), folder / manifest.NAME])
        stamp, access = all_gather_json(mesh, [secrets.token_hex(8), earlier])[0]
        with all_or_none(mesh, "writing a checkpoint"):
            path = folder / f"fshard-{stamp}-{mesh.rank:05}.safetensors"
            file = _write(path, shards(), access and Access(*access))
        files = tuple(File(*other) for other in all_gather_json(mesh, file))
        with all_or_none(mesh, "publishing a checkpoint"), held:
            if mesh.rank == 0:
                _commit(folder, Manifest(files, entries))


def _write(path: Path, shards: Mapping[str, Tensor], access: Access | None) -> File:
    ours = {name: storable(x) for name, x in shards.items()}
    header, order = make_header(ours)
    digest = hashlib.sha256(header)
    with AtomicFile(path, access) as temporary:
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
    refusal = f"Another job is saving to {folder}. Give each job a directory of its own."
    with atomic_io.sole_writer(folder / atomic_io.LOCK, refusal):
        try:
            manifest.read(folder)
        except manifest.NewerFormatError as error:
            raise FshardError(f"This save would replace a newer checkpoint. {error}") from None
        except FshardError:
            pass  # There is none, or it is damaged.
        _sweep(folder)
        try:
            yield
        finally:
            _sweep(folder)


def _sweep(folder: Path) -> None:
    """Removes files of ours that the manifest does not name; none, if it cannot be read.

    Those of a checkpoint that some job is loading are left for the next save.
    """
    with contextlib.suppress(FshardError, OSError), contextlib.ExitStack() as held:
        names = set(os.listdir(folder))
        if manifest.NAME in names:
            names -= {file.name for file in manifest.read(folder).files}
        # Else a power cut could bring back the manifest before this one.
        atomic_io.sync_directory(folder)
        for first in [name for name in names if _OURS.fullmatch(name) and name.endswith(_FIRST)]:
            try:
                held.enter_context(atomic_io.locked(folder / first, os.O_RDWR))
            except atomic_io.Busy:
                names = {name for name in names if not name.startswith(first.removesuffix(_FIRST))}
            except PermissionError:
                pass
        for name in sorted(filter(_OURS.fullmatch, names)):
            os.unlink(folder / name)


def snapshot(leaves: Mapping[str, Any]) -> Callable[[], dict[str, Tensor]]:
    """Copies this rank's shards, so that training can go on while they are written.

    The host does not wait for a GPU to make the copies. The function that is returned does, and
    then gives them.
    """
    with untracked():
        copies = {name: _copied(x) for name, x in leaves.items()}
    gpus = {x.device for x in map(local_tensor, leaves.values()) if x.is_cuda}
    events = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def finished() -> dict[str, Tensor]:
        for event in events:
            event.synchronize()
        return copies

    return finished


def _copied(leaf: Any) -> Tensor:
    x = local_tensor(leaf).detach()
    if isinstance(leaf, Sharded) and leaf.layout.offload and leaf.layout.offload.directory:
        return host_memory.duplicate(x, leaf.layout)
    if x.is_cuda:
        return host_memory.empty(x, x.device, for_download=True).copy_(x, non_blocking=True)
    return torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x)
