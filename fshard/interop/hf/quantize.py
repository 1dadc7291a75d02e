"""QLoRA: the frozen linear layers of a Hugging Face model, with their weights in 4 bits.

bitsandbytes' own layer keeps its scales in attributes of a `Parameter`, where nothing can shard
them, and saves the gathered weight for backward. Ours has them as leaves, and decodes with plain
operators, so `utils/recomputable.py` applies. The model is built, matched with its files and given
its adapters in floats, without values. Only then do the chosen layers change their class.
"""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fshard.checkpoint.materialize import Fill, copier
from fshard.interop.hf import compat, four_bit, hub
from fshard.interop.hf.compat import library
from fshard.interop.hf.four_bit import KINDS, Encoding, Packed, is_transposed, matrix_shape
from fshard.interop.hf.lora import COPIED
from fshard.utils.errors import FshardError, listing

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Quantization(NamedTuple):
    """What counts of a `BitsAndBytesConfig`. With no `compute_dtype`, layers use their input's."""

    kind: str
    nested: bool
    compute_dtype: torch.dtype | None
    skipped: list[str] | None


def parsed(config: Any, whose: str) -> Quantization | None:
    """`config` is one of transformers, or its dict. This also checks for bitsandbytes."""
    if config is None:
        return None
    get = config.get if isinstance(config, Mapping) else lambda key: getattr(config, key, None)
    method = getattr(get("quant_method"), "value", get("quant_method"))
    if method not in ("bitsandbytes", None) or not get("load_in_4bit"):
        found = "8 bits" if get("load_in_8bit") else method or f"{config!r:.80}"
        found = "neither 4 nor 8 bits" if found == "bitsandbytes" else found
        raise FshardError(
            f"{whose} asks for {found}, and the only quantized weights that fshard loads are "
            "bitsandbytes' in 4 bits. Use a model in full precision, with "
            "quantization_config=BitsAndBytesConfig(load_in_4bit=True) or --quantize nf4."
        )
    four_bit.operators()
    if isinstance(config, Mapping):
        try:
            config = library("transformers").BitsAndBytesConfig(**config)
        except (ValueError, TypeError, AttributeError) as error:
            raise FshardError(f"transformers cannot read {whose}: {error}. Mend it.") from error
    kind, dtype = config.bnb_4bit_quant_type, config.bnb_4bit_compute_dtype
    if kind not in KINDS or dtype not in (*_FLOATS, None):
        raise FshardError(
            f"{whose} asks for {kind!r}, computed in {dtype}. bitsandbytes has only "
            '"nf4" and "fp4", in float32, bfloat16 or float16. Choose among those.'
        )
    return Quantization(kind, config.bnb_4bit_use_double_quant, dtype, config.llm_int8_skip_modules)


def check_use(name: str, lora: Any, tensor_axis: str | None) -> None:
    if lora is None:
        raise FshardError(
            f"{name} would be quantized, and a quantized weight cannot be trained. Train adapters "
            "on it, with lora=LoraConfig(...) or --lora, or load a model in full precision."
        )
    if tensor_axis is not None:
        raise FshardError(
            f'{name} would be quantized, and cannot be split over the tensor axis "{tensor_axis}": '
            "its blocks run across rows. Do without tensor parallelism, or without quantization."
        )


def chosen_layers(
    model: Any, settings: Quantization | None, sources: Mapping[str, Any], new: Collection[str] = ()
) -> dict[str, Encoding]:
    """The encoding of each weight to quantize: as in the files, or else as transformers would.

    A weight that is tied, or that gets `new` values, stays in floats.
    """
    if settings is None:
        return {}
    layers = {
        f"{path}.weight": layer
        for path, layer in model.named_modules()
        if type(layer) is nn.Linear or is_transposed(layer)
    }
    aliases = hub.aliases(model)
    names = [name for name in layers if aliases.get(name) == [name] and name not in new]
    if any(isinstance(x, Packed) for x in sources.values()):
        chosen = {n: x.encoding for n in names if isinstance(x := sources.get(n), Packed)}
    else:
        wide = compat.of(model, "wide_modules")
        skipped = compat.Quantizer.get_modules_to_not_convert(model, settings.skipped, wide)
        names = [n for n in names if compat.is_converted(n.removesuffix(".weight"), skipped)]
        chosen = {n: Encoding(matrix_shape(layers[n]), *settings[:2]) for n in names}
    for name, encoding in chosen.items():
        if encoding.kind != settings.kind:
            raise FshardError(
                f"The files hold {name} in {encoding.kind}, and the config asks for "
                f"{settings.kind}. Ask for {encoding.kind}, or use a model in full precision."
            )
        if (dtype := layers[name].weight.dtype) not in _FLOATS:
            raise FshardError(f"bitsandbytes cannot quantize {dtype}. Pass dtype=torch.float32.")
        layers[name].compute_dtype = settings.compute_dtype  # peft draws its adapters in this.
    return chosen


