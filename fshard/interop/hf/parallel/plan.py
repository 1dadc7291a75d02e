"""Applying a model's own `tp_plan` and `ep_plan` to its modules, or saying why we cannot."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from fshard.core.mesh import Mesh
from fshard.interop.hf import compat
from fshard.interop.hf.parallel import expert
from fshard.interop.hf.parallel.dropout import own_draws, split_draws
from fshard.interop.hf.parallel.loss import split_loss
from fshard.interop.hf.parallel.tensor import (
    COLWISE,
    EMBEDDING,
    STYLES,
    Style,
    block_of,
    in_step,
    share_bias,
    wrap,
)
from fshard.utils.errors import FshardError, listing

Split = tuple[nn.Module, str, int]
"""A module, the name of one of its parameters, and the dim of it that is split."""


def split_layers(model: Any, mesh: Mesh) -> list[Split]:
    """Applies the `tp_plan` over `mesh`. Experts, which only some releases list there, are not."""
    experts = tuple(f"{path}." for path in _experts(model))
    entries = {
        path: name
        for path, name in _expanded(model, compat.of(model, "tp_plan")).items()
        if not f"{path}.".startswith(experts)
    }
    _check_styles(model, "tensor", entries, STYLES)
    styles = {path: style for path, name in entries.items() if (style := STYLES[name])}
    styles = _tied_embeddings(model, styles) | styles
    splits = [x for path, style in styles.items() for x in _apply(model, path, style, mesh)]
    for path in [path for path, style in styles.items() if style is COLWISE]:
        _check_none_per_head(model, path, splits)
    split_draws(model, styles, mesh)
    wrap(model.base_model, in_step, mesh)
    split_loss(model, mesh)
    return splits


def split_experts(model: Any, mesh: Mesh, tensor: Mesh | None) -> list[Split]:
    """Applies the `ep_plan` over `mesh`, to the experts alone. Ranks of `tensor` share a batch."""
    entries = _expanded(model, compat.of(model, "ep_plan"))
    entries = {path: name for path, name in entries.items() if name not in STYLES}
    _check_styles(model, "expert", entries, expert.STYLES)
    splits: list[Split] = []
    for path, names in _experts(model).items():
        module = model.get_submodule(path)
        adapters: list[Any] = []
        while hasattr(module, "base_layer"):  # peft wraps it once for each weight that it adapts.
            module, adapters = module.base_layer, [*adapters, module]
        if not compat.takes_routes(module) or not names:
            raise _refusal(model, "expert", f"{path} does not take tokens, routes and weights")
        if (count := len(getattr(module, names[0]))) % mesh.size:
            raise _indivisible(model, f"{count} experts", "expert", mesh)
        others = dict((*module.named_parameters(), *module.named_buffers()))
        if left := [n for n, x in others.items() if n not in names and x.shape[:1] == (count,)]:
            raise _refusal(model, "expert", f"its plan omits {listing(left)} of {path}")
        compat.keep_experts(module, count // mesh.size)
        shared = tensor is mesh
        if tensor is not None:
            own_draws(module, tensor)
        wrap(module, expert.shared_batch if shared else expert.own_batches, mesh)
        if tensor is not None and not shared:
            wrap(module, expert.split_tokens, tensor)
        splits += [(module, name, 0) for name in names]
        for adapter in [x for x in adapters if x.parameter_name in names]:
            adapter.num_experts = module.num_experts
            wrap(adapter, expert.own_adapters, mesh)
            splits += [(factor, "weight", 0) for factor in adapter.lora_A.values()]
    return splits


def _expanded(model: Any, plan: Mapping[str, str] | None) -> dict[str, str]:
    """The style of each module or parameter that the plan's patterns match."""
    paths = [path for path, _ in model.named_modules()]
    paths += [path.replace(".base_layer", "") for path, _ in model.named_parameters()]
    patterns = [(re.compile(key.replace("*", r"\d+")), name) for key, name in (plan or {}).items()]
    return {path: name for path in paths for pattern, name in patterns if pattern.fullmatch(path)}


def _experts(model: Any) -> dict[str, list[str]]:
    """Each module of experts, with the names of the weights that have a row for each expert."""
    entries = _expanded(model, compat.of(model, "ep_plan"))
    found: dict[str, list[str]] = {
        path: [] for path, name in entries.items() if name.endswith("_experts")
    }
    for path in [path for path, name in entries.items() if name == "grouped_gemm"]:
        owner, _, name = path.rpartition(".")
        found.setdefault(owner, []).append(name)
    return found


def _check_styles(
    model: Any, kind: str, entries: Mapping[str, str], known: Collection[str]
) -> None:
    if unknown := {name: path for path, name in entries.items() if name not in known}:
        uses = listing(f'"{name}" for {path}' for name, path in unknown.items())
        raise _refusal(
            model, kind, f"its plan uses {uses}, and fshard has only {listing(known, 20)}"
        )
    if not entries:
        raise _refusal(model, kind, f"it has no {kind[0]}p_plan that names any of its modules")


def _tied_embeddings(model: Any, styles: Mapping[str, Style]) -> dict[str, Style]:
    """An embedding is split with the head that it is tied to, even if the plan leaves it out."""
    modules = dict(model.named_modules())
    rows = [path for path, style in styles.items() if style.dim == 0 and path in modules]
    split = {x for path in rows for x in modules[path].parameters()}
    return {
        path: EMBEDDING
        for path, part in modules.items()
        if isinstance(_layers(part)[0], nn.Embedding) and _layers(part)[0].weight in split
        if not any(path.startswith(f"{outer}.") for outer in _wrappers(modules))
    }


