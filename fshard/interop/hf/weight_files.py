"""A model's files as `save_pretrained` lays them out, and replacing those of an earlier export."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fshard.checkpoint import locks
from fshard.checkpoint.atomic_io import access_to, sync_directory, write_atomically, writing
from fshard.checkpoint.export import Convert, write_groups
from fshard.core import Mesh
from fshard.distributed import agree, all_or_none
from fshard.interop.hf.compat import library
from fshard.interop.hf.download import ADAPTER_WEIGHTS, INDEX, WEIGHTS
from fshard.utils import FshardError

_OF_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_ENTRIES = WEIGHTS, INDEX, ADAPTER_WEIGHTS
"""The files at which a reader starts. An export has one."""
_DRAFT = ".fshard-export.partial"


@contextlib.contextmanager
def replacing(folder: Path, mesh: Mesh) -> Iterator[Path]:
    """Gives a folder for rank 0 to write an export in, and then moves its files into `folder`."""
    draft = folder / _DRAFT
    with contextlib.ExitStack() as held:
        with all_or_none(mesh, "opening a model's folder"), writing(folder):
            if mesh.rank == 0:
                refusal = f"Another job is writing to {folder}. Give each a directory of its own."
                held.enter_context(locks.sole_writer(folder / locks.NAME, refusal))
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir(0o700)
                held.callback(shutil.rmtree, draft, ignore_errors=True)
        yield draft
        with all_or_none(mesh, "publishing a model"), writing(folder), held:
            if mesh.rank == 0:
                _publish(draft, folder)


def _publish(draft: Path, folder: Path) -> None:
    """Several files cannot change at once, so meanwhile the folder has no entry to load from."""

    def is_weights(name: str) -> bool:
        return name == entry if entry == ADAPTER_WEIGHTS else bool(_OF_WEIGHTS.fullmatch(name))

    def is_changed(name: str) -> bool:
        old = folder / name
        return not old.is_file() or old.read_bytes() != (draft / name).read_bytes()

    [entry] = set(_ENTRIES).intersection(names := os.listdir(draft))
    earlier = [path for path in folder.iterdir() if is_weights(path.name)]
    others = [name for name in names if name != entry and (is_weights(name) or is_changed(name))]
    for name in (*others, entry):
        if access := access_to(earlier if is_weights(name) else [folder / name]):
            access.grant(draft / name)
    for path in sorted(earlier, key=lambda path: path.name not in _ENTRIES):
        if others or path.name != entry:
            path.unlink()
    for some in (others, [entry]):
        sync_directory(folder)  # Else a power cut could reorder these steps.
        for name in some:
            os.replace(draft / name, folder / name)
    sync_directory(folder)


def write_weights(
    folder: Path, groups: Sequence[Mapping[str, Any]], convert: Convert, mesh: Mesh, most: int | str
) -> None:
    """Writes files of at most `most` bytes. A group that is larger gets one of its own."""
    with all_or_none(mesh, "splitting a model into files"):
        split = _split(groups, most)
    agree(mesh, [("max_shard_size", repr(most))], "Pass the same on every rank.")
    places: dict[str, str] = {}
    for file, numbers in split.filename_to_tensors.items():
        keys = write_groups(folder / file, [groups[int(n)] for n in numbers], convert, mesh)
        places |= dict.fromkeys(keys, file)
    with all_or_none(mesh, "writing a model's index"):
        if mesh.rank == 0 and split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": places}
            write_atomically(folder / INDEX, json.dumps(index, indent=2).encode())


def _split(groups: Sequence[Mapping[str, Any]], most: int | str) -> Any:
    sizes = {
        str(n): sum(x.shape.numel() * x.dtype.itemsize for x in group.values())
        for n, group in enumerate(groups)
    }
    split = library("huggingface_hub").split_state_dict_into_shards_factory
    try:
        return split(
            sizes,
            get_storage_size=int,
            filename_pattern="model{suffix}.safetensors",
            max_shard_size=most,
        )
    except (ValueError, TypeError) as error:
        raise FshardError(
            f'max_shard_size is {most!r}. Pass a number of bytes, or a size such as "5GB".'
        ) from error
