"""Finding a Hugging Face model's files, and building the model that they describe without weights.

One rank of each host asks the hub for the files, and the others wait for it.
"""

import contextlib
import copy
import os
import re
import socket
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fshard.checkpoint.atomic_io import damaged, read_json
from fshard.checkpoint.safetensors_io import MAX_HEADER_BYTES, Stored, read_header
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import all_gather_json
from fshard.distributed.agreement.failure import all_or_none
from fshard.distributed.worker import Worker
from fshard.interop.hf import compat
from fshard.interop.hf.compat import library
from fshard.interop.hf.four_bit import with_packed
from fshard.interop.nn.meta_init import meta_module, seeded_by_path
from fshard.utils.errors import FshardError
from fshard.utils.paths import StrPath

WEIGHTS, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
COMPANIONS = (
    *("tokenizer*", "vocab*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("*.model", "*.spm", "*.tiktoken", "*.codes", "tekken.json", "normalizer.json"),
    *("chat_template.*", "generation_config.json", "*processor_config.json"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py"),
    *("audio_tokenizer_config.json", "LICENSE*", "NOTICE*"),
)
"""What an export copies: the files of the tokenizer, the processor and generation, the code that
their `auto_map`s name, and the licence."""
TEMPLATES = "additional_chat_templates/*.jinja"
"""The only files that it copies from a subfolder."""

_POLL_SECONDS = 0.5


def fetch(name: StrPath, mesh: Mesh, *, revision: str | None = None, weights: bool = True) -> Path:
    """The folder `name`, or that in which the hub's model is cached. Every rank must call this.

    It holds all that an export needs, so that a job which has loaded can export offline.
    """
    with all_or_none(mesh, "finding a model"):
        local = Path(name).expanduser()
        cache = library("huggingface_hub.constants").HF_HUB_CACHE
        wish = None if local.is_dir() else [socket.gethostname(), cache, os.fspath(name), revision]
    wishes = all_gather_json(mesh, wish)
    if not any(wishes):
        return local
    leader, worker = wishes.index(wish), Worker("download")
    leads = wish is not None and leader == mesh.world.rank
    job = worker.submit(lambda: str(_download(name, revision, weights) if leads else local))
    # A download may outlast the mesh's timeout, so ranks keep meeting until it is done.
    while not all(all_gather_json(mesh, job.done)):
        job.join(_POLL_SECONDS)
    with all_or_none(mesh, "downloading a model"):
        found = job.result()
    shared = Path(all_gather_json(mesh, found)[leader])
    with all_or_none(mesh, "downloading a model"):
        # Containers may have the same host name, and disks of their own.
        if wish is not None and not shared.is_dir():
            return _download(name, revision, weights)
        return local if wish is None else shared


def _download(name: StrPath, revision: str | None, weights: bool) -> Path:
    needed = [CONFIG, ADAPTER_CONFIG, ADAPTER_WEIGHTS, *([WEIGHTS, INDEX] if weights else [])]
    folder = _snapshot(name, needed, revision, progress=weights)
    commit = folder.name  # The branch may move meanwhile.
    if weights and not (folder / WEIGHTS).exists() and (folder / INDEX).exists():
        _snapshot(name, sorted(set(read_index(folder).values())), commit, progress=True)
    complete(name, folder)  # Only an export would miss these.
    return folder


def complete(name: StrPath, folder: Path) -> str | None:
    """Adds the files that an export copies to what `fetch` gave. If it cannot, it returns why."""
    try:
        if not Path(name).expanduser().is_dir():
            _snapshot(name, COMPANIONS, folder.name)
            # The hub's client warns if nothing matches.
            _snapshot(name, [TEMPLATES, CONFIG, ADAPTER_CONFIG], folder.name)
    except FshardError as error:
        return str(error)
    return None


def _snapshot(
    name: StrPath, patterns: Sequence[str], revision: str | None, *, progress: bool = False
) -> Path:
    """The cache's folder, once it holds the hub's files that match `patterns`."""
    download = library("huggingface_hub").snapshot_download
    # The hub's "*" also matches a "/".
    nested = [] if TEMPLATES in patterns else ["*/*"]
    chosen = {"allow_patterns": [*patterns], "ignore_patterns": nested}
    try:
        with _progress_bars(shown=progress):
            return Path(download(os.fspath(name), revision=revision, **chosen))
    except Exception as error:  # The hub's client has many, and they vary by release.
        raise FshardError(
            f'"{name}" is not a folder, nor a model that the Hugging Face hub gives us '
            f"({type(error).__name__}: {cause(error)}). Check the name and the connection, "
            "and log in if the model is private."
        ) from error


@contextlib.contextmanager
def _progress_bars(*, shown: bool) -> Iterator[None]:
    """The hub draws a bar even for a small file that it has cached."""
    utils = library("huggingface_hub.utils")
    with contextlib.ExitStack() as stack:
        if not shown and not utils.are_progress_bars_disabled():
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            utils.disable_progress_bars()
            stack.callback(utils.enable_progress_bars)
        yield


def cause(error: Exception) -> str:
    """On one line. A validator gives the reason on its second, and a list of models is cut off."""
    return textwrap.shorten(str(error), 400, placeholder=" ...")


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor, for a model that is split into several."""
    places = read_json(folder / INDEX, MAX_HEADER_BYTES).get("weight_map")
    if not isinstance(places, dict) or not all(map(_is_file_name, places.values())):
        raise damaged(folder / INDEX, "its weight_map does not name files in its own folder")
    return places


def _is_file_name(x: object) -> bool:
    return isinstance(x, str) and re.fullmatch(r"[\w.-]+\.safetensors", x) is not None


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
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):  # Models are built, and exported, in floats.
        vars(part).pop("quantization_config", None)
    config.name_or_path = os.fspath(name)
    return config


def read_quantization(folder: Path) -> Any:
    """The `quantization_config` of the model in `folder`, as a dict, if it has one."""
    has_config = (folder / CONFIG).is_file()
    config = read_json(folder / CONFIG, MAX_HEADER_BYTES) if has_config else {}
    return config.get("quantization_config")


def read_tensors(name: StrPath, folder: Path) -> dict[str, Stored]:
    """Where each tensor lies in the model's safetensors files."""
    if (folder / WEIGHTS).exists():
        return with_packed(read_header(folder / WEIGHTS))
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
    return with_packed({key: headers[file][key] for key, file in places.items()})


def own_dtype(config: Any, folder: Path) -> torch.dtype:
    """As transformers finds it: in the config, or else in the files."""
    if config.dtype:  # save_pretrained leaves its name in the model's own config.
        named: torch.dtype = getattr(torch, str(config.dtype).removeprefix("torch."), config.dtype)
        return named
    dtypes = (x.dtype for x in read_tensors(config.name_or_path, folder).values())
    return next((dtype for dtype in dtypes if dtype.is_floating_point), torch.float32)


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
        with seeded_by_path(0):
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


def layer_classes(model: Any) -> list[type[nn.Module]]:
    """The classes of the model's repeated layers, if it says which they are."""
    names = compat.of(model, "block_names") or ()
    layer = library("transformers.modeling_layers").GradientCheckpointingLayer
    classes = dict.fromkeys(type(part) for part in model.modules())
    found = [cls for cls in classes if issubclass(cls, layer)]
    return found or [cls for cls in classes if cls.__name__ in names]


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
