"""One call of a module that is built for it, and the state that the call leaves."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fshard.interop.nn import state
from fshard.interop.nn.template import ModuleTemplate
from fshard.lazy.weight import LazyWeight
from fshard.sharding import pytree
from fshard.sharding.writes import noting_writes
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError

Tensors = dict[str, Tensor]
Buffers = dict[str, Any]
"""Buffers, and whatever else a module keeps between calls, by name."""


class CallResult(NamedTuple):
    """`changed` is for the next call. `changes` are the assignments that this one made."""

    output: Any
    changed: Buffers
    changes: list[state.Change]


def run(
    template: ModuleTemplate,
    weights: Tensors,
    buffers: Mapping[str, Any],
    call: Callable[[nn.Module], Any],
    prepare: Callable[[nn.Module], None] = lambda module: None,
) -> CallResult:
    """`call` on a module that is built from `weights` and copies of `buffers`."""
    with torch.inference_mode(False), torch.set_grad_enabled(torch.is_grad_enabled()):
        copies = {name: _copied(x) for name, x in buffers.items()}
    parts = template.build(weights | copies)
    module = parts[""]
    for name, x in copies.items():
        if name not in template.slots or x is state.Lost.STRUCTURE:
            state.restore(module, name, x)
    _widen_norms(parts.values())
    prepare(module)
    tensors = {name: x for name, x in copies.items() if isinstance(x, Tensor)}
    snapshot = state.Snapshot(parts)
    with (
        noting_writes(tensors, buffers) as written,
        _as_parameters(parts.values(), weights.values()),
    ):
        output = call(module)

    # A container may have been changed at any depth.
    written.update(name for name in copies.keys() - tensors if copies[name] is not buffers[name])
    changed = {name: x for name, x in copies.items() if name in written}
    if changes := snapshot.changes():
        held = set(map(_storage, weights.values())) - {None}
        changed |= state.carried(changes, buffers, lambda x: _storage(x) in held)
    return CallResult(output, changed, changes)


def _copied(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.clone()
    return pytree.map_leaves(lambda y: y.clone() if isinstance(y, Tensor) else y, x)


def _storage(x: Tensor) -> object:
    bare = torch_compat.layers(x)[-1]
    if type(bare) is LazyWeight:
        return bare.memory
    return bare.untyped_storage() if bare.layout == torch.strided else None


def _widen_norms(parts: Collection[nn.Module]) -> None:
    """Batch norm takes narrow inputs, but needs its weights in the dtype of its statistics."""
    for part in parts:
        weights, buffers, _ = torch_compat.module_tables(part)
        if (mean := buffers.get("running_mean")) is not None:
            for name in weights.keys() & {"weight", "bias"}:
                if weights[name] is not None:
                    weights[name] = weights[name].to(mean.dtype)


@contextlib.contextmanager
def _as_parameters(parts: Collection[nn.Module], weights: Collection[Tensor]) -> Iterator[None]:
    """Lets the plain tensors that `apply` was given take what libraries do to a `Parameter`.

    peft freezes an adapter while it is off, by `requires_grad_`, which torch allows only on leaves.
    `parametrize`, which peft uses for experts, calls `x.set_(x)`, which would count as a write.
    `Module.to` replaces each parameter, even by itself.
    """
    overrides = _Overrides(parts)
    try:
        for weight in weights:
            overrides.add(weight, weight)
        for part in parts:
            vars(part)[torch_compat.MODULE_CONVERSION] = functools.partial(_convert, part)
        yield
    finally:
        overrides.remove_all()
        for part in parts:
            vars(part).pop(torch_compat.MODULE_CONVERSION, None)


def _convert(module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    for part in module.modules() if recurse else [module]:
        weights, buffers, _ = torch_compat.module_tables(part)
        if names := [name for name, x in weights.items() if x is not None and fn(x) is not x]:
            raise FshardError(
                f'This call converts "{names[0]}" of a {type(part).__name__} to another dtype or '
                "device, which would not last. Give apply the weights in that form: convert the "
                "module before from_module, or use fshard.cast."
            )
        buffers.update((name, fn(x)) for name, x in buffers.items() if x is not None)
    return module


class _Overrides:
    def __init__(self, parts: Collection[nn.Module]) -> None:
        self._parts = parts
        self._added: list[tuple[Tensor, dict[str, Any]]] = []

    def add(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x` is `weight`, or its frozen twin."""
        self._added.append((x, vars(x).copy()))
        vars(x)["requires_grad_"] = functools.partial(self._requires_grad_, weight)
        vars(x)["set_"] = functools.partial(_set_, x)
        return x

    def remove_all(self) -> None:
        while self._added:
            x, before = self._added.pop()
            del vars(x)["requires_grad_"], vars(x)["set_"]
            vars(x).update((k, before[k]) for k in ("requires_grad_", "set_") if k in before)

    @functools.cached_property
    def _places(self) -> dict[int, list[tuple[dict[str, Any], str]]]:
        found: dict[int, list[tuple[dict[str, Any], str]]] = {}
        for table in (torch_compat.module_tables(part)[0] for part in self._parts):
            for name, x in table.items():
                found.setdefault(id(x), []).append((table, name))
        return found

    def _requires_grad_(self, weight: Tensor, requires_grad: bool = True) -> Tensor:
        if not weight.requires_grad:
            return weight
        now = weight if requires_grad else self.add(weight.detach(), weight)
        for table, name in self._places.get(id(weight), ()):
            if name in table:
                table[name] = now
        return now


def _set_(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x if len(args) == 1 and args[0] is x else Tensor.set_(x, *args, **kwargs)
