"""The models that `fshard train` trains: its own decoder, and Hugging Face causal models."""

import copy
import dataclasses
import inspect
import json
import math
import os
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fshard
from fshard import FshardError, Mesh
from fshard.cli import llama
from fshard.cli.llama import Tree
from fshard.cli.train import ranks
from fshard.cli.train.config import Settings, flag
from fshard.cli.train.data.tokenizer import Tokenizer, from_transformers
from fshard.cli.train.messages import require

Forward = Callable[[Tree, Tree, Tensor, Tensor | None], tuple[Tensor, Tensor | None]]
"""From full parameters, full frozen weights, tokens and their positions in packed rows.

It gives the logits, and what the model adds to the loss, if anything.
"""


@dataclass(frozen=True)
class LanguageModel:
    """Everything about a model but its weights. `export` takes a folder, params and frozen."""

    title: str
    vocabulary: int
    training: Forward
    evaluating: Forward
    export: Callable[[Path, Tree, Tree], None]
    takes_positions: bool = False
    has_router_loss: bool = False
    local: Any = ()
    """The axes that `fsdp` is to leave ungathered."""
    remarks: Sequence[str] = ()
    """What a user of the export must know."""


def built_in(settings: Settings, mesh: Mesh) -> tuple[LanguageModel, Tree, Tree]:
    """The decoder over bytes, with its sharded params and its frozen weights, which are none."""
    assert settings.width and settings.layers and settings.heads
    config = llama.Config(256, settings.width, settings.layers, settings.heads)

    def forward(config: llama.Config, remat: bool) -> Forward:
        return lambda params, _, x, __: (llama.forward(config, params, x, remat=remat), None)

    model = LanguageModel(
        title=f"decoder over bytes ({config.layers} layers of width {config.width})",
        vocabulary=config.vocabulary,
        training=forward(dataclasses.replace(config, dropout=settings.dropout), settings.remat),
        evaluating=forward(config, False),
        export=lambda folder, params, _: fshard.export(folder / "model.safetensors", params),
    )
    return model, llama.init(config, mesh, settings.seed), {}


# The mesh that --tensor-parallel and --expert-parallel ask for.


def axes(settings: Settings) -> dict[str, int]:
    """Those in use, beside "shard". The tensor axis comes last, which keeps it within a host."""
    sizes = {"expert": settings.expert_parallel, "tensor": settings.tensor_parallel}
    return {name: size for name, size in sizes.items() if size > 1}


