"""Adding LoRA adapters into their base model, one tensor at a time.

peft's `merge_and_unload` needs the whole model in memory, and beside each weight an update of the
same size. Here the peft model has no values. It only says which leaves of the tree make up each
tensor of the base, and that is written down as a `Recipe`:

    "q_proj.weight": "q_proj.base_layer.weight" + 2.0 * "q_proj.lora_B..." @ "q_proj.lora_A..."

An export gathers one recipe's leaves, adds the update in place, a few rows at a time, and writes
the result.

The catch is a tied weight. With an adapter on the embedding and none on the head, the two compute
with different matrices, and peft's merge, which adds into the one that they share, changes the
logits. So each name of a weight gets its own recipe, and a tie holds only if those are equal.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fshard.interop.hf.compat import library
from fshard.interop.hf.four_bit import Encoded
from fshard.utils.errors import FshardError

_ADAPTER = "default"
_SLAB = 2**18
"""How many elements of a weight are updated at a time."""


@dataclass(frozen=True)
class Update:
    """`add(weight, *operands)` changes the weight in place. Two that do the same are equal."""

    leaves: frozenset[str]
    scale: float
    operands: tuple["Recipe", ...] = field(compare=False)
    add: Callable[..., object] = field(compare=False)


@dataclass(frozen=True)
class Recipe:
    """A tensor of an export: a leaf of the tree or its transpose, and what adapters add to it."""

    leaf: str
    transposed: bool = False
    updates: tuple[Update, ...] = ()
    encoded: Encoded | None = None
    """How the tree holds the leaf, if that is in 4 bits."""

    @property
    def leaves(self) -> list[str]:
        own = self.encoded.leaves if self.encoded else [self.leaf]
        return [*own, *(name for update in self.updates for name in sorted(update.leaves))]

    def start(self, full: Mapping[str, Tensor]) -> Tensor:
        if self.encoded:
            return self.encoded.decode(full)
        return full[self.leaf].T if self.transposed else full[self.leaf]

    def merge_into(self, weight: Tensor, full: Mapping[str, Tensor]) -> None:
        wide = torch.promote_types(weight.dtype, torch.float32)
        for update in self.updates:
            update.add(weight, *(x.start(full).to(weight.device, wide) for x in update.operands))


def merged(adapted: Any, name: str, recipes: Mapping[Tensor, Recipe]) -> Recipe:
    """The base model's tensor `name`. `recipes` has one for each tensor of the peft model."""
    if adapted.active_peft_config.layer_replication:
        raise _refusal("layer_replication")
    *path, own = name.split(".")
    module, wrappers = adapted.get_base_model(), list[Any]()
    for step in path:
        module, wrappers = _unwrapped(getattr(module, step))
    updates = []
    for layer in reversed(wrappers):
        for scale, tensors, add in _updates(layer, own):
            operands = tuple(recipes[x] for x in tensors)
            updates.append(Update(frozenset(x.leaf for x in operands), scale, operands, add))
    base = recipes[getattr(module, own)]
    return Recipe(base.leaf, updates=tuple(updates), encoded=base.encoded)


def _unwrapped(module: Any) -> tuple[Any, list[Any]]:
    """The layer that is in use, and peft's layers around it, the outermost first."""
    wrappers = []
    while True:
        children = dict(module.named_children())
        if "base_layer" in children:
            wrappers.append(module)
            module = module.base_layer
        elif "token_adapter" in children:
            module = module.token_adapter
        elif "original_module" in children:
            module = module.modules_to_save[_ADAPTER]
        else:
            return module, wrappers


def _updates(layer: Any, own: str) -> Iterator[tuple[float, list[Tensor], Callable[..., Any]]]:
    """What `layer` does to the tensor `own` of its base: a scale, operands, and a function."""
    tuners = library("peft.tuners")
    lora, base = tuners.lora.layer, layer.get_base_layer()
    if isinstance(layer, tuners.trainable_tokens.TrainableTokensLayer):
        if own == "weight":
            replace = functools.partial(_replace_rows, layer.token_indices[_ADAPTER])
            yield 1.0, [layer.trainable_tokens_delta[_ADAPTER]], replace
        return
    known = lora.Linear, lora.Embedding, lora.Conv1d, lora.Conv2d, lora.Conv3d, lora.ParamWrapper
    if type(layer) not in known or getattr(base, "groups", 1) > 1:
        raise _refusal(f"the adapters of {base!r:.200}")
    variant = type(layer.lora_variant[_ADAPTER]).__name__ if layer.lora_variant else None
    if variant and not variant.startswith("Dora"):
        raise _refusal(f"peft's {variant}")
    scale = layer.scaling[_ADAPTER]
    if isinstance(layer, lora.Embedding):
        operands = [layer.lora_embedding_B[_ADAPTER], layer.lora_embedding_A[_ADAPTER]]
    else:
        operands = [layer.lora_B[_ADAPTER].weight, layer.lora_A[_ADAPTER].weight]
    if variant:
        operands.append(layer.lora_magnitude_vector[_ADAPTER].weight)

    if own == getattr(layer, "parameter_name", "weight"):
        if isinstance(layer, lora.ParamWrapper) and layer.get_param().ndim == 3:
            inputs_first = not getattr(layer, "_did_swap_in_out_features", False)
            yield scale, operands, functools.partial(_add_to_experts, scale, inputs_first)
        else:
            is_conv1d = getattr(layer, "fan_in_fan_out", False)
            inputs_first = is_conv1d or isinstance(layer, lora.Embedding)
            yield scale, operands, functools.partial(_add_product, scale, inputs_first)
    if layer.lora_bias[_ADAPTER]:
        if getattr(base, "bias", None) is None:
            raise _refusal(f"lora_bias into {base!r:.200}, which has no bias")
        if own == "bias":
            yield scale, [layer.lora_B[_ADAPTER].bias], functools.partial(Tensor.add_, alpha=scale)


def _add_product(
    scale: float,
    inputs_first: bool,
    weight: Tensor,
    b: Tensor,
    a: Tensor,
    magnitude: Tensor | None = None,
) -> None:
    """Adds `scale * b @ a`, rounding once. DoRA then gives each output's row its `magnitude`."""
    if inputs_first and magnitude is None:  # It is faster to follow the rows in memory.
        inputs_first, b, a = False, a.T, b.T
    rows = weight.T if inputs_first else weight.view(len(weight), -1)
    step = max(_SLAB // rows.shape[1], 1)
    for start in range(0, len(rows), step):
        some = slice(start, start + step)
        total = torch.addmm(rows[some].to(a.dtype), b[some].flatten(1), a.flatten(1), alpha=scale)
        if magnitude is not None:
            total *= magnitude.reshape(-1, 1)[some] / total.norm(dim=1, keepdim=True)
        rows[some] = total


def _add_to_experts(scale: float, inputs_first: bool, weight: Tensor, b: Tensor, a: Tensor) -> None:
    """peft stacks the experts' rows of `a`, and interleaves their columns of `b`."""
    for i, own in enumerate(a.chunk(len(weight))):
        _add_product(scale, inputs_first, weight[i], b[:, i :: len(weight)], own)


def _replace_rows(indices: list[int], weight: Tensor, rows: Tensor) -> None:
    weight[indices] = rows.to(weight.dtype)


def _refusal(what: str) -> FshardError:
    return FshardError(
        f"export_pretrained cannot merge {what}. Leave out merge=, and load the adapters with peft."
    )
