"""One call of a module that is built for it, and the state that the call leaves."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fshard.interop.nn import state
from fshard.interop.nn.parameters import as_parameters, widen_norms
from fshard.interop.nn.template import ModuleTemplate
from fshard.lazy.weight import LazyWeight
from fshard.sharding import pytree
from fshard.sharding.writes import noting_writes
from fshard.utils import torch_compat

Tensors = dict[str, Tensor]
State = dict[str, Any]
"""Buffers, and whatever else a module keeps between calls, by name."""


class Outcome(NamedTuple):
    output: Any
    changed: State
    changes: list[state.Change]


def run(
    template: ModuleTemplate,
    weights: Tensors,
    buffers: Mapping[str, Any],
    call: Callable[[nn.Module], Any],
    prepare: Callable[[nn.Module], None] = lambda module: None,
) -> Outcome:
    """`call` on a module that is built from `weights` and copies of `buffers`."""
    with torch.inference_mode(False), torch.set_grad_enabled(torch.is_grad_enabled()):
        copies = {name: _copied(x) for name, x in buffers.items()}
    parts = template.build(weights | copies)
    module = parts[""]
    for name, x in copies.items():
        if name not in template.slots or x is state.Lost.STRUCTURE:
            state.restore(module, name, x)
    widen_norms(parts.values())
    prepare(module)
    tensors = {name: x for name, x in copies.items() if isinstance(x, Tensor)}
    snapshot = state.Snapshot(parts)
    with (
        noting_writes(tensors, buffers) as written,
        as_parameters(parts.values(), weights.values()),
    ):
        output = call(module)

    # A container may have been changed at any depth.
    written.update(name for name in copies.keys() - tensors if copies[name] is not buffers[name])
    changed = {name: x for name, x in copies.items() if name in written}
    if changes := snapshot.changes():
        held = set(map(_storage, weights.values())) - {None}
        changed |= state.carried(
            changes, buffers, lambda x: type(x) is LazyWeight or _storage(x) in held
        )
    return Outcome(output, changed, changes)


def _copied(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.clone()
    return pytree.map_leaves(lambda y: y.clone() if isinstance(y, Tensor) else y, x)


def _storage(x: Tensor) -> torch.UntypedStorage | None:
    bare = torch_compat.layers(x)[-1]
    dense = type(bare) is not LazyWeight and bare.layout == torch.strided
    return bare.untyped_storage() if dense else None
