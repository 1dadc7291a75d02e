"""A Hugging Face model's files, and the model that they describe, built without its weights."""

import contextlib
import copy
import os
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fshard.checkpoint.atomic_io import damaged, read_json
from fshard.checkpoint.safetensors_io import MAX_HEADER_BYTES, Stored, read_header
from fshard.interop.hf import compat
from fshard.interop.hf.compat import library
from fshard.interop.nn.meta_init import meta_module, seeded
from fshard.utils import FshardError
from fshard.utils.paths import StrPath

WEIGHTS, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"


def folder_with(name: StrPath, patterns: Sequence[str], revision: str | None) -> Path:
    """The folder `name`, or that in which the hub's files that match `patterns` are cached."""
    if os.path.isdir(os.path.expanduser(name)):
        return Path(name).expanduser()
    download = library("huggingface_hub").snapshot_download
    try:
        with _progress_bars(shown=any(p.endswith(".safetensors") for p in patterns)):
            return Path(download(os.fspath(name), revision=revision, allow_patterns=[*patterns]))
    except Exception as error:  # The hub's client has many, and they vary by release.
        raise FshardError(
            f'"{name}" is not a folder, nor a model that the Hugging Face hub gives us '
            f"({type(error).__name__}: {_cause(error)}). Check the name and the connection, "
            "and log in if the model is private."
        ) from error


@contextlib.contextmanager
def _progress_bars(*, shown: bool) -> Iterator[None]:
    """The hub draws a bar even for a small file that it has cached, and does so on every rank."""
    utils = library("huggingface_hub.utils")
    with contextlib.ExitStack() as stack:
        if not shown and not utils.are_progress_bars_disabled():
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            utils.disable_progress_bars()
            stack.callback(utils.enable_progress_bars)
        yield


def _cause(error: Exception) -> str:
    """On one line. A validator gives the reason on its second, and a list of models is cut off."""
    return textwrap.shorten(str(error), 400, placeholder=" ...")


def read_config(name: StrPath, revision: str | None, given: Any) -> Any:
    """A copy of the config `given`, or else the model's own."""
    transformers = library("transformers")
    if given is not None and not isinstance(given, transformers.PreTrainedConfig):
        raise FshardError(
            f"config is a {type(given).__name__}. Pass one such as "
            "transformers.AutoConfig.from_pretrained(name, num_labels=3)."
        )
    folder = folder_with(name, [CONFIG, ADAPTER_CONFIG], revision)
    if (folder / ADAPTER_CONFIG).exists():
        raise FshardError(
            f"{name} holds peft adapters. Pass the base model, or merge them into it with peft."
        )
    if given is None and not (folder / CONFIG).is_file():
        raise FshardError(f"{name} has no {CONFIG}. Pass a model that save_pretrained wrote.")
    try:
        config = given or transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise FshardError(
            f"transformers cannot read {folder / CONFIG}: {_cause(error)} "
            "Upgrade transformers, or pass config= and model_class=."
        ) from error
    if getattr(config, "quantization_config", None):
        raise FshardError(f"{name} is quantized, which fshard cannot train. Use full precision.")
    config = copy.deepcopy(config)
    config.name_or_path = os.fspath(name)
    return config


def read_tensors(name: StrPath, revision: str | None) -> dict[str, Stored]:
    """Where each tensor lies in the model's safetensors files."""
    folder = folder_with(name, [WEIGHTS, INDEX], revision)
    if (folder / WEIGHTS).exists():
        return read_header(folder / WEIGHTS)
    if not (folder / INDEX).exists():
        raise FshardError(
            f"{name} has neither {WEIGHTS} nor {INDEX}, and fshard reads no pickles. "
            "Load it once with transformers and call save_pretrained."
        )
    places = read_json(folder / INDEX, MAX_HEADER_BYTES).get("weight_map")
    if not isinstance(places, dict) or not all(map(_is_file_name, places.values())):
        raise damaged(folder / INDEX, "its weight_map does not name files in its own folder")
    files = sorted(set(places.values()))
    folder = folder_with(name, files, revision)
    headers = {file: read_header(folder / file) for file in files}
    for key, file in places.items():
        if key not in headers[file]:
            raise damaged(folder / file, f"it lacks {key!r:.200}, which {INDEX} puts there")
    return {key: headers[file][key] for key, file in places.items()}


def _is_file_name(x: object) -> bool:
    return isinstance(x, str) and re.fullmatch(r"[\w.-]+\.safetensors", x) is not None


def build(config: Any, model_class: Any, dtype: torch.dtype) -> Any:
    """The model, with its parameters on the meta device and its buffers as it computes them."""
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise FshardError(f"dtype is {dtype!r}. Pass a floating one, such as torch.float32.")
    cls = model_class or _named_class(config)
    is_model = isinstance(cls, type) and issubclass(cls, library("transformers").PreTrainedModel)
    make = compat.of(cls, "from_config") if is_model else getattr(cls, "from_config", None)
    if make is None:
        raise FshardError(
            f"model_class is {cls!r}. Pass a class such as transformers.AutoModelForCausalLM."
        )
    try:
        with seeded(0):
            model = meta_module(lambda: make(config, dtype=dtype))
    except (ValueError, TypeError, AttributeError) as error:
        raise FshardError(
            f"{cls.__name__} cannot be built from the config of {config.name_or_path}: "
            f"{_cause(error)} Pass a model_class that fits it."
        ) from error
    # Some models keep a few weights wide whatever the dtype, as transformers' own loader does.
    for pattern, wide in compat.of(model, "dtype_plan")(dtype).items():
        for name, x in (*model.named_parameters(), *model.named_buffers()):
            if x.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                x.data = x.data.to(wide)
    return model


def _named_class(config: Any) -> Any:
    names = config.architectures or []
    cls = getattr(library("transformers"), str(names[0]), None) if names else None
    if cls is None:
        raise FshardError(
            f"The config of {config.name_or_path} names no class that transformers has (its "
            f"architectures are {names}). Pass one, as in model_class=AutoModelForCausalLM."
        )
    return cls


def aliases(model: nn.Module) -> dict[str, list[str]]:
    """All names of each parameter and persistent buffer, under its first."""
    first = {id(x): name for name, x in (*model.named_parameters(), *model.named_buffers())}
    found: dict[str, list[str]] = {}
    for name, x in model.state_dict(keep_vars=True).items():
        if id(x) in first:
            found.setdefault(first[id(x)], []).append(name)
    return found


def untie(model: nn.Module, names: Iterable[str]) -> None:
    """Gives each of these names a parameter of its own."""
    for name in names:
        old, (path, _, own) = model.get_parameter(name), name.rpartition(".")
        owner = model.get_submodule(path)
        setattr(owner, own, nn.Parameter(old.detach().clone(), old.requires_grad))
