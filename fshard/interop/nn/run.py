"""One call of a module that is built for it, and the state that the call leaves."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fshard.core import recorder
from fshard.interop.nn import state
from fshard.interop.nn.parameters import as_parameters, widen_norms
from fshard.interop.nn.template import ModuleTemplate
from fshard.lazy.weight import LazyWeight
from fshard.sharding import pytree
from fshard.utils import torch_compat

Tensors = dict[str, Tensor]
State = dict[str, Any]
"""Buffers, and whatever else a module keeps between calls, by name."""


class Outcome(NamedTuple):
    output: Any
    changed: State
    lost: list[str]
    """What the call changed that cannot be carried."""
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
    module = template.build(weights | copies)
    for name in [name for name in copies if name not in template.slots]:
        state.restore(module, name, copies[name])
    widen_norms(module)
    prepare(module)
    marks = {name: _mark(x) for name, x in copies.items() if isinstance(x, Tensor)}
    storages = {name: _storage(x) for name, x in weights.items()}
    snapshot = state.Snapshot(module)
    with as_parameters(module, weights.values()):
        output = call(module)

    held = set(storages.values()) - {None}
    changes = snapshot.changes()
    carried, lost = state.sort_out(changes, lambda x: type(x) is LazyWeight or _storage(x) in held)
    lost += [
        f'the weight "{name}"' for name, x in weights.items() if _storage(x) is not storages[name]
    ]
    changed = {
        name: x for name, x in copies.items() if _is_written(x, buffers[name], marks.get(name))
    }
    changed.update((change.key(buffers), change.value) for change in carried)
    return Outcome(output, changed, lost, changes)


def _copied(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.clone()
    return pytree.map_leaves(lambda y: y.clone() if isinstance(y, Tensor) else y, x)


def _storage(x: Tensor) -> torch.UntypedStorage | None:
    bare = torch_compat.layers(x)[-1]
    return bare.untyped_storage() if type(bare) is not LazyWeight and _is_dense(bare) else None


def _mark(x: Tensor) -> object:
    """Changes when `x` is written in place, or its `.data` is assigned."""
    return torch_compat.version(x), _storage(x)


def _is_written(copy: Any, original: Any, mark: object) -> bool:
    if not isinstance(copy, Tensor):
        return copy is not original  # A container, which may have been changed at any depth.
    if _mark(copy) != mark:
        return True
    # Batch norm does not declare its writes, and those through `.data` leave no mark.
    a, b = torch_compat.layers(copy)[-1], torch_compat.layers(original)[-1]
    if (active := recorder.get()) is not None:
        return active.wrote(a)
    if a.is_meta or not _is_dense(a):
        return False
    with torch_compat.no_transforms():
        return not torch.equal(a, b) and not ((a == b) | ((a != a) & (b != b))).all()


def _is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided
