"""A model's weights as `save_pretrained` lays them out: one file, or several and an index."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fshard.checkpoint.atomic_io import write_atomically, writing
from fshard.checkpoint.export import Convert, write_groups
from fshard.core import Mesh
from fshard.distributed import agree, all_or_none
from fshard.interop.hf.compat import library
from fshard.interop.hf.download import INDEX, WEIGHTS
from fshard.utils import FshardError

_OF_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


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
        if mesh.rank == 0:
            if split.is_sharded:
                index = {"metadata": split.metadata, "weight_map": places}
                write_atomically(folder / INDEX, json.dumps(index, indent=2).encode())
            _remove_others(folder, {INDEX, *places.values()} if split.is_sharded else {WEIGHTS})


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


def _remove_others(folder: Path, kept: set[str]) -> None:
    """An earlier export's single file would be loaded in preference to the new index."""
    for path in folder.iterdir():
        if _OF_WEIGHTS.fullmatch(path.name) and path.name not in kept:
            with writing(path):
                path.unlink()
