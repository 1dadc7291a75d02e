"""What a call changes in a module, and how that is carried to the next call.

State travels beside the buffers, under its dotted name. A name that the module lacked when
`from_module` saw it ends in ":buffer" or ":attribute", so that a misspelt one is still refused.
"""

import enum
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor, nn

from fshard.plan.trace.symbolic_shapes import SYMBOLIC
from fshard.sharding import pytree
from fshard.utils import FshardError, torch_compat

BUFFER, ATTRIBUTE = ":buffer", ":attribute"
SCALARS = (bool, int, float, complex, str, bytes, types.NoneType, torch.dtype, torch.device)
_VALUES = (*SCALARS, *SYMBOLIC, Tensor, enum.Enum, np.ndarray, np.generic)
_MUTABLE = (list, dict, OrderedDict, set)
_GONE = object()


@dataclass(frozen=True)
class Static:
    """Takes a Python value through `torch.func`, whose `aux` may hold only tensors."""

    value: Any


torch_compat.register_pytree_node(Static, lambda x: ([], x), lambda _, x: x)


def boxed(value: Any) -> Any:
    if not any(map(torch.is_tensor, pytree.leaves(value))):
        return Static(value)
    return pytree.map_leaves(lambda x: x if isinstance(x, Tensor) else Static(x), value)


def unboxed(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value
    leaves, structure = optree.tree_flatten(value)  # To optree itself, a `Static` is a leaf.
    return structure.unflatten(x.value if isinstance(x, Static) else x for x in leaves)


class Change(NamedTuple):
    """`kind` is `BUFFER` or `ATTRIBUTE`, or else says what was changed that is neither."""

    owner: str
    name: str
    kind: str
    value: Any
    is_new: bool = False

    @property
    def path(self) -> str:
        return f"{self.owner}.{self.name}".strip(".")

    def key(self, given: Collection[str]) -> str:
        marked = self.path + self.kind
        return marked if self.is_new or marked in given else self.path


class Snapshot:
    """What each submodule holds now."""

    def __init__(self, module: nn.Module) -> None:
        self._parts = [(path, part, _view(part)) for path, part in module.named_modules()]

    def changes(self) -> list[Change]:
        """What has been assigned since. Writes to a tensor in place do not show here."""
        found = [
            change
            for path, part, before in self._parts
            if not _same(before, vars(part))
            for change in _changes(path, before, part)
        ]
        return [*found, *self._aliases(found)] if found else found

    def _aliases(self, changes: list[Change]) -> Iterator[Change]:
        """A fresh module ties all names of one buffer, so those left behind must be carried too."""
        views = {path: before for path, _, before in self._parts}
        tables = (_tables(views[c.owner])[1].get(c.name) for c in changes if c.kind == BUFFER)
        left = {id(x) for x in tables if x is not None}
        for path, part, before in self._parts if left else ():
            for kind, now, then in (
                (BUFFER, _tables(vars(part))[1], _tables(before)[1]),
                (ATTRIBUTE, vars(part), before),
            ):
                kept = (name for name, x in now.items() if id(x) in left and then.get(name) is x)
                yield from (Change(path, name, kind, now[name]) for name in kept)


def sort_out(
    changes: list[Change], is_weight: Callable[[Tensor], bool]
) -> tuple[list[Change], list[str]]:
    """The changes that can be carried, and a description of each of the others."""

    def is_value(x: Any) -> bool:
        return isinstance(x, _VALUES) and not (isinstance(x, Tensor) and is_weight(x))

    def is_flag(change: Change) -> bool:
        above = any(f"{x.owner}.".startswith(f"{change.owner}.".lstrip(".")) for x in lost)
        return above and not any(map(torch.is_tensor, pytree.leaves(change.value)))

    fits = [
        c.kind in (BUFFER, ATTRIBUTE) and all(map(is_value, pytree.leaves(c.value)))
        for c in changes
    ]
    lost = [change for change, fit in zip(changes, fits, strict=True) if not fit]
    # A flag may say that what was lost has been set up. Without it, the next call does that again.
    flags = [c for c, fit in zip(changes, fits, strict=True) if fit and is_flag(c)]
    carried = [c for c, fit in zip(changes, fits, strict=True) if fit and not is_flag(c)]
    if any("hook" in flag.name for flag in flags):  # So transformers captures hidden states.
        lost, flags = ([c for c in some if "hook" not in c.name] for some in (lost, flags))
    return carried, [f'the {c.kind.strip(":")} "{c.path}"' for c in (*lost, *flags)]


def restore(module: nn.Module, key: str, value: Any) -> None:
    """Gives `module` one entry of the state that a call returned."""
    owner, _, name = key.removesuffix(BUFFER).removesuffix(ATTRIBUTE).rpartition(".")
    try:
        state = vars(module.get_submodule(owner))
    except AttributeError:
        state = {}
    if state and (key.endswith(BUFFER) or name in _tables(state)[1]):
        _tables(state)[1][name] = value
    elif state and (key.endswith(ATTRIBUTE) or name in state):
        state[name] = value
    else:
        raise FshardError(
            f"The module has no buffers called {key}. Pass buffers | changed as the second "
            "argument."
        )


def _tables(state: Mapping[str, Any]) -> list[Any]:
    return [state[name] for name in torch_compat.MODULE_TABLES]


def _view(part: nn.Module) -> dict[str, Any]:
    return {name: x.copy() if type(x) in _MUTABLE else x for name, x in vars(part).items()}


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if type(a) in (dict, OrderedDict):
        return len(a) == len(b) and all(
            x is (y := b.get(name, _GONE)) or _same(x, y) for name, x in a.items()
        )
    if type(a) in (list, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or (isinstance(a, (*SCALARS, set, types.MethodType)) and a == b)


def _changes(path: str, before: Mapping[str, Any], part: nn.Module) -> Iterator[Change]:
    def differing(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
        return [k for k in {**then, **now} if not _same(then.get(k, _GONE), now.get(k, _GONE))]

    now = vars(part)
    (params, buffers, children), (old_params, old_buffers, old_children) = map(
        _tables, (now, before)
    )
    # torch's parametrize puts a weight back among the buffers, since it is no Parameter.
    tensors, old_tensors = params | buffers, old_params | old_buffers
    for name in differing(old_tensors, tensors):
        kind = BUFFER if name in buffers and name not in old_params else "weight"
        yield Change(path, name, kind, tensors.get(name), name not in old_buffers)
    for name in differing(old_children, children):
        yield Change(path, name, "submodule", None)
    for name in differing(before, now):
        # weight_norm, spectral_norm and prune compute theirs again before every forward.
        derived = f"{name}_orig" in params or f"{name}_v" in params
        if name in torch_compat.module_attributes():
            yield from [Change(path, name, "table", None)] if "hook" in name else []
        elif not derived and (name in now or name not in buffers):
            yield Change(path, name, ATTRIBUTE, now.get(name, _GONE), name not in before)
