"""Putting a language model that was trained alone back into its multimodal model.

Of a model such as Qwen3.5 or Llama 4, `AutoModelForCausalLM` loads only the language model, under
other names: "model.layers" for "model.language_model.layers". Exported so, it would be another
architecture, with no vision tower, and its adapters would not fit the base.
"""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fshard.interop.hf import hub
from fshard.interop.hf.compat import library
from fshard.utils.errors import FshardError, listing

_PEFT_PREFIX = "base_model.model."
_BY_PATH = "rank_pattern", "alpha_pattern", "modules_to_save", "trainable_token_indices"
"""Options of a `LoraConfig` that might match other modules in the whole model."""


@dataclass(frozen=True)
class Multimodal:
    """`places` has the path in `whole` of each child of its language model, `part`."""

    whole: Any
    part: Any
    places: dict[str, str]

    def renamed(self, name: str) -> str:
        """What `whole` calls a module or tensor of `part`, or of a peft model around it."""
        bare = name.removeprefix(_PEFT_PREFIX)
        child, dot, rest = bare.partition(".")
        return name.removesuffix(bare) + self.places[child] + dot + rest

    def are_of_part(self, names: Iterable[str]) -> bool:
        own = dict(self.part.named_modules()).keys() - dict(self.whole.named_modules()).keys()
        return any(".".join(x.removeprefix(_PEFT_PREFIX).split(".")[:2]) in own for x in names)

    def retargeted(self, adapted: Any, lora: Any) -> Any:
        """The config for `whole` of the adapters that `lora` gave `part`."""
        if used := [name for name in (*_BY_PATH, "ensure_weight_tying") if getattr(lora, name)]:
            raise FshardError(
                f"These adapters are for {type(self.part).__name__}, and with {listing(used)} they "
                f"cannot be renamed for {type(self.whole).__name__}. Pass the model_class that "
                "from_pretrained got, or merge=True."
            )
        config = copy.deepcopy(adapted.active_peft_config)
        config.target_modules = set(map(self.renamed, adapted.targeted_module_names))
        config.target_parameters = [*map(self.renamed, adapted.targeted_parameter_names)] or None
        # With a task, peft's auto classes would load the language model alone.
        config.task_type = config.layers_to_transform = config.layers_pattern = None
        config.exclude_modules = None
        return config


def multimodal(config: Any, dtype: torch.dtype) -> Multimodal | None:
    """The model that `config` names, if its causal class is only a part of it."""
    transformers = library("transformers")
    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    named = getattr(transformers, (config.architectures or [""])[0], None)
    if causal is None or causal.config_class is not config.sub_configs.get("text_config"):
        return None
    if getattr(named, "config_class", None) is not type(config):
        return None
    whole = hub.build(copy.deepcopy(config), named, dtype)
    part = hub.build(copy.deepcopy(config), transformers.AutoModelForCausalLM, dtype)
    places, paths = {}, {module: path for path, module in whole.named_modules()}
    for name, child in part.named_children():
        is_head = child is part.get_output_embeddings()  # Other layers may have its shape.
        options = [whole.get_output_embeddings()] if is_head else whole.modules()
        twins = [paths[other] for other in options if _alike(child, other)]
        if len(twins) != 1:
            return None
        [places[name]] = twins
    return Multimodal(whole, part, places)


def _alike(a: nn.Module, b: nn.Module) -> bool:
    def shapes(module: nn.Module) -> dict[str, torch.Size]:
        return {name: x.shape for name, x in module.state_dict().items()}

    return type(a) is type(b) and shapes(a) == shapes(b)
