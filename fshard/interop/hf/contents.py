"""What an export holds: its class and config, and how each tensor is made from the tree."""

import copy
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.checkpoint.export import Group
from fshard.checkpoint.safetensors_io import Stored
from fshard.interop.hf import hub
from fshard.interop.hf.conversion import file_groups, sources, to_file
from fshard.interop.hf.four_bit import encoded_weights
from fshard.interop.hf.lora import adapter_keys, peft_model
from fshard.interop.hf.merge import Recipe, merged
from fshard.interop.hf.multimodal import Multimodal, multimodal
from fshard.interop.hf.origin import Origin
from fshard.interop.nn.functional import transposes
from fshard.sharding.sharded import local_tensor
from fshard.utils.errors import FshardError, differences, dtype_name
from fshard.utils.tensors import meta_like
from fshard.utils.torch_compat import storage_id

Leaves = Mapping[str, Any]


class Contents(NamedTuple):
    """`settings` is a config of transformers, or of peft."""

    settings: Any
    groups: list[Group]


def of_model(
    origin: Origin, tree: Leaves, config: Any, model_class: Any, dtype: torch.dtype | None
) -> Contents:
    """A full model, with any adapters merged into it."""
    model, outer = _trained_model(origin, tree, config, model_class, dtype)
    names = [name for some in hub.aliases(model).values() for name in some]
    if origin.lora is None:
        own, state = _recipes(model, tree), model.state_dict(keep_vars=True)
        recipes = {name: own[state[name]] for name in names}
        _check_fit(model, tree, recipes, "and lora= and config= if they were used")
    else:
        adapted = _adapted(copy.deepcopy(model), origin)
        own = _recipes(adapted, tree)
        recipes = {name: merged(adapted, name, own) for name in names}
        _check_fit(adapted, tree, recipes, "with the lora and config that from_pretrained got")
    copies = []
    if outer:
        files = hub.read_tensors(origin.name, origin.folder)
        casts = {hub.own_dtype(config, origin.folder): dtype or _main_dtype(tree)}
        copies = [_copy(key, files[key], casts) for key in sources(model, files)[1]]
        model, recipes = outer.whole, {outer.renamed(name): x for name, x in recipes.items()}
    recipes, state = _without_ties(model, recipes), model.state_dict()
    # A model keeps some tensors wide, whatever its dtype.
    dtypes = {name: state[name].dtype if dtype else None for name in recipes}
    groups = [
        _group(tree, {name: (recipes[name], dtypes[name]) for name in some}, model)
        for some in file_groups(model, recipes)
    ]
    model.config.architectures = [type(model).__name__]
    return Contents(model.config, groups + copies)


def of_adapters(
    origin: Origin, tree: Leaves, config: Any, model_class: Any, dtype: torch.dtype | None
) -> Contents:
    """Adapters alone. They fit `model_class`, which by default is the base's class."""
    model, outer = _trained_model(origin, tree, config, model_class, dtype)
    adapted = _adapted(model, origin)
    own, state = _recipes(adapted, tree), adapted.state_dict(keep_vars=True)
    keys = adapter_keys(adapted, origin.adapters)
    recipes = {key: own[state[name]] for key, name in keys.items()}
    _check_fit(adapted, tree, recipes, "with the lora and config that from_pretrained got")
    settings = adapted.active_peft_config
    if outer and model_class is None:
        model, settings = outer.whole, outer.retargeted(adapted, origin.lora)
        recipes = {outer.renamed(key): x for key, x in recipes.items()}
    settings.base_model_name_or_path = os.path.expanduser(origin.name)
    settings.revision, settings.inference_mode = origin.revision, True
    if settings.task_type is None:  # This is then how peft's auto classes find the base's.
        cls = type(model)
        settings.auto_mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    return Contents(settings, [_group(tree, {key: (x, dtype)}) for key, x in recipes.items()])


def _trained_model(
    origin: Origin, tree: Leaves, config: Any, model_class: Any, dtype: torch.dtype | None
) -> tuple[Any, Multimodal | None]:
    """The model whose names `tree` has, and the multimodal one of which that is a part, if any."""
    dtype = _main_dtype(tree) if dtype is None else dtype
    model = hub.build(copy.deepcopy(config), model_class, dtype)
    outer = multimodal(config, dtype)
    if outer is None:
        return model, None
    if type(model) is type(outer.part) or (model_class is None and outer.are_of_part(tree)):
        return outer.part, outer
    return model, None


def _main_dtype(tree: Leaves) -> torch.dtype:
    counts: Counter[torch.dtype] = Counter({torch.float32: 0})
    for name, x in tree.items():
        if x.dtype.is_floating_point and ".lora_" not in name:
            counts[x.dtype] += x.shape.numel()
    return counts.most_common(1)[0][0]


