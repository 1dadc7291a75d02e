"""`from_module` for a Hugging Face model that is split over a tensor axis and an expert axis."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fshard.core.layout import make_layout
from fshard.core.mesh import Mesh
from fshard.interop.hf.parallel.plan import Split, split_experts, split_layers
from fshard.interop.nn.functional import Apply, from_module
from fshard.interop.nn.run import Tensors
from fshard.sharding.shard import Rule
from fshard.sharding.sharded import Sharded
from fshard.utils.errors import FshardError, listing


@dataclass(frozen=True, eq=False)
class Blocks:
    """The weights of which the model gets a block, with the axis and dim of each."""

    by_name: Mapping[str, tuple[str, int]]
    axes: tuple[str, ...]
    """Those that shard a weight unless `given` says otherwise."""
    given: Rule | None

    def rule(self, path: str, x: Tensor) -> Mapping[str, int]:
        """Other axes move off the split dim, so that a block is contiguous in any mesh."""
        dims = self.given(path, x) if self.given else dict.fromkeys(self.axes if x.ndim else (), 0)
        if path not in self.by_name:
            return dims
        axis, dim = self.by_name[path]
        others = {a: d if d not in (dim, dim - x.ndim) else 1 - dim for a, d in dims.items()}
        return (others if x.ndim > 1 else {}) | {axis: dim}

    def local(self, path: str, x: Sharded) -> tuple[str, ...]:
        """`path` ends in the weight's name, wherever the weights lie within an argument."""
        parts = path.split(".")
        names = [*(".".join(parts[n:]) for n in range(len(parts))), x.layout.path]
        return next((self.by_name[name][:1] for name in names if name in self.by_name), ())


def from_model(
    module: Any,
    mesh: Mesh,
    *,
    tensor_axis: str | None = None,
    expert_axis: str | None = None,
    remat: type[nn.Module] | Iterable[type[nn.Module]] = (),
    rule: Rule | None = None,
) -> tuple[Apply, Tensors, Tensors, Tensors, Rule | None]:
    """What `from_module` returns, and the rule by which to shard its weights, which are in full.

    `module` is a transformers or peft model, and is changed. Ranks do not communicate, so its
    weights may be on the meta device and the mesh may be abstract.
    """
    tensor, expert = _axis(mesh, "tensor", tensor_axis), _axis(mesh, "expert", expert_axis)
    if tensor is None and expert is None:
        return *from_module(module, remat=remat), rule
    model = module.get_base_model() if hasattr(module, "peft_config") else module
    splits = [(x, str(tensor_axis)) for x in split_layers(model, tensor)] if tensor else []
    splits += (
        [(x, str(expert_axis)) for x in split_experts(model, expert, tensor)] if expert else []
    )
    named = {axis for axis in (tensor_axis, expert_axis) if axis is not None}
    axes = named if mesh.names == named else {"shard", *named}
    blocks = Blocks(_by_name(module, splits), tuple(sorted(axes)), rule)
    apply, params, frozen, buffers = from_module(module, remat=remat)
    shapes = {name: x.shape for name, x in (params | frozen).items()}
    for name, (axis, dim) in blocks.by_name.items():
        layout = make_layout(mesh, name, shapes[name], {axis: dim})
        shapes[name] = torch.Size(layout.local_shape(shapes[name]))
    apply = dataclasses.replace(apply, _shapes=shapes, local=blocks.local)
    return apply, params, frozen, buffers, blocks.rule


def _axis(mesh: Mesh, kind: str, name: str | None) -> Mesh | None:
    if name is not None and (not isinstance(name, str) or name not in mesh.names):
        raise FshardError(
            f"{kind}_axis is {name!r}, and {mesh} has no such axis. Name one that it has, or make "
            f'a mesh such as make_mesh({{"shard": 4, "{kind}": 2}}).'
        )
    return None if name is None else mesh[name]


def _by_name(module: nn.Module, splits: Iterable[tuple[Split, str]]) -> dict[str, tuple[str, int]]:
    """The axis and dim of each weight. All modules that share one must split it alike."""
    planned = {(owner, name): (axis, dim) for (owner, name, dim), axis in splits}
    uses: dict[Tensor, dict[str, tuple[str, int] | None]] = {}
    for path, x in module.named_parameters(remove_duplicate=False):
        owner, _, name = path.rpartition(".")
        uses.setdefault(x, {})[path] = planned.get((module.get_submodule(owner), name))
    found: dict[str, tuple[str, int]] = {}
    for names in uses.values():
        if len(set(names.values())) > 1:
            raise FshardError(
                f"{type(module).__name__} ties {listing(names)}, which its plan does not split "
                "alike. Do without tensor parallelism."
            )
        first, split = next(iter(names.items()))
        found |= {first: split} if split else {}
    return found
