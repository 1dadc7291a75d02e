"""The models that `fshard plan` knows, as meta tensors and a loss."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.cli import llama
from fshard.core import Mesh
from fshard.interop.hf import compat
from fshard.interop.hf.compat import library
from fshard.interop.hf.parallel import from_model
from fshard.sharding import Tree
from fshard.utils import FshardError

_BUILT_IN = llama.Config(vocabulary=4096, width=384, layers=6, heads=6)
_REMEDY = "Give --model a Hugging Face name, a folder with a config.json, or such a file."


class Model(NamedTuple):
    name: str
    params: Tree
    buffers: Tree
    loss: Callable[[Tree, Tree, Tensor], Tensor]
    """Takes gathered parameters, buffers and tokens."""
    rule: Any = None
    local: Any = ()


def load(name: str | None, mesh: Mesh, *, remat: bool) -> Model:
    """The model, split over the axes "tensor" and "expert" if `mesh` has them."""
    if name is not None:
        return _hugging_face(name, mesh, remat)
    if mesh.names & {"tensor", "expert"}:
        raise FshardError(
            f"--tensor-parallel and --expert-parallel follow a model's own plan. {_REMEDY}"
        )
    return built_in(_BUILT_IN, remat=remat)


def built_in(config: llama.Config, *, remat: bool = False) -> Model:
    def loss(params: Tree, buffers: Tree, tokens: Tensor) -> Tensor:
        return llama.loss(config, params, tokens, tokens.roll(-1, -1), remat=remat)

    return Model("the built-in decoder", llama.shapes(config), {}, loss)


def _hugging_face(name: str, mesh: Mesh, remat: bool) -> Model:
    module = _weightless(name).train().requires_grad_()
    listed = (compat.of(module, "block_names") or ()) if remat else ()
    blocks = {type(part) for part in module.modules() if type(part).__name__ in listed}
    if remat and not blocks:
        raise FshardError(f"{name} names no blocks to recompute. Use --memory in place of --remat.")
    tensor, expert = (axis if axis in mesh.names else None for axis in ("tensor", "expert"))
    apply, params, _, buffers, rule = from_model(
        module, mesh, tensor_axis=tensor, expert_axis=expert, remat=blocks
    )

    def loss(params: Tree, buffers: Tree, tokens: Tensor) -> Tensor:
        output, _ = apply(params, buffers, input_ids=tokens, labels=tokens, use_cache=False)
        value: Tensor = output.loss
        return value

    return Model(name, params, buffers, loss, rule, apply.local)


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