def _adapted(model: Any, origin: Origin) -> Any:
    # A cast would hide which adapters are tied.
    return peft_model(model, origin.lora, 0, autocast_adapter_dtype=False)


def _recipes(model: Any, tree: Leaves) -> dict[Tensor, Recipe]:
    """The leaf of each tensor of `model`. Tied weights that have a leaf each are first untied."""
    hub.untie(model, [n for names in hub.aliases(model).values() for n in names[1:] if n in tree])
    tied = {name: other for name, other in transposes(model).items() if name not in tree}
    tensors = (*model.named_parameters(), *model.named_buffers())
    encoded = encoded_weights(model, tree)
    return {
        x: Recipe(tied.get(name, name), transposed=name in tied, encoded=encoded.get(name))
        for name, x in tensors
    }


def _check_fit(model: Any, tree: Leaves, recipes: Mapping[str, Recipe], remedy: str) -> None:
    own = dict((*model.named_parameters(), *model.named_buffers()))
    for encoded in encoded_weights(model, tree).values():  # Their shapes have been checked.
        own |= {name: tree[name] for name in encoded.leaves}
    wanted = {name: tuple(own[name].shape) for x in recipes.values() for name in x.leaves}
    # The tree may also have tensors of the model that the file does not take.
    found = {name: tuple(x.shape) for name, x in tree.items() if name in wanted or name not in own}
    if how := differences(wanted, found):
        raise FshardError(
            f"The tree does not fit {type(model).__name__}. It {how}. "
            f"Pass params | frozen | buffers, {remedy}."
        )


def _without_ties(model: Any, recipes: dict[str, Recipe]) -> dict[str, Recipe]:
    """Leaves one name of each tied weight, or if any tie is broken, says so in the config."""
    ties = [names for names in hub.aliases(model).values() if names[0] in recipes]
    if any(recipes[name] != recipes[names[0]] for names in ties for name in names):
        # T5 and its kin read this flag as one for scaling. transformers unties what differs anyway.
        if not model.config.is_encoder_decoder:
            for config in (model.config, model.config.get_text_config()):
                config.tie_word_embeddings = False
        return recipes
    # A tied weight goes by the name that the others are tied to, where the model says which.
    copies = model.all_tied_weights_keys
    kept = (next((name for name in names if name not in copies), names[0]) for names in ties)
    return {name: recipes[name] for name in kept}


def _group(
    tree: Leaves, wanted: Mapping[str, tuple[Recipe, torch.dtype | None]], model: Any = None
) -> Group:
    """These tensors, each in its dtype or its leaf's, and with a `model`, under its file's keys."""
    leaves = {name: tree[name] for recipe, _ in wanted.values() for name in recipe.leaves}

    def convert(full: dict[str, Tensor]) -> dict[str, Tensor]:
        made = {name: _made(recipe, dtype, full, tree) for name, (recipe, dtype) in wanted.items()}
        return made if model is None else to_file(model, made)

    return Group(leaves, convert({name: meta_like(x) for name, x in leaves.items()}), convert)


def _made(recipe: Recipe, dtype: torch.dtype | None, full: Leaves, tree: Leaves) -> Tensor:
    x = recipe.start(full)
    dtype = dtype if dtype and x.is_floating_point() else x.dtype
    if x.is_meta:
        return x.to(dtype)
    if recipe.updates:
        # Gathering a leaf that one rank holds in full gives the caller's own memory.
        is_callers = storage_id(x) == storage_id(local_tensor(tree[recipe.leaf]))
        wider = max(x.dtype, dtype, key=lambda option: option.itemsize)
        x = x.to(wider, copy=is_callers).contiguous()
        recipe.merge_into(x, full)
    return _cast(recipe.leaf, x, dtype)


def _cast(name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype != x.dtype and x.numel():
        extremes = torch.stack(x.aminmax())
        if (extremes.isfinite() & ~extremes.to(dtype).isfinite()).any():
            raise FshardError(
                f'"{name}" reaches {extremes.abs().max():g}, which {dtype_name(dtype)} cannot '
                "hold. Export it in a wider dtype."
            )
    return x.to(dtype)


def _copy(key: str, x: Stored, casts: Mapping[torch.dtype, torch.dtype]) -> Group:
    """A tensor of the base's files."""
    dtype = casts.get(x.dtype, x.dtype)
    return Group({}, {key: meta_like(x).to(dtype)}, lambda _: {key: _cast(key, x.read(), dtype)})
