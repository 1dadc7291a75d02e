"""`from_pretrained`: a Hugging Face model of which each rank reads only its own slices."""

import os
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from fshard.checkpoint.atomic_io import reading
from fshard.checkpoint.materialize import Fill, copier, filled
from fshard.checkpoint.safetensors_io import Stored
from fshard.core.comm_op import FingerprintLike
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import agree
from fshard.distributed.agreement.failure import all_or_none
from fshard.interop.hf import hub, quantize
from fshard.interop.hf.conversion import sources
from fshard.interop.hf.key_matching import inside, match_tensors
from fshard.interop.hf.lora import COPIED, match_adapters, with_adapters
from fshard.interop.hf.origin import Origin, locate
from fshard.interop.hf.parallel.module import from_model
from fshard.interop.nn.functional import Apply
from fshard.interop.nn.run import Tensors
from fshard.sharding.job_barrier import job_barrier
from fshard.sharding.shard import Rule, agreed_layouts
from fshard.sharding.sharded import Sharded
from fshard.utils.errors import FshardError, listing
from fshard.utils.paths import StrPath

Blocks = bool | type[nn.Module] | Iterable[type[nn.Module]]


def from_pretrained(
    name_or_path: StrPath,
    mesh: Mesh,
    *,
    dtype: torch.dtype | None = None,
    train: bool = False,
    remat: Blocks = (),
    lora: Any = None,
    quantization_config: Any = None,
    rule: Rule | None = None,
    model_class: Any = None,
    config: Any = None,
    fresh: Iterable[str] = (),
    seed: int = 0,
    revision: str | None = None,
    tensor_axis: str | None = None,
    expert_axis: str | None = None,
) -> tuple[Apply, dict[str, Sharded], dict[str, Sharded], Tensors]:
    """Loads a Hugging Face model, each rank reading only its own shards.

    Args:
        name_or_path: Its name on the hub, or its folder. Or those of LoRA adapters, to continue
            from them on the base model that they name.
        mesh, rule: As for `shard`.
        dtype: That of the weights. The default is the model's own.
        train: Whether dropout is on.
        remat: The classes of blocks to recompute, or `True` for the model's layers.
        lora: A `peft.LoraConfig`, or the name or folder of trained adapters. The adapters are then
            the parameters, and the base is frozen.
        quantization_config: A `transformers.BitsAndBytesConfig` with `load_in_4bit`, to hold the
            base's linear layers in 4 bits. It needs `lora`. A 4-bit folder has its own.
        model_class, config: Replace those of the files. A larger `vocab_size` adds tokens.
        fresh: Submodules, such as a new head, that are initialised instead of read.
        seed: For `fresh` and the adapters.
        revision: The hub's branch, tag or commit.
        tensor_axis: The axis over which to split layers, by the model's `tp_plan`. Its ranks must
            share a batch. Call `apply` within `fsdp(f, local=apply.local)`.
        expert_axis: The same for experts, by the model's `ep_plan`. Its ranks have batches of
            their own, unless it is also the tensor axis.

    Returns:
        What `from_module` returns, with the weights sharded.

    Example:
        >>> apply, weights, frozen, buffers = fshard.from_pretrained("my-model", mesh, train=True)
    """
    mesh = job_barrier("from_pretrained", mesh)
    with all_or_none(mesh, "reading quantization_config"):
        quantization = quantize.parsed(quantization_config, "quantization_config")
    origin = locate(name_or_path, mesh, revision=revision, lora=lora)
    with all_or_none(mesh, "building a model"):
        settings = hub.read_config(origin.name, origin.folder, config)
        own = hub.read_quantization(origin.folder) or getattr(config, "quantization_config", None)
        stored = quantize.parsed(own, f"The config of {origin.name}")
        if quantization := quantization or stored:
            quantize.check_use(origin.name, origin.lora, tensor_axis)
        tensors = hub.read_tensors(origin.name, origin.folder)
        model = hub.build(settings, model_class, dtype or hub.own_dtype(settings, origin.folder))
        new = inside(model, (fresh,) if isinstance(fresh, str) else fresh)
        fills, grown = match_tensors(model, tensors, new, seed, may_grow=config is not None)
        blocks = _layers(model) if remat is True else remat or ()
        if origin.lora is not None:
            found = sources(model, tensors)[0] if quantization else {}
            chosen = quantize.chosen_layers(model, quantization, found, new | grown)
            model, fills, before = _adapted(model, origin, fills, new | grown, seed)
            layers = quantize.quantize_layers(model, before, chosen)
            found = {name: found[old] for name, old in before.items() if old in found}
            fills |= quantize.quantizing_fills(layers, dict(fills), found, mesh.device)
        apply, params, frozen, buffers, rule = from_model(
            model.train(train),
            mesh,
            tensor_axis=tensor_axis,
            expert_axis=expert_axis,
            remat=blocks,
            rule=rule,
        )
        fingerprints: list[FingerprintLike] = [("the seed", repr(seed)), ("train", repr(train))]
        fingerprints += [("tensor_axis", repr(tensor_axis)), ("expert_axis", repr(expert_axis))]
        fingerprints += [("the quantization", repr(quantization))]
        fingerprints += [_fingerprint(tensors), _fingerprint(origin.adapters)]
    weights = params | frozen
    layouts = agreed_layouts(list(weights.items()), mesh, rule, values=False)
    agree(mesh, fingerprints, "Give from_pretrained the same model and options on every rank.")
    with all_or_none(mesh, "reading a model"):
        shards = {
            name: filled(x, at, fills.get(name) or copier(x.detach))
            for (name, x), at in zip(weights.items(), layouts, strict=True)
            if at is not None
        }
        with torch.inference_mode(False):
            buffers = {name: x.to(mesh.device, copy=True) for name, x in buffers.items()}
            for name in buffers.keys() & fills.keys():
                fills[name](buffers[name], [0] * buffers[name].ndim)
    return apply, {n: shards[n] for n in params}, {n: shards[n] for n in frozen}, buffers


def _adapted(
    model: Any, origin: Origin, fills: Mapping[str, Fill], new: set[str], seed: int
) -> tuple[Any, dict[str, Fill], dict[str, str]]:
    """The peft model, its fills, and the names that its tensors had in `model`.

    `new` names the tensors that the base's files do not give.
    """
    adapted, before = with_adapters(model, origin.lora, seed)
    stored = match_adapters(adapted, origin.adapters) if origin.adapter_folder else {}
    if lost := new - {old for name, old in before.items() if COPIED in name or name in stored}:
        raise FshardError(
            f"{listing(sorted(lost))} would have new values, yet be neither trained nor saved "
            "with the adapters. List their modules in the LoraConfig's modules_to_save."
        )
    kept = {name: fills[old] for name, old in before.items() if old in fills}
    return adapted, kept | stored, before


def _layers(model: Any) -> list[type[nn.Module]]:
    if not (found := hub.layer_classes(model)):
        raise FshardError(
            f"{type(model).__name__} does not say which modules are its layers. "
            "Pass remat a list of classes."
        )
    return found


def _fingerprint(tensors: Mapping[str, Stored]) -> FingerprintLike:
    """Tells apart, from a little of each file, two models that have the same shapes."""
    total = 0
    for path in sorted({x.path for x in tensors.values()}):
        with reading(path) as file:
            size = os.fstat(file.fileno()).st_size
            for offset in range(0, size, max(size // 16, 4096)):
                total = zlib.crc32(os.pread(file.fileno(), 4096, offset), total)
    return "the fingerprint of the model's files", f"{total:08x}"
