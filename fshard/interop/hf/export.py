"""`export_pretrained`: a folder that transformers or peft loads."""

import fnmatch
import functools
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fshard.checkpoint import StrPath, reading, write_atomically
from fshard.checkpoint.export import write_groups
from fshard.checkpoint.metadata import agreed_contents, named_leaves, resolve_mesh
from fshard.core import Mesh
from fshard.distributed import all_or_none
from fshard.interop.hf import hub
from fshard.interop.hf.conversion import file_groups, to_file
from fshard.interop.hf.download import ADAPTER_CONFIG, ADAPTER_WEIGHTS, COMPANIONS, complete
from fshard.interop.hf.lora import adapter_keys, with_adapters
from fshard.interop.hf.origin import Origin, locate
from fshard.interop.hf.weight_files import replacing, write_weights
from fshard.sharding import is_array
from fshard.utils import FshardError, listing
from fshard.utils.paths import local_path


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
    mesh = resolve_mesh("export_pretrained", named_leaves(tree)[0], mesh)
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
    with replacing(folder, mesh) as draft:
        if origin.lora is None:
            write_weights(draft, groups, convert, mesh, max_shard_size)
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
        counts[x.dtype] += x.shape.numel() * x.dtype.is_floating_point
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
    differences = {
        "lacks": [name for name in keys.values() if name not in tree],
        "has the unknown": [name for name in tree if name not in own],
        "has": [
            f"{name} as {tuple(tree[name].shape)} instead of {tuple(own[name].shape)}"
            for name in keys.values()
            if name in tree and tree[name].shape != own[name].shape
        ],
    }
    if how := [f"It {words} {listing(some)}." for words, some in differences.items() if some]:
        raise FshardError(f"The tree does not fit {type(model).__name__}. {' '.join(how)} {remedy}")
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
