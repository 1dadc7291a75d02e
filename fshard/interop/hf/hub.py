"""A Hugging Face model's files, and the model that they describe, built without its weights."""

import copy
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fshard.checkpoint.atomic_io import damaged
from fshard.checkpoint.safetensors_io import Stored, read_header
from fshard.interop.hf import compat
from fshard.interop.hf.compat import library
from fshard.interop.hf.download import CONFIG, INDEX, WEIGHTS, cause, read_index
from fshard.interop.nn.meta_init import meta_module, seeded
from fshard.utils import FshardError
from fshard.utils.paths import StrPath


def read_config(name: StrPath, folder: Path, given: Any) -> Any:
    """A copy of the config `given`, or else that of the model `name`, which is in `folder`."""
    transformers = library("transformers")
    if given is not None and not isinstance(given, transformers.PreTrainedConfig):
        raise FshardError(
            f"config is a {type(given).__name__}. Pass one such as "
            "transformers.AutoConfig.from_pretrained(name, num_labels=3)."
        )
    if given is None and not (folder / CONFIG).is_file():
        raise FshardError(f"{name} has no {CONFIG}. Pass a model that save_pretrained wrote.")
    try:
        config = given or transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise FshardError(
            f"transformers cannot read {folder / CONFIG}: {cause(error)} "
            "Upgrade transformers, or pass config= and model_class=."
        ) from error
    if getattr(config, "quantization_config", None):
        raise FshardError(f"{name} is quantized, which fshard cannot train. Use full precision.")
    config = copy.deepcopy(config)
    config.name_or_path = os.fspath(name)
    return config


def read_tensors(name: StrPath, folder: Path) -> dict[str, Stored]:
    """Where each tensor lies in the model's safetensors files."""
    if (folder / WEIGHTS).exists():
        return read_header(folder / WEIGHTS)
    if not (folder / INDEX).exists():
        raise FshardError(
            f"{name} has neither {WEIGHTS} nor {INDEX}, and fshard reads no pickles. "
            "Load it once with transformers and call save_pretrained."
        )
    places = read_index(folder)
    headers = {file: read_header(folder / file) for file in sorted(set(places.values()))}
    for key, file in places.items():
        if key not in headers[file]:
            raise damaged(folder / file, f"it lacks {key!r:.200}, which {INDEX} puts there")
    return {key: headers[file][key] for key, file in places.items()}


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
            f"{cause(error)} Pass a model_class that fits it."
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