class Linear4bit(nn.Linear):
    """Computes as bitsandbytes' layer of this name. Code that reads `weight` gets it decoded."""

    encoding: Encoding
    compute_dtype: torch.dtype | None
    weight_dtype: torch.dtype

    def decoded(self, dtype: torch.dtype) -> Tensor:
        return self.encoding.decode(dict(self.named_parameters(recurse=False)), dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.decoded(self.weight_dtype)

    def forward(self, input: Tensor) -> Tensor:
        dtype = self.compute_dtype or input.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return nn.functional.linear(input.to(dtype), self.decoded(dtype), bias).to(input.dtype)


def quantize_layers(
    adapted: Any, origins: Mapping[str, str], chosen: Mapping[str, Encoding]
) -> dict[str, Any]:
    """Changes the layers of a peft model, and returns them by path.

    `origins` has each tensor's name in the base model, by which `chosen` goes.
    """
    lora = library("peft.tuners.lora")
    names = [name for name, old in origins.items() if old in chosen]
    trained = [origins[name] for name in names if COPIED in name]
    for wrapper in (x for x in adapted.modules() if isinstance(x, lora.ParamWrapper)):
        trained += [origins[n] for n in names if adapted.get_parameter(n) is wrapper.get_param()]
    if trained:
        raise FshardError(
            f"modules_to_save or target_parameters names {listing(trained)}, and a quantized "
            "weight cannot be trained. Name its layer in target_modules instead, or quantize a "
            "model in full precision with that layer and the head in llm_int8_skip_modules."
        )
    layers = {}
    for name in names:
        path = name.removesuffix(".weight")
        layer = layers[path] = adapted.get_submodule(path)
        layer.encoding, layer.weight_dtype = chosen[origins[name]], layer.weight.dtype
        layer.was_transposed = is_transposed(layer)
        layer.out_features, layer.in_features = layer.encoding.shape
        for leaf, x in layer.encoding.outline().items():
            setattr(layer, leaf, nn.Parameter(x, requires_grad=False))
        layer.__class__ = Linear4bit
        # Beside a 4-bit layer, peft rounds the adapter's output before it adds it.
        if type(wrapper := adapted.get_submodule(path.rpartition(".")[0])) is lora.Linear:
            wrapper.__class__ = lora.Linear4bit
    return layers


def quantizing_fills(
    layers: Mapping[str, Any],
    fills: Mapping[str, Fill],
    sources: Mapping[str, Any],
    device: torch.device,
) -> dict[str, Fill]:
    """How to fill the leaves of `layers`, given how to fill their weights and where those are."""

    @functools.lru_cache(maxsize=1)  # A layer's leaves are filled one after another.
    def encoded(path: str) -> dict[str, Tensor]:
        layer = layers[path]
        shape = layer.encoding.shape[::-1] if layer.was_transposed else layer.encoding.shape
        weight = torch.empty(shape, dtype=layer.weight_dtype, device=device)
        fills[f"{path}.weight"](weight, (0, 0))
        encoding: Encoding = layer.encoding
        return encoding.encode(weight.T.contiguous() if layer.was_transposed else weight)

    def leaf_of(path: str, leaf: str) -> Callable[[], Tensor]:
        return lambda: encoded(path)[leaf]

    made = {}
    for path, layer in layers.items():
        source = sources.get(f"{path}.weight")
        for leaf in layer.encoding.outline():
            read = source.fills[leaf] if isinstance(source, Packed) else None
            made[f"{path}.{leaf}"] = read or copier(leaf_of(path, leaf))
    return made
