"""What a call changes in a module, and how that is carried to the next call.

State travels beside the buffers, under its dotted name. A name that the module lacked when
`from_module` saw it ends in ":buffer" or ":attribute", so that a misspelt one is still refused.
Only tensors and plain values can travel. Anything else leaves a `Lost` in its place, so that the
call that would need it raises.
"""

import enum
import operator
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, NoReturn

import numpy as np
import optree
import torch
from torch import Tensor, nn

from fshard.interop.nn.template import Parts
from fshard.plan.trace.symbolic_shapes import SYMBOLIC
from fshard.sharding import pytree
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError

BUFFER, ATTRIBUTE = ":buffer", ":attribute"
SCALARS = (bool, int, float, complex, str, bytes, types.NoneType, torch.dtype, torch.device)
_VALUES = (*SCALARS, *SYMBOLIC, Tensor, enum.Enum, np.ndarray, np.generic)
_MUTABLE = {list, dict, OrderedDict, set}
_GONE = object()
_PARAMETERS, _BUFFERS, _MODULES = torch_compat.MODULE_TABLES


class Lost(enum.Enum):
    """Stands for what a call assigned, if that cannot be carried."""

    ATTRIBUTE = enum.auto()
    """The next call does without, unless it reads the attribute before it assigns it."""
    STRUCTURE = enum.auto()
    """A weight, a submodule or a hook. There can be no next call."""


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
    """`name` of the submodule `owner` now has `value`. An attribute is in no `table`."""

    owner: str
    name: str
    table: str | None
    value: Any
    is_new: bool = False

    @property
    def path(self) -> str:
        return f"{self.owner}.{self.name}".strip(".")

    def key(self, given: Collection[str]) -> str:
        marked = self.path + (BUFFER if self.table == _BUFFERS else ATTRIBUTE)
        return marked if self.is_new or marked in given else self.path

    def repeat(self, module: nn.Module) -> None:
        """Makes the same change in a twin of the module."""
        state = vars(module.get_submodule(self.owner))
        holder = state[self.table] if self.table else state
        if self.value is _GONE:
            del holder[self.name]
        else:
            holder[self.name] = self.value


class Snapshot:
    """What each submodule holds now."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        dicts = list(map(vars, parts.values()))
        inner = [x for x in chain.from_iterable(map(dict.values, dicts)) if type(x) in _MUTABLE]
        self._empty = [x for x in inner if not x]
        self._filled = [*dicts, *filter(None, inner)]
        self._copies = [x.copy() for x in self._filled]

    def changes(self) -> list[Change]:
        """What has been assigned since. Writes to a tensor in place do not show here."""
        now, then = _members(self._filled), _members(self._copies)
        if not any(self._empty) and len(now) == len(then) and all(map(operator.is_, now, then)):
            return []
        old = {id(x): type(x)() for x in self._empty}
        old.update(zip(map(id, self._filled), self._copies, strict=True))
        views = {
            path: {name: old.get(id(x), x) for name, x in old[id(vars(part))].items()}
            for path, part in self._parts.items()
        }
        found = [
            change
            for path, part in self._parts.items()
            if not _same(views[path], vars(part))
            for change in _changes(path, views[path], part)
        ]
        return [*found, *self._aliases(found, views)]

    def _aliases(self, changes: list[Change], views: Mapping[str, Any]) -> Iterator[Change]:
        """A fresh module ties all names of one buffer, so those left behind must be carried too."""
        replaced = (views[c.owner][_BUFFERS].get(c.name) for c in changes if c.table == _BUFFERS)
        left = {id(x) for x in replaced if x is not None}
        for path, part in self._parts.items() if left else ():
            for table, now, then in (
                (_BUFFERS, vars(part)[_BUFFERS], views[path][_BUFFERS]),
                (None, vars(part), views[path]),
            ):
                kept = (name for name, x in now.items() if id(x) in left and then.get(name) is x)
                yield from (Change(path, name, table, now[name]) for name in kept)


def carried(
    changes: list[Change], given: Collection[str], is_weight: Callable[[Tensor], bool]
) -> dict[str, Any]:
    """The state that takes `changes` to the next call. This call's has the keys `given`."""

    def is_value(x: Any) -> bool:
        return isinstance(x, _VALUES) and not (isinstance(x, Tensor) and is_weight(x))

    def travelling(change: Change) -> Any:
        fits = all(map(is_value, pytree.leaves(change.value)))
        if change.table == _BUFFERS:
            return change.value if fits else Lost.STRUCTURE
        if change.table or _is_hook_table(change.name):
            return Lost.STRUCTURE
        return change.value if fits else Lost.ATTRIBUTE

    # To capture hidden states, transformers adds hooks and sets a flag that says so. With neither
    # of them carried, the next call does that again.
    if any("hook" in change.name and change.value is True for change in changes):
        changes = [change for change in changes if "hook" not in change.name]
    return {change.key(given): travelling(change) for change in changes}