def with_axes(mesh: Mesh, settings: Settings) -> Mesh:
    """The ranks of `mesh` on those axes. Every rank calls this."""
    if not (inner := axes(settings)):
        return mesh
    if mesh.size % (group := math.prod(inner.values())):
        flags = " with ".join(f"{flag(name)}-parallel {size}" for name, size in inner.items())
        raise FshardError(
            f"{flags} needs a multiple of {group} ranks, and there are {mesh.size}. "
            f"Start {group * math.ceil(mesh.size / group)}, or pass a size that divides them."
        )
    everything = {"shard": mesh.size // group} | inner
    return fshard.make_mesh(everything, device=mesh.device, timeout=settings.timeout)


def data_mesh(mesh: Mesh, settings: Settings) -> Mesh:
    """The ranks that have rows of their own. Those along the tensor axis share theirs."""
    if settings.tensor_parallel == 1:
        return mesh
    return mesh["shard", "expert"] if settings.expert_parallel > 1 else mesh["shard"]


def check_batch(settings: Settings, mesh: Mesh) -> None:
    if settings.reproducible:  # Its microbatches count over all ranks, and a rank may have none.
        if settings.batch < settings.microbatches:
            raise FshardError(
                f"--batch {settings.batch} has too few rows for --microbatches "
                f"{settings.microbatches}. Pass a larger batch, or fewer microbatches."
            )
        return
    count = data_mesh(mesh, settings).size
    takers = f"{count} ranks" if count == mesh.size else f"{count} tensor-parallel groups"
    if settings.batch < (least := count * settings.microbatches):
        raise FshardError(
            f"--batch {settings.batch} is for all ranks together, and {takers} with "
            f"--microbatches {settings.microbatches} need a row for each. "
            f"Pass --batch {least} or more."
        )
    if settings.expert_parallel > 1 and settings.batch % count:
        raise FshardError(
            f"With --expert-parallel, the {takers} need equal shares of --batch {settings.batch}. "
            f"Pass a multiple of {count}."
        )


# Hugging Face causal models.


class ModelFiles(NamedTuple):
    """All of --model but its weights.

    `config` has the run's dropout, and `published` is the base's own. The base stops generating at
    `stop_ids`. `adapters` is the config of those that --model holds, if it does.
    """

    config: Any
    published: Any
    tokenizer: Tokenizer
    end_of_text: int | None
    stop_ids: list[int]
    adapters: dict[str, Any]

    @property
    def longest(self) -> int | None:
        """The most tokens that it reads at once, if its config says."""
        most = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return most if most and most > 0 else None


def read_model_files(settings: Settings, mesh: Mesh) -> ModelFiles:
    """Rank 0 reads them for all, so that a large job does not flood the hub with requests."""
    name = str(settings.model)
    with ranks.all_or_none(mesh):
        _transformers()
        parts = _read_parts(name, settings) if mesh.rank == 0 else None
    published, tokenizer, stop_ids, adapters = ranks.broadcast(mesh, parts)
    config = _with_dropout(name, published, settings)
    ours = from_transformers(name, tokenizer, stop_ids)
    files = ModelFiles(config, published, ours, tokenizer.eos_token_id, stop_ids, adapters)
    if settings.length_is_fixed and (most := files.longest) and most < settings.length:
        raise FshardError(f"{name} reads at most {most} tokens. Pass --length {most} or less.")
    return files


def _read_parts(name: str, settings: Settings) -> tuple[Any, Any, list[int], dict[str, Any]]:
    """A folder of adapters has the config of its base model, and perhaps a tokenizer of its own."""
    transformers, path = _transformers(), os.path.expanduser(name)
    own = base = {"pretrained_model_name_or_path": path, "trust_remote_code": False}
    try:
        found = transformers.utils.find_adapter_config_file(path)
        adapters = json.loads(Path(found).read_bytes()) if found else {}
        if adapters and not transformers.utils.has_file(path, "config.json"):
            base = own | {"pretrained_model_name_or_path": adapters["base_model_name_or_path"]}
            base["revision"] = adapters.get("revision")
        config = transformers.AutoConfig.from_pretrained(**base)
        has_tokenizer = adapters and transformers.utils.has_file(path, "tokenizer_config.json")
    except Exception as error:  # transformers has no one class for a bad name or config.
        raise FshardError(
            f'"{name}" is not a folder, nor a model of the hub, whose config can be read '
            f"({_brief(error)}). Check the name and the connection, and log in if it is private."
        ) from error
    if adapters and (settings.lora or settings.dropout):
        raise FshardError(
            f"{name} holds adapters, which go on training at their own rank and with no "
            "dropout. Leave out --lora and --dropout, or pass --model their base."
        )
    _check_causal_lm(name, config)
    if quantization_config(settings.quantize, config) and not (settings.lora or adapters):
        raise FshardError(
            f"{name} would be in 4 bits, and a quantized weight cannot be trained. Add --lora."
        )
    tokenizer = _tokenizer(name, own if has_tokenizer else base)
    return config, tokenizer, _stop_ids(config, base), adapters


def _stop_ids(config: Any, where: dict[str, Any]) -> list[int]:
    """The tokens at which `generate` stops."""
    generation = _transformers().GenerationConfig
    try:
        path = where["pretrained_model_name_or_path"]
        ids = generation.from_pretrained(path, revision=where.get("revision")).eos_token_id
    except (OSError, ValueError):
        ids = generation.from_model_config(config).eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or ())


