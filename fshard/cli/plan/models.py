"""The models that `fshard plan` knows, as meta tensors and a loss."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.cli import llama
from fshard.interop.hf import compat
from fshard.interop.hf.compat import library
from fshard.interop.nn.functional import from_module
from fshard.sharding import Tree
from fshard.utils import FshardError

_BUILT_IN = llama.Config(vocabulary=4096, width=384, layers=6, heads=6)
_REMEDY = "Give --model a Hugging Face name, a folder with a config.json, or such a file."


class Model(NamedTuple):
    name: str
    params: Tree
    buffers: Tree
    loss: Callable[[Tree, Tree, Tensor, bool], Tensor]
    """Takes full parameters, buffers, tokens and whether to recompute blocks."""


def load(name: str | None) -> Model:
    return built_in(_BUILT_IN) if name is None else _hugging_face(name)


def built_in(config: llama.Config) -> Model:
    def loss(params: Tree, buffers: Tree, tokens: Tensor, remat: bool) -> Tensor:
        return llama.loss(config, params, tokens, tokens.roll(-1, -1), remat=remat)

    return Model("the built-in decoder", llama.shapes(config), {}, loss)


def _hugging_face(name: str) -> Model:
    module = _weightless(name).train().requires_grad_()
    listed = compat.of(module, "block_names") or ()
    blocks = {type(part) for part in module.modules() if type(part).__name__ in listed}
    plain, params, _, buffers = from_module(module)
    recomputing = from_module(module, remat=blocks)[0]

    def loss(params: Tree, buffers: Tree, tokens: Tensor, remat: bool) -> Tensor:
        if remat and not blocks:
            raise FshardError(f"{name} names no blocks to recompute. Plan it without remat.")
        apply = recomputing if remat else plain
        output, _ = apply(params, buffers, input_ids=tokens, labels=tokens, use_cache=False)
        value: Tensor = output.loss
        return value

    return Model(name, params, buffers, loss)


def _weightless(name: str) -> Any:
    is_path = os.path.isabs(name) or name.startswith(".") or name.endswith(".json")
    if is_path and not os.path.exists(name):
        raise FshardError(f"{name} does not exist. {_REMEDY}")
    transformers = library("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
    except Exception as error:  # transformers has no one class for a bad name or config.
        cause = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
        raise FshardError(
            f"Cannot build a causal language model from {name}: {cause}. {_REMEDY}"
        ) from error
