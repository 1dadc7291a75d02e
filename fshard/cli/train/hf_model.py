"""A Hugging Face causal model, in the form that `fshard train` needs."""

import functools
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fshard
from fshard import Mesh
from fshard.cli.train.config import Settings
from fshard.cli.train.model import LanguageModel, Logits
from fshard.distributed import all_or_none
from fshard.interop.hf import compat, hub
from fshard.sharding import Tree
from fshard.utils import FshardError


def pretrained(settings: Settings, mesh: Mesh) -> tuple[LanguageModel, Tree, Tree]:
    """The model that `settings` name, with its sharded params and frozen weights."""
    name = str(settings.model)
    with all_or_none(mesh, "reading the model's config"):
        config = hub.read_config(name, None, None)
        _check_causal_lm(name, config, settings.length)
        _set_dropout(name, config, settings)
        tokenizer = _tokenizer(name)
        causal = compat.library("transformers").AutoModelForCausalLM
        shared = {"lora": _lora(settings), "model_class": causal}
    # What is trained is stored in float32. What is frozen need be no wider than it is used.
    dtype = torch.bfloat16 if settings.lora and settings.precision == "bf16" else torch.float32
    load = functools.partial(
        fshard.from_pretrained, name, mesh, config=config, dtype=dtype, seed=settings.seed, **shared
    )
    without_dropout = load(train=False)[0] if settings.dropout else None
    apply, params, frozen, buffers = load(train=settings.dropout > 0, remat=settings.remat)

    def export(folder: Path, params: Tree, frozen: Tree) -> None:
        tree = params if settings.lora else params | frozen | buffers
        fshard.export_pretrained(folder, tree, like=name, **shared)

    model = LanguageModel(
        title=f"{name} with adapters of rank {settings.lora}" if settings.lora else name,
        training=_logits(apply, buffers),
        evaluating=_logits(without_dropout or apply, buffers),
        encode=functools.partial(_encode, name, tokenizer, config.get_text_config().vocab_size),
        decode=tokenizer.decode,
        export=export,
    )
    return model, params, frozen


def _logits(apply: Any, buffers: Tree) -> Logits:
    def logits(params: Tree, frozen: Tree, tokens: Tensor) -> Any:
        return apply(params | frozen, buffers, input_ids=tokens, use_cache=False)[0].logits

    return logits


def _check_causal_lm(name: str, config: Any, length: int) -> None:
    transformers = compat.library("transformers")
    # An encoder has a causal class too, but would see the tokens that it is asked to predict.
    encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    encoder = encoder and not getattr(config, "is_decoder", False)
    if encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise FshardError(
            f"{name} is a {config.model_type} model, not a causal language model. Pass --model "
            "one that predicts the next token, or train this one with fshard.from_pretrained."
        )
    most = getattr(config.get_text_config(), "max_position_embeddings", None)
    if most is not None and 0 < most < length:
        raise FshardError(f"{name} reads at most {most} tokens. Pass --length {most} or less.")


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


def _tokenizer(name: str) -> Any:
    automatic = compat.library("transformers").AutoTokenizer
    remedy = "Save the model's tokenizer in its folder, with save_pretrained."
    try:
        tokenizer = automatic.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Each kind of tokenizer has its own.
        cause = " ".join(str(error).split())[:200]
        raise FshardError(f"Cannot load the tokenizer of {name} ({cause}). {remedy}") from error
    # Given no files, transformers may make a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise FshardError(f"{name} has no tokenizer. {remedy}")
    return tokenizer


def _encode(name: str, tokenizer: Any, vocabulary: int, documents: list[str]) -> Tensor:
    """The documents' tokens in a row, each document closed by the end-of-text token."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    pieces = [
        torch.tensor(ids if ids[-1:] == end else ids + end, dtype=torch.int32)
        for at in range(0, len(documents), 1000)
        for ids in tokenizer(documents[at : at + 1000], verbose=False)["input_ids"]
    ]
    tokens = torch.cat(pieces)
    if (tokens >= vocabulary).any():
        raise FshardError(
            f"The tokenizer of {name} gives token {int(tokens.max())}, and the model has only "
            f"{vocabulary}. Save the model with its own tokenizer, or resize its embeddings."
        )
    return tokens