def restore(module: nn.Module, key: str, value: Any) -> None:
    """Gives `module` one entry of the state that a call returned."""
    path = key.removesuffix(BUFFER).removesuffix(ATTRIBUTE)
    owner, _, name = path.rpartition(".")
    if value is Lost.STRUCTURE:
        _refuse_lost(path)
    try:
        part = module.get_submodule(owner)
    except AttributeError:
        part = None
    state = {} if part is None else vars(part)
    if state and (key.endswith(BUFFER) or name in state[_BUFFERS]):
        state[_BUFFERS][name] = value
    elif part is None or not (key.endswith(ATTRIBUTE) or name in state):
        raise FshardError(
            f"The module has no buffers called {key}. Pass buffers | changed as the second "
            "argument."
        )
    elif value is Lost.ATTRIBUTE:
        state.pop(name, None)
        cls = type(part)
        names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
        part.__class__ = type(cls.__name__, (cls,), {name: _Unreadable(path), **names})
    else:
        state[name] = value


@dataclass(frozen=True)
class _Unreadable:
    """In a class, this is found for as long as the instance has no attribute of its name."""

    path: str

    def __get__(self, *_: object) -> NoReturn:
        _refuse_lost(self.path)


def _refuse_lost(path: str) -> NoReturn:
    raise FshardError(
        f'An earlier call changed "{path}" of the module, and this one needs that change. But '
        "`changed` carries only tensors and plain Python values, and no weights, submodules or "
        "hooks. Make the change before from_module, as by calling the module once. To start from "
        "the unchanged module, do not pass on that call's `changed`."
    )


def is_derived(name: str, weights: Container[str]) -> bool:
    """Whether `weight_norm`, `spectral_norm` or `prune` computes it again before every forward."""
    return f"{name}_orig" in weights or f"{name}_v" in weights


def _is_hook_table(name: str) -> bool:
    return name in torch_compat.module_attributes() and "hook" in name


def _members(containers: list[Any]) -> list[Any]:
    """Their sizes, keys and values, gathered without a Python call for each."""
    values = (x.values() for x in containers if isinstance(x, dict))
    return [*map(len, containers), *chain.from_iterable(containers), *chain.from_iterable(values)]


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
    params, buffers = now[_PARAMETERS], now[_BUFFERS]
    # torch's parametrize puts a weight back among the buffers, since it is no Parameter.
    tensors, old_tensors = params | buffers, before[_PARAMETERS] | before[_BUFFERS]
    for name in differing(old_tensors, tensors):
        table = _PARAMETERS if name in params or name in before[_PARAMETERS] else _BUFFERS
        yield Change(path, name, table, tensors.get(name, _GONE), name not in before[_BUFFERS])
    for name in differing(before[_MODULES], now[_MODULES]):
        yield Change(path, name, _MODULES, now[_MODULES].get(name, _GONE))
    for name in differing(before, now):
        derived = is_derived(name, params)
        torchs = name in torch_compat.module_attributes() and name != "training"
        if _is_hook_table(name) or not (torchs or derived or (name in buffers and name not in now)):
            yield Change(path, name, None, now.get(name, _GONE), name not in before)