def pretrained(
    files: ModelFiles, settings: Settings, mesh: Mesh, stops: Sequence[int] = ()
) -> tuple[LanguageModel, Tree, Tree]:
    """The model that `settings` name, with its sharded params and frozen weights.

    `stops` are the tokens that end the data's turns. Plain text has none, and ends in its own.
    """
    name, config = str(settings.model), files.config
    if not stops and files.end_of_text is not None:
        stops = [files.end_of_text]
    new_stops = [x for x in stops if x not in files.stop_ids]
    with ranks.all_or_none(mesh):
        lora = lora_config(settings.lora, settings.dropout) if settings.lora else None
        exported = _stopping_at(files.published, new_stops) if new_stops else None
    # Of a multimodal model, the causal class may be the language model alone. It is all that we
    # train, but adapters are exported for the whole, and so must then be continued on that.
    whole, causal = _multimodal_class(config), _transformers().AutoModelForCausalLM
    made_for = (files.adapters.get("auto_mapping") or {}).get("base_model_class")
    model_class = None if whole and made_for == whole else causal
    # What is trained is stored in float32. What is frozen need be no wider than it is used.
    adapted = bool(lora or files.adapters)
    dtype = torch.bfloat16 if adapted and settings.precision == "bf16" else torch.float32
    options: dict[str, Any] = {f"{axis}_axis": axis for axis in axes(settings)}
    options |= {"config": config, "dtype": dtype, "seed": settings.seed}
    options |= {"quantization_config": quantization_config(settings.quantize, config)}
    options |= {"train": settings.dropout > 0, "remat": settings.remat}
    apply, params, frozen, buffers = fshard.from_pretrained(
        name, mesh, lora=lora, model_class=model_class, **options
    )
    if not adapted:
        frozen |= {path: params.pop(path) for path in _beside_language_model(params)}

    def export(folder: Path, params: Tree, frozen: Tree) -> None:
        fshard.export_pretrained(
            folder,
            params if lora else params | frozen | buffers,
            like=name,
            lora=lora,
            model_class=None if lora and whole else model_class,
            config=exported,
            dtype="auto",
        )

    remarks = [f"load the adapters on {whole}"] if lora and whole else []
    if adapted and new_stops:
        remarks += ["peft stops where the base does: give generate this folder's GenerationConfig"]
    router = _router_weight(config, params | frozen)
    base = f"{name} in {settings.quantize}" if settings.quantize else name
    adapters = f" with adapters of rank {settings.lora}" if settings.lora else ""
    forward = _transformers().MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].forward
    model = LanguageModel(
        title=base + adapters,
        vocabulary=config.get_text_config().vocab_size,
        training=_forward(apply, buffers, router),
        evaluating=_forward(apply.eval(), buffers, 0.0),
        export=export,
        takes_positions="position_ids" in inspect.signature(forward).parameters,
        has_router_loss=bool(router),
        local=apply.local,
        remarks=remarks,
    )
    return model, params, frozen


def _multimodal_class(config: Any) -> str | None:
    """The name of the model's class, if that reads images too."""
    cls = _transformers().MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    return cls.__name__ if cls and config.architectures == [cls.__name__] else None


def _beside_language_model(paths: Collection[str]) -> list[str]:
    """A causal class may have a vision tower too, as Gemma 3's does. Text gives that no gradient,
    so all that training would do to it is weight decay."""
    others = [x for x in paths if not x.startswith("model.language_model.")]
    return [x for x in others if x.startswith("model.")] if len(others) < len(paths) else []


def _stopping_at(config: Any, stops: Sequence[int]) -> Any:
    """A config with these stop tokens. The export's generation config adds the base's."""
    config = copy.deepcopy(config)
    has_own = getattr(config, "eos_token_id", None) is not None
    owner = config if has_own else config.get_text_config()
    old = getattr(owner, "eos_token_id", None)
    ids = list(dict.fromkeys([*old, *stops] if isinstance(old, list) else stops))
    owner.eos_token_id = ids[0] if len(ids) == 1 else ids  # A few configs take no list.
    return config


