"""The folder of a model's files. One rank of each host asks the hub, and the others wait for it."""

import contextlib
import os
import re
import socket
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from fshard.checkpoint.atomic_io import damaged, read_json
from fshard.checkpoint.safetensors_io import MAX_HEADER_BYTES
from fshard.core import Mesh
from fshard.distributed import all_gather_json, all_or_none
from fshard.distributed.worker import Worker
from fshard.interop.hf.compat import library
from fshard.utils import FshardError
from fshard.utils.paths import StrPath

WEIGHTS, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
COMPANIONS = (
    *("tokenizer*", "vocab*", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("*.model", "*.spm", "*.tiktoken", "*.codes", "tekken.json", "normalizer.json"),
    *("chat_template.*", "generation_config.json", "*processor_config.json"),
)
"""The files of the tokenizer, the processor and generation, which an export copies."""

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
    except FshardError as error:
        return str(error)
    return None


def _snapshot(
    name: StrPath, patterns: Sequence[str], revision: str | None, *, progress: bool = False
) -> Path:
    """The cache's folder, once it holds the hub's files that match `patterns`."""
    download = library("huggingface_hub").snapshot_download
    chosen = {"allow_patterns": [*patterns], "ignore_patterns": ["*/*"]}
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
