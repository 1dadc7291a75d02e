"""The models that `fshard train` trains: its own decoder, and Hugging Face causal models."""

import dataclasses
import inspect
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fshard
from fshard import Mesh
from fshard.cli import llama
from fshard.cli.train.config import Settings, flag
from fshard.cli.train.data.tokenizer import Tokenizer, from_transformers
from fshard.distributed.agreement.failure import all_or_none
from fshard.interop.hf import compat, hub
from fshard.interop.hf.origin import locate
from fshard.sharding.pytree import Tree
from fshard.utils.errors import FshardError

# What `fshard train` needs of a model, and its own decoder in that form.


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
    local: Any = ()
    """The axes that `fsdp` is to leave ungathered."""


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
    return model, fshard.init(llama.shapes(config), mesh, llama.fill, seed=settings.seed), {}


# The mesh that --tensor-parallel and --expert-parallel ask for.


def axes(settings: Settings) -> dict[str, int]:
    """Those in use, beside "shard". The tensor axis comes last, which keeps it within a host."""
    sizes = {"expert": settings.expert_parallel, "tensor": settings.tensor_parallel}
    return {name: size for name, size in sizes.items() if size > 1}


def arranged(mesh: Mesh, settings: Settings) -> Mesh:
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


def data_mesh(mesh: Mesh) -> Mesh:
    """The ranks that have rows of their own. Those along the tensor axis share theirs."""
    return mesh[tuple(name for name, _ in mesh.axes if name != "tensor")]


def check_batch(settings: Settings, mesh: Mesh) -> None:
    count = data_mesh(mesh).size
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


# A Hugging Face causal model, in the form that `fshard train` needs.


class Base(NamedTuple):
    """All of --model but its weights. It is `adapted` if only adapters are trained."""

    config: Any
    tokenizer: Tokenizer
    adapted: bool

    @property
    def longest(self) -> int | None:
        """The most tokens that it reads at once, if its config says."""
        most = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return most if most and most > 0 else None


def read_base(settings: Settings, mesh: Mesh) -> Base:
    name = str(settings.model)
    origin = locate(name, mesh, weights=False)
    with all_or_none(mesh, "reading the model's config"):
        if origin.lora and (settings.lora or settings.dropout):
            raise FshardError(
                f"{name} holds adapters, which go on training at their own rank and with no "
                "dropout. Leave out --lora and --dropout, or pass --model their base."
            )
        config = hub.read_config(origin.name, origin.folder, None)
        _check_causal_lm(name, config)
        _set_dropout(name, config, settings)
        own = origin.adapter_folder and (origin.adapter_folder / "tokenizer_config.json").exists()
        tokenizer = _tokenizer(name, origin.adapter_folder if own else origin.folder)
    base = Base(config, from_transformers(name, tokenizer), bool(settings.lora or origin.lora))
    if settings.cuts and (most := base.longest) and most < settings.length:
        raise FshardError(f"{name} reads at most {most} tokens. Pass --length {most} or less.")
    return base


def pretrained(base: Base, settings: Settings, mesh: Mesh) -> tuple[LanguageModel, Tree, Tree]:
    """The model that `settings` name, with its sharded params and frozen weights."""
    name, config = str(settings.model), base.config
    with all_or_none(mesh, "importing the model's libraries"):
        causal = compat.library("transformers").AutoModelForCausalLM
        shared = {"lora": _lora(settings), "model_class": causal}
    # What is trained is stored in float32. What is frozen need be no wider than it is used.
    dtype = torch.bfloat16 if base.adapted and settings.precision == "bf16" else torch.float32
    options: dict[str, Any] = {f"{axis}_axis": axis for axis in axes(settings)}
    options |= {"config": config, "dtype": dtype, "seed": settings.seed}
    options |= {"train": settings.dropout > 0, "remat": settings.remat}
    apply, params, frozen, buffers = _load(name, mesh, **shared, **options)

    def export(folder: Path, params: Tree, frozen: Tree) -> None:
        tree = params if settings.lora else params | frozen | buffers
        fshard.export_pretrained(folder, tree, like=name, **shared)

    router = _router_weight(config, params | frozen) if settings.version > 1 else 0.0
    adapters = f" with adapters of rank {settings.lora}" if settings.lora else ""
    forward = compat.library("transformers").MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].forward
    model = LanguageModel(
        title=name + adapters,
        vocabulary=config.get_text_config().vocab_size,
        training=_forward(apply, buffers, router),
        evaluating=_forward(apply.eval(), buffers, 0.0),
        export=export,
        takes_positions="position_ids" in inspect.signature(forward).parameters,
        local=apply.local,
    )
    return model, params, frozen


def _load(name: str, mesh: Mesh, **options: Any) -> Any:
    """`from_pretrained`, whose errors name flags where they would name its arguments."""
    try:
        return fshard.from_pretrained(name, mesh, **options)
    except FshardError as error:
        error.args = (re.sub(r"\b(tensor|expert)_axis\b", r"--\1-parallel", str(error)),)
        raise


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
    transformers = compat.library("transformers")
    # An encoder has a causal class too, but would see the tokens that it is asked to predict.
    encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    encoder = encoder and not getattr(config, "is_decoder", False)
    if encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise FshardError(
            f"{name} is a {config.model_type} model, not a causal language model. Pass --model "
            "one that predicts the next token, or train this one with fshard.from_pretrained."
        )


def _set_dropout(name: str, config: Any, settings: Settings) -> None:
    """Makes --dropout the only source of dropout, whatever rates the model was published with."""
    text = config.get_text_config()
    numbers = (key for key, value in vars(text).items() if type(value) in (int, float))
    rates = [key for key in numbers if re.search("dropout|pdrop", key)]
    if settings.dropout and not settings.lora and not rates:
        raise FshardError(f"{name} has no dropout to set. Leave out --dropout, or add --lora.")
    for key in rates:
        setattr(text, key, 0.0 if settings.lora else settings.dropout)


def _lora(settings: Settings) -> Any:
    if not settings.lora:
        return None
    return compat.library("peft").LoraConfig(
        r=settings.lora,
        lora_alpha=2 * settings.lora,
        lora_dropout=settings.dropout,
        target_modules="all-linear",
        task_type="CAUSAL_LM",
    )


def _tokenizer(name: str, folder: Path | None) -> Any:
    automatic = compat.library("transformers").AutoTokenizer
    remedy = "Save the model's tokenizer in its folder, with save_pretrained."
    try:
        tokenizer = automatic.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each kind of tokenizer has its own.
        cause = " ".join(str(error).split())[:200]
        raise FshardError(f"Cannot load the tokenizer of {name} ({cause}). {remedy}") from error
    # Given no files, transformers may make a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise FshardError(f"{name} has no tokenizer. {remedy}")
    return tokenizer
