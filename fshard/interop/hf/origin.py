"""What a name stands for: a model, or peft adapters and the model that they were trained on."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fshard.checkpoint.atomic_io import read_json
from fshard.checkpoint.safetensors_io import MAX_HEADER_BYTES, Stored, read_header
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.failure import all_or_none
from fshard.interop.hf.compat import library
from fshard.interop.hf.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, cause, fetch
from fshard.utils.errors import FshardError
from fshard.utils.paths import StrPath


@dataclass(frozen=True)
class Origin:
    """The model `name` in `folder`, and the adapters to put on it."""

    name: str
    folder: Path
    revision: str | None
    lora: Any = None
    """A `peft.LoraConfig`."""
    adapter_folder: Path | None = None
    adapters: dict[str, Stored] = field(default_factory=dict)
    """The tensors in `adapter_folder`. Without one, adapters start afresh."""


def locate(
    name: StrPath,
    mesh: Mesh,
    *,
    revision: str | None = None,
    lora: Any = None,
    weights: bool = True,
) -> Origin:
    """Finds or downloads what `from_pretrained`'s arguments name. Every rank must call this."""
    folder = fetch(name, mesh, revision=revision, weights=weights)
    is_adapter = (folder / ADAPTER_CONFIG).exists()
    if not is_adapter and not isinstance(lora, str | os.PathLike):
        return Origin(os.fspath(name), folder, revision, lora)
    source = folder if is_adapter else fetch(lora, mesh, weights=False)
    with all_or_none(mesh, "reading adapters"):
        if is_adapter and lora is not None:
            raise FshardError(
                f"{name} holds peft adapters already. Leave out lora= to continue from them, or "
                "pass their base model."
            )
        lora, tensors = _read_adapters(source)
        # As in transformers, adapters that lie beside a model belong to that one.
        elsewhere = is_adapter and not (folder / CONFIG).exists()
        if elsewhere and not lora.base_model_name_or_path:
            raise FshardError(f"{name} names no base model. Pass that, with lora={str(name)!r}.")
    if elsewhere:
        base, revision = lora.base_model_name_or_path, lora.revision
        try:
            name, folder = base, fetch(base, mesh, revision=revision, weights=weights)
        except FshardError as error:
            error.args = (
                f"{error} It is the base of the adapters in {name}. If it has moved, pass it "
                f"with lora={str(name)!r}.",
            )
            raise
    lora.base_model_name_or_path, lora.inference_mode = os.fspath(name), False
    return Origin(os.fspath(name), folder, revision, lora, source, tensors)


def _read_adapters(folder: Path) -> tuple[Any, dict[str, Stored]]:
    for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (folder / file).exists():
            raise FshardError(
                f"{folder} has no {file}. Pass peft adapters that save_pretrained or "
                "export_pretrained wrote, in safetensors."
            )
    kind = read_json(folder / ADAPTER_CONFIG, MAX_HEADER_BYTES).get("peft_type")
    if kind != "LORA":
        raise FshardError(
            f"{folder} holds peft adapters of type {kind}, and from_pretrained reads only LoRA. "
            "Load them with peft, and use fshard.from_module."
        )
    peft = library("peft")
    try:
        lora = peft.LoraConfig.from_pretrained(str(folder))
    except (ValueError, TypeError) as error:
        raise FshardError(
            f"peft cannot read {folder / ADAPTER_CONFIG}: {cause(error)} Upgrade peft."
        ) from error
    return lora, read_header(folder / ADAPTER_WEIGHTS)
