"""`export_pretrained`: a folder that transformers or peft loads."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from fshard.checkpoint import atomic_io
from fshard.checkpoint.atomic_io import access_to, sync_directory, write_atomically, writing
from fshard.checkpoint.export import Group, write_groups
from fshard.checkpoint.metadata import agreed_contents, named_leaves
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import agree
from fshard.distributed.agreement.failure import all_or_none
from fshard.interop.hf import contents, hub
from fshard.interop.hf.companions import companions
from fshard.interop.hf.compat import library
from fshard.interop.hf.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, INDEX, WEIGHTS, complete
from fshard.interop.hf.origin import locate
from fshard.sharding.job_barrier import job_barrier
from fshard.sharding.sharded import is_array
from fshard.utils.errors import FshardError
from fshard.utils.paths import StrPath, local_path


def export_pretrained(
    directory: StrPath,
    tree: Mapping[str, Any],
    *,
    like: StrPath,
    lora: Any = None,
    model_class: Any = None,
    config: Any = None,
    revision: str | None = None,
    mesh: Mesh | None = None,
    max_shard_size: int | str = "50GB",
    dtype: torch.dtype | Literal["auto"] | None = None,
    merge: bool = False,
) -> None:
    """Writes a folder that transformers or peft loads. Every rank must call this.

    Args:
        directory: The folder.
        tree: `params | frozen | buffers`. For adapters alone, the parameters are enough.
        like: The name or folder that `from_pretrained` got, whose config and tokenizer to copy.
        lora, model_class, config, revision: What `from_pretrained` got. If it gave adapters, the
            folder holds those alone. The `eos_token_id` of `config` also stops `generate`.
        mesh: As for `save`.
        max_shard_size: As in `save_pretrained`: a larger model is split into several files.
        dtype: That of the written weights, or "auto" for a model in the base's own. By default they
            keep those of the tree.
        merge: Whether to add the adapters into the base, a tensor at a time, and write that model.

    Example:
        >>> _, weights, frozen, buffers = fshard.from_pretrained("my-model", mesh)
        >>> fshard.export_pretrained("tuned", weights | frozen | buffers, like="my-model")
    """
    folder = local_path(directory)
    mesh = job_barrier("export_pretrained", mesh, named_leaves(tree)[0])
    origin = locate(like, mesh, revision=revision, lora=lora, weights=False)
    with all_or_none(mesh, "building a model"):
        if not isinstance(tree, Mapping) or not all(map(is_array, tree.values())):
            raise FshardError(
                "export_pretrained takes one dict of tensors. Pass params | frozen | buffers."
            )
        if merge and origin.lora is None:
            raise FshardError("merge=True needs adapters. Pass the lora that from_pretrained got.")
        is_model = merge or origin.lora is None
        if is_model and mesh.rank == 0 and (folder / ADAPTER_CONFIG).exists():
            raise FshardError(
                f"{folder} holds peft adapters, which transformers would add to this model. "
                "Export to another directory."
            )
        base = hub.read_config(origin.name, origin.folder, config)
        if dtype == "auto":
            dtype = hub.own_dtype(base, origin.folder) if is_model else None
        describe = contents.of_model if is_model else contents.of_adapters
        settings, groups = describe(origin, tree, base, model_class, dtype)
        lack = complete(origin.name, origin.folder) if mesh.rank == 0 else None
        extras = companions(origin, settings, config) if mesh.rank == 0 else {}
    options = {"dtype": dtype, "merge": merge, "max_shard_size": max_shard_size}
    fingerprints = [(f"the option {name}", repr(x)) for name, x in options.items()]
    agree(mesh, fingerprints, "Pass the same on every rank.")
    agreed_contents(list({n: x for group in groups for n, x in group.leaves.items()}.items()), mesh)
    with _replacing(folder, mesh) as draft:
        if is_model:
            _write_weights(draft, groups, mesh, max_shard_size)
        else:
            write_groups(draft / ADAPTER_WEIGHTS, groups, mesh)
        with all_or_none(mesh, "writing a model's config"):
            for name, data in extras.items():
                write_atomically(draft / name, data)
    with all_or_none(mesh, "checking the tokenizer's files"):
        if lack:
            raise FshardError(
                f"The weights and config are in {folder}, but not all of the tokenizer's files are "
                f"cached. Copy them there, or export again with the hub in reach. The cause: {lack}"
            )


# A model's files as `save_pretrained` lays them out, and replacing those of an earlier export.


_OF_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_ENTRIES = WEIGHTS, INDEX, ADAPTER_WEIGHTS
"""The files at which a reader starts. An export has one."""
_DRAFT = ".fshard-export.partial"


@contextlib.contextmanager
def _replacing(folder: Path, mesh: Mesh) -> Iterator[Path]:
    """Gives a folder for rank 0 to write an export in, and then moves its files into `folder`."""
    draft = folder / _DRAFT
    with contextlib.ExitStack() as held:
        with all_or_none(mesh, "opening a model's folder"), writing(folder):
            if mesh.rank == 0:
                refusal = f"Another job is writing to {folder}. Give each a directory of its own."
                held.enter_context(atomic_io.sole_writer(folder / atomic_io.LOCK, refusal))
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

    names = [str(path.relative_to(draft)) for path in draft.rglob("*") if path.is_file()]
    [entry] = set(_ENTRIES).intersection(names)
    earlier = [path for path in folder.iterdir() if is_weights(path.name)]
    others = [name for name in names if name != entry and (is_weights(name) or is_changed(name))]
    for name in (*others, entry):
        if access := access_to(earlier if is_weights(name) else [folder / name]):
            access.grant(draft / name)
    for path in sorted(earlier, key=lambda path: path.name not in _ENTRIES):
        if others or path.name != entry:
            path.unlink()
    for some in (others, [entry]):
        for parent in {(folder / name).parent for name in names}:
            if parent.exists():
                sync_directory(parent)  # Else a power cut could reorder these steps.
        for name in some:
            (folder / name).parent.mkdir(exist_ok=True)
            os.replace(draft / name, folder / name)
    sync_directory(folder)


def _write_weights(folder: Path, groups: Sequence[Group], mesh: Mesh, most: int | str) -> None:
    """Writes files of at most `most` bytes. A group that is larger gets one of its own."""
    with all_or_none(mesh, "splitting a model into files"):
        split = _split(groups, most)
    places: dict[str, str] = {}
    for file, numbers in split.filename_to_tensors.items():
        write_groups(folder / file, some := [groups[int(n)] for n in numbers], mesh)
        places |= {key: file for group in some for key in group.outline}
    with all_or_none(mesh, "writing a model's index"):
        if mesh.rank == 0 and split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": places}
            write_atomically(folder / INDEX, json.dumps(index, indent=2).encode())


def _split(groups: Sequence[Group], most: int | str) -> Any:
    sizes = {
        str(n): sum(x.nbytes for x in group.outline.values()) for n, group in enumerate(groups)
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