def _wrappers(modules: Mapping[str, nn.Module]) -> Iterator[str]:
    return (path for path, part in modules.items() if _layers(part)[0] is not part)


def _layers(module: Any) -> list[Any]:
    """The layer that peft may have wrapped, and the copies of it that peft trains."""
    children = dict(module.named_children())
    if "original_module" in children:
        return [module.original_module, *module.modules_to_save.values()]
    return [children.get("base_layer", module)]


def _apply(model: Any, path: str, style: Style, mesh: Mesh) -> Iterator[Split]:
    owner_path, _, name = path.rpartition(".")
    owner = model.get_submodule(owner_path)
    module = getattr(owner, name)
    if isinstance(module, Tensor):  # One value for each head, such as attention sinks.
        if style is not COLWISE or module.ndim != 1:
            raise _refusal(model, "tensor", f"its plan splits the bare parameter {path}")
        _check_size(model, path, len(module), style, mesh)
        yield owner, name, 0
        return
    layers = _layers(module)
    for layer in layers:
        plain = type(layer).forward is nn.Linear.forward
        if not (isinstance(layer, nn.Embedding) if style is EMBEDDING else plain):
            raise _refusal(model, "tensor", f"its plan splits {path}, a {type(layer).__name__}")
    if style is COLWISE:
        _check_heads(model, path, owner, len(layers[0].weight), mesh)
    _check_size(model, path, layers[0].weight.shape[style.dim], style, mesh)
    adapted = hasattr(module, "lora_A")
    if adapted and style is EMBEDDING:
        raise _refusal(model, "tensor", f"peft adapts {path}", "List it in modules_to_save")
    # Adapters are linear too, so their sum with the layer needs only the layer's collective.
    for layer in [*layers, *(_adapters(module, style) if adapted else ())]:
        yield layer, "weight", style.dim
        if style is EMBEDDING:
            _shift_padding(layer, mesh)
        elif style.dim == 0 and layer.bias is not None:
            yield layer, "bias", 0
    for layer in [*layers, *(module.lora_B.values() if adapted else ())] if style.dim else ():
        if layer.bias is not None:
            wrap(layer, share_bias, mesh)
    if style.wrapper is not None:
        for layer in [module] if adapted else layers:
            wrap(layer, style.wrapper, mesh)


def _adapters(module: Any, style: Style) -> list[nn.Linear]:
    """The factor of each adapter that has the split dim."""
    return list((module.lora_A if style.dim else module.lora_B).values())


def _shift_padding(embedding: Any, mesh: Mesh) -> None:
    if embedding.padding_idx is not None:
        start, step = block_of(embedding.num_embeddings, mesh)
        row = embedding.padding_idx - start
        embedding.padding_idx = row if 0 <= row < step else None


def _check_heads(model: Any, path: str, owner: nn.Module, size: int, mesh: Mesh) -> None:
    width, heads = getattr(owner, "head_dim", None), 0
    if isinstance(width, int) and size % width == 0:
        heads = size // width
    elif "Attention" in type(owner).__name__:  # Its projections are fused, or of several widths.
        heads = getattr(getattr(owner, "config", None), "num_attention_heads", 0)
    if heads % mesh.size:
        raise _indivisible(model, f"{heads} heads in {path}", "tensor", mesh)


def _check_none_per_head(model: Any, path: str, splits: Collection[Split]) -> None:
    """Some options add weights for each head that the plan forgets. A rank would use the first."""
    owner_path, _, name = path.rpartition(".")
    owner = model.get_submodule(owner_path)
    layer, width = getattr(owner, name), getattr(owner, "head_dim", None)
    if not isinstance(width, int) or isinstance(layer, Tensor):
        return
    heads = _layers(layer)[0].out_features // width
    for inner, part in owner.named_modules(prefix=owner_path):
        own = {} if isinstance(part, nn.Linear) else dict(part.named_parameters(recurse=False))
        shapes = [x.shape for key, x in own.items() if (part, key, 0) not in splits]
        counts = [shape[0] for shape in shapes if shape not in ((), (width,))]
        if heads in counts or (isinstance(part, nn.ModuleList) and len(part) == heads):
            raise _refusal(
                model, "tensor", f"{inner} has weights for each head, which its plan omits"
            )


def _check_size(model: Any, path: str, size: int, style: Style, mesh: Mesh) -> None:
    is_empty = block_of(size, mesh)[1] * (mesh.size - 1) >= size
    if is_empty or (size % mesh.size and not style.uneven):
        raise _indivisible(model, f"{size} features in {path}", "tensor", mesh)


def _indivisible(model: Any, what: str, kind: str, mesh: Mesh) -> FshardError:
    return FshardError(
        f"{type(model).__name__} has {what}, which the {mesh.size} ranks of the {kind} axis "
        f'"{mesh.axes[0][0]}" cannot share equally. Give that axis a size that divides them.'
    )


def _refusal(model: Any, kind: str, why: str, remedy: str | None = None) -> FshardError:
    remedy = f"{remedy}, or do" if remedy else "Do"
    return FshardError(
        f"{type(model).__name__} cannot be split over the {kind} axis: {why}. "
        f"{remedy} without {kind} parallelism."
    )