def _forward(apply: Any, buffers: Tree, router: float) -> Forward:
    def forward(params: Tree, frozen: Tree, tokens: Tensor, positions: Tensor | None) -> Any:
        # With no attention mask, transformers masks between sequences whose positions start again.
        options: dict[str, Any] = {} if positions is None else {"position_ids": positions}
        options |= {"output_router_logits": True} if router else {}
        output, _ = apply(params | frozen, buffers, input_ids=tokens, use_cache=False, **options)
        balance = getattr(output, "aux_loss", None) if router else None
        return output.logits, router * balance if isinstance(balance, Tensor) else None

    return forward


def _router_weight(config: Any, paths: Iterable[str]) -> float:
    """What a mixture of experts multiplies its load-balancing loss by, under any of its names."""
    # A dense model of such a family has the setting too, and fails if it is asked for that loss.
    if not any(re.search(r"\.(router|gate)\.", path) for path in paths):
        return 0.0
    text = config.get_text_config()
    owners = text, getattr(text, "ffn_config", None)
    names = "router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight"
    weights = (getattr(owner, name, None) for owner in owners for name in names)
    return float(next(filter(None, weights), 0.0))


def _check_causal_lm(name: str, config: Any) -> None:
    transformers = _transformers()
    # An encoder has a causal class too, but would see the tokens that it is asked to predict.
    encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    encoder = encoder and not getattr(config, "is_decoder", False)
    if encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise FshardError(
            f"{name} is a {config.model_type} model, not a causal language model. Pass --model "
            "one that predicts the next token, or train this one with fshard.from_pretrained."
        )


def _with_dropout(name: str, config: Any, settings: Settings) -> Any:
    """Makes --dropout the only source of dropout, whatever rates the model was published with."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    numbers = (key for key, value in vars(text).items() if type(value) in (int, float))
    rates = [key for key in numbers if re.search("dropout|pdrop", key)]
    if settings.dropout and not settings.lora and not rates:
        raise FshardError(f"{name} has no dropout to set. Leave out --dropout, or add --lora.")
    for key in rates:
        setattr(text, key, 0.0 if settings.lora else settings.dropout)
    return config


def lora_config(rank: int, dropout: float = 0.0) -> Any:
    return require("peft", "--lora").LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        lora_dropout=dropout,
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )


def quantization_config(kind: str | None, config: Any) -> Any:
    """That of --quantize, or of a model that is in 4 bits already."""
    own = getattr(config, "quantization_config", None) or {}
    if own and not own.get("load_in_4bit"):
        raise FshardError(
            f"{config.name_or_path} is quantized by {own.get('quant_method')}, but not to "
            "bitsandbytes' 4 bits. Pass a model in full precision, with --lora --quantize nf4."
        )
    if not (kind or own):
        return None
    require("bitsandbytes", "A base in 4 bits", extra="quantize")
    made = _transformers().BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind or own.get("bnb_4bit_quant_type", "fp4"),
        bnb_4bit_use_double_quant=own.get("bnb_4bit_use_double_quant", not own),
        llm_int8_skip_modules=own.get("llm_int8_skip_modules"),
    )
    made.bnb_4bit_compute_dtype = None  # That of each layer's input, which --precision sets.
    return made


def parameter_count(weights: Sequence[Any]) -> int:
    """Of a base in 4 bits, each byte of a matrix holds two, and the scales hold none."""
    codes = [x for x in weights if x.dtype == torch.uint8 and x.ndim == 2]
    floats = [x for x in weights if x.dtype.is_floating_point]
    return int(sum(x.numel() for x in floats) + 2 * sum(x.numel() for x in codes))


def _tokenizer(name: str, where: dict[str, Any]) -> Any:
    automatic = _transformers().AutoTokenizer
    remedy = "Save the model's tokenizer in its folder, with save_pretrained."
    try:
        tokenizer = automatic.from_pretrained(**where)
    except Exception as error:  # Each kind of tokenizer has its own.
        cause = _brief(error)
        raise FshardError(f"Cannot load the tokenizer of {name} ({cause}). {remedy}") from error
    # Given no files, transformers may make a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise FshardError(f"{name} has no tokenizer. {remedy}")
    return tokenizer


def _brief(error: Exception) -> str:
    return textwrap.shorten(str(error), 300, placeholder=" ...")


def _transformers() -> Any:
    return require("transformers", "--model")
