"""peft's adapters on a model that has no weights yet."""

import copy
import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fshard.checkpoint.materialize import Fill
from fshard.checkpoint.safetensors_io import Stored
from fshard.interop.hf.compat import library
from fshard.interop.hf.hub import untie
from fshard.interop.nn.functional import transposes
from fshard.interop.nn.meta_init import is_unset, seeded_by_path
from fshard.utils.errors import FshardError, differences, listing

COPIED = ".modules_to_save."
"""Marks the tensors of a module of which peft trains a full copy."""


def with_adapters(model: Any, lora: Any, seed: int) -> tuple[Any, dict[str, str]]:
    """The peft model, and for each of its tensors that is no adapter, the name in `model`.

    The adapters hold the values that `get_peft_model` draws after `torch.manual_seed(seed)`.
    """
    if getattr(lora, "use_dora", False):
        raise _needs_weights("use_dora")
    _stand_in(model)
    tensors = dict((*model.named_parameters(), *model.named_buffers()))
    before = {id(x): name for name, x in tensors.items()}
    adapted = peft_model(model, lora, seed)
    after = dict((*adapted.named_parameters(), *adapted.named_buffers()))
    origins = {name: before[id(x)] for name, x in after.items() if id(x) in before}
    for name in [name for name in after if COPIED in name]:
        original = re.sub(r"\.modules_to_save\.\w+\.", ".original_module.", name)
        owner, _, own = original.rpartition(".")
        origins[name] = before[id(getattr(adapted.get_submodule(owner), own))]
    if unknown := [name for name, x in after.items() if name not in origins and is_unset(x)]:
        raise _needs_weights(f"the option that adds {listing(unknown)}")
    return adapted, origins


def peft_model(model: Any, lora: Any, seed: int, **options: Any) -> Any:
    """`get_peft_model`, for a `model` whose weights have no values."""
    peft = library("peft")
    if not isinstance(lora, peft.LoraConfig):
        raise FshardError(
            f"lora is a {type(lora).__name__}. Pass a peft.LoraConfig, or a folder of adapters."
        )
    if lora.init_lora_weights not in (True, False, "gaussian", "orthogonal"):
        raise _needs_weights("init_lora_weights")
    try:
        with seeded_by_path(seed), torch.inference_mode(False):
            return peft.get_peft_model(model, copy.deepcopy(lora), **options)
    except (ValueError, TypeError) as error:
        raise FshardError(f"peft cannot add these adapters: {error}") from error


def _stand_in(model: nn.Module) -> None:
    """Replaces each parameter by one NaN, seen at its shape.

    peft puts an adapter on its layer's device, so the meta device would lose its values. The NaN
    shows in anything that peft computes from a weight.
    """
    twins: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, x in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            one = torch.full((), torch.nan if x.is_floating_point() else 0, dtype=x.dtype)
            twin = twins.setdefault(x, nn.Parameter(one.expand(x.shape), x.requires_grad))
            setattr(module, name, twin)


def _needs_weights(option: str) -> FshardError:
    return FshardError(
        f"With {option}, peft computes adapters from full weights, which from_pretrained never "
        "holds. Leave it out, or build the peft model yourself and use fshard.from_module."
    )


def adapter_keys(adapted: Any, stored: Collection[str] = ()) -> dict[str, str]:
    """The name in the model of each tensor of peft's adapter file, by its key there.

    peft may also save the frozen embeddings. Those count if they are among the `stored` keys.
    """
    names = {id(x): name for name, x in (*adapted.named_parameters(), *adapted.named_buffers())}
    state, select = adapted.state_dict(keep_vars=True), library("peft").get_peft_model_state_dict
    saved = select(adapted, state, save_embedding_layers=False)
    if not saved.keys() >= set(stored):
        more = select(adapted, state, save_embedding_layers=True)
        saved = {key: x for key, x in more.items() if key in stored} | saved
    return {key: names[id(x)] for key, x in saved.items()}


def match_adapters(adapted: Any, tensors: Mapping[str, Stored]) -> dict[str, Fill]:
    """How to fill the tensors of `adapted` from an adapter file, which must fit exactly."""
    keys, state = adapter_keys(adapted, tensors), adapted.state_dict()
    wanted = {key: tuple(state[name].shape) for key, name in keys.items()}
    if how := differences(wanted, {key: x.shape for key, x in tensors.items()}):
        raise FshardError(
            f"The adapters' file does not fit {type(adapted.get_base_model()).__name__}. It {how}. "
            "Pass the base model, model_class and config that they were trained with."
        )
    stored = {name: tensors[key] for key, name in keys.items()}
    # On a base that is narrower than float32, peft loses these ties and trains both.
    for name, other in transposes(adapted).items():
        if not torch.equal(stored[name].read(), stored[other].read().T):
            untie(adapted, [name])
    return {name: x.fill for name, x in stored.items()}
