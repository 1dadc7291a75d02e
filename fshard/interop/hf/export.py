"""`export_pretrained`: a folder that transformers or peft loads."""

import contextlib
import fnmatch
import functools
import json
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fshard.checkpoint import atomic_io
from fshard.checkpoint.atomic_io import (
    access_to,
    reading,
    sync_directory,
    write_atomically,
    writing,
)
from fshard.checkpoint.export import Convert, write_groups
from fshard.checkpoint.metadata import agreed_contents, named_leaves
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import agree
from fshard.distributed.agreement.failure import all_or_none
from fshard.interop.hf import hub
from fshard.interop.hf.compat import library
from fshard.interop.hf.conversion import file_groups, to_file
from fshard.interop.hf.hub import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    COMPANIONS,
    INDEX,
    WEIGHTS,
    complete,
)
from fshard.interop.hf.lora import adapter_keys, with_adapters
from fshard.interop.hf.origin import Origin, locate
from fshard.sharding.job_barrier import job_barrier
from fshard.sharding.sharded import is_array
from fshard.utils.errors import FshardError, differences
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
) -> None:
    """Writes a folder that transformers or peft loads. Every rank must call this.

    Args:
        directory: The folder.
        tree: `params | frozen | buffers`. With adapters, the parameters are enough.
        like: The name or folder that `from_pretrained` got, whose config and tokenizer to copy.
        lora, model_class, config, revision: What `from_pretrained` got. If it gave adapters, the
            folder holds those alone.
        mesh: As for `save`.
        max_shard_size: As in `save_pretrained`: a larger model is split into several files.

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
        settings = hub.read_config(origin.name, origin.folder, config)
        model = hub.build(settings, model_class, _main_dtype(tree))
        if origin.lora is None:
            chosen, settings = _full_model(model, tree), model.config
            settings.architectures = [type(model).__name__]
            if mesh.rank == 0 and (folder / ADAPTER_CONFIG).exists():
                raise FshardError(
                    f"{folder} holds peft adapters, which transformers would add to this model. "
                    "Export to another directory."
                )
            names, convert = file_groups(model, chosen), functools.partial(to_file, model)
        else:
            chosen, settings = _adapters(model, origin, tree)
            names, convert = [[key] for key in chosen], functools.partial(dict)
        lack = complete(origin.name, origin.folder) if mesh.rank == 0 else None
        extras = _companions(origin) | _saved(settings) if mesh.rank == 0 else {}
    agreed_contents(list(chosen.items()), mesh)
    groups = [{name: chosen[name] for name in group} for group in names]
    with _replacing(folder, mesh) as draft:
        if origin.lora is None:
            _write_weights(draft, groups, convert, mesh, max_shard_size)
        else:
            write_groups(draft / ADAPTER_WEIGHTS, groups, convert, mesh)
        with all_or_none(mesh, "writing a model's config"):
            for name, data in extras.items():
                write_atomically(draft / name, data)
    with all_or_none(mesh, "checking the tokenizer's files"):
        if lack:
            raise FshardError(
                f"The weights and config are in {folder}, but not all of the tokenizer's files are "
                f"cached. Copy them there, or export again with the hub in reach. The cause: {lack}"
            )


def _main_dtype(tree: Mapping[str, Any]) -> torch.dtype:
    counts: Counter[torch.dtype] = Counter({torch.float32: 0})
    for x in tree.values():
        if x.dtype.is_floating_point:
            counts[x.dtype] += x.shape.numel()
    return counts.most_common(1)[0][0]


def _untie_as(model: Any, tree: Mapping[str, Any]) -> None:
    """Unties the weights that `from_pretrained` found to differ, and gave leaves of their own."""
    hub.untie(model, [n for names in hub.aliases(model).values() for n in names[1:] if n in tree])


def _full_model(model: Any, tree: Mapping[str, Any]) -> dict[str, Any]:
    _untie_as(model, tree)
    # A tied weight goes by the name that the others are tied to, where the model says which.
    copies = model.all_tied_weights_keys
    keys = {
        next((other for other in names if other not in copies), name): name
        for name, names in hub.aliases(model).items()
    }
    remedy = "Pass params | frozen | buffers, and lora= and config= if they were used."
    return _select(model, tree, keys, remedy)


def _adapters(model: Any, origin: Origin, tree: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    adapted, _ = with_adapters(model, origin.lora, 0)
    _untie_as(adapted, tree)
    remedy = "Pass params | frozen, and the same lora and config that from_pretrained got."
    chosen = _select(adapted, tree, adapter_keys(adapted, origin.adapters), remedy)
    settings = adapted.active_peft_config
    settings.inference_mode = True
    return chosen, settings


def _select(model: Any, tree: Any, keys: Mapping[str, str], remedy: str) -> dict[str, Any]:
    """The leaves that `keys` name, under those keys, once `tree` is known to fit `model`."""
    own = dict((*model.named_parameters(), *model.named_buffers()))
    wanted = {name: tuple(own[name].shape) for name in keys.values()}
    # The tree may also have tensors of the model that the file does not take.
    found = {name: tuple(x.shape) for name, x in tree.items() if name in wanted or name not in own}
    if how := differences(wanted, found):
        raise FshardError(f"The tree does not fit {type(model).__name__}. It {how}. {remedy}")
    return {key: tree[name] for key, name in keys.items()}


def _companions(origin: Origin) -> dict[str, bytes]:
    """The files of the tokenizer, the processor and generation. Adapters may have their own."""
    found = {}
    folders = filter(None, [origin.folder, origin.adapter_folder])
    for path in (path for folder in folders for path in folder.iterdir()):
        if path.is_file() and any(fnmatch.fnmatch(path.name, p) for p in COMPANIONS):
            with reading(path) as file:
                found[path.name] = file.read()
    return found


def _saved(settings: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        settings.save_pretrained(scratch)
        return {path.name: path.read_bytes() for path in Path(scratch).iterdir()}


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


def _write_weights(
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
