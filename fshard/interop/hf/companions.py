"""The files of an export that are not weights: its config, and copies of the base's files."""

import json
import tempfile
from pathlib import Path
from typing import Any

from fshard.checkpoint.atomic_io import parse_json, read_json, reading
from fshard.checkpoint.safetensors_io import MAX_HEADER_BYTES
from fshard.interop.hf.compat import library
from fshard.interop.hf.hub import COMPANIONS, CONFIG, TEMPLATES
from fshard.interop.hf.origin import Origin

_GENERATION = "generation_config.json"


def companions(origin: Origin, settings: Any, given: Any) -> dict[str, bytes]:
    """By relative path. `settings` is the config to write, and `given` the caller's, if any."""
    files = _copied(origin.folder)
    if origin.adapter_folder:
        own = _copied(origin.adapter_folder)
        if "tokenizer_config.json" in own:  # A template of the base would override this one's.
            files = {name: data for name, data in files.items() if "chat_template" not in name}
        files |= own
    if given is not None and (origin.folder / CONFIG).exists():
        files |= _with_stop_tokens(files.get(_GENERATION), origin.folder, given)
    with tempfile.TemporaryDirectory() as scratch:
        settings.save_pretrained(scratch)
        return files | {path.name: path.read_bytes() for path in Path(scratch).iterdir()}


def _copied(folder: Path) -> dict[str, bytes]:
    found = {}
    for path in (path for pattern in (*COMPANIONS, TEMPLATES) for path in folder.glob(pattern)):
        if path.is_file():
            with reading(path) as file:
                found[path.relative_to(folder).as_posix()] = file.read()
    return found


def _with_stop_tokens(old: bytes | None, folder: Path, given: Any) -> dict[str, bytes]:
    """`generate` ignores the model's config, so the stop tokens of `given` must go here too."""
    derive = library("transformers").GenerationConfig.from_model_config
    if old is None:
        generation = derive(read_json(folder / CONFIG, MAX_HEADER_BYTES)).to_diff_dict()
    else:
        generation = parse_json(folder / _GENERATION, old)
    stops = _stop_tokens(generation)
    if not (new := [x for x in _stop_tokens(derive(given).to_dict()) if x not in stops]):
        return {}
    generation = generation | {"eos_token_id": stops + new}
    generation.pop("_from_model_config", None)
    return {_GENERATION: json.dumps(generation, indent=2).encode()}


def _stop_tokens(generation: dict[str, Any]) -> list[int]:
    ids = generation.get("eos_token_id")
    return [ids] if isinstance(ids, int) else list(ids or ())
