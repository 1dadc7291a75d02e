"""A module without its tensors, from which a fresh module is built around new ones for each call.

Nothing is swapped in and out of a shared module. So a checkpoint that runs in backward, long after
the call returned, still finds the call's weights, and no call sees state that another left behind.
"""

import contextlib
import functools
import logging
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fshard.utils import torch_compat
from fshard.utils.errors import FshardError

Memo = dict[int, Any]
Recipe = Callable[[Memo], Any]
Parts = dict[str, nn.Module]
"""A module's `named_modules`. The module itself has the empty name."""

_CONTAINERS = (list, tuple, set, dict, OrderedDict)


class ModuleTemplate:
    """The structure and Python state of `module` as they are now, less the `slots`.

    `slots` are the module's tensors, by name. Wherever the module refers to one of them or to a
    submodule (in a table, a list, a bound method, a closure), the copy refers to its own.
    """

    def __init__(self, module: nn.Module, slots: Mapping[str, Tensor]) -> None:
        self.slots = {name: id(x) for name, x in slots.items()}
        self._paths = {path: id(part) for path, part in module.named_modules()}
        self._own = {*self.slots.values(), *self._paths.values()}
        self._visiting: set[int] = set()
        plain = {
            id(part): Scripted(part) if isinstance(part, torch.jit.ScriptModule) else part
            for part in module.modules()
        }
        self._modules = [(key, type(part), *self._state(part)) for key, part in plain.items()]

    def build(self, tensors: Mapping[str, Tensor]) -> Parts:
        memo: Memo = {key: tensors[name] for name, key in self.slots.items()}
        memo.update((key, object.__new__(cls)) for key, cls, *_ in self._modules)
        for key, _, fixed, flat, recipes in self._modules:
            state = memo[key].__dict__
            state.update(fixed)
            for name, container in flat:
                state[name] = container.copy()
            for name, recipe in recipes:
                state[name] = recipe(memo)
        return {path: memo[key] for path, key in self._paths.items()}

    def _state(self, module: nn.Module) -> tuple[dict[str, Any], list[Any], list[Any]]:
        fixed, flat, recipes = {}, [], []
        for name, value in vars(module).items():
            if name == torch_compat.compiled_call_name():  # It is bound to the original.
                continue
            if (recipe := self._recipe(value)) is not None:
                recipes.append((name, recipe))
            elif type(value) in _CONTAINERS and not isinstance(value, tuple):
                flat.append((name, value.copy()))
            else:
                fixed[name] = value
        return fixed, flat, recipes

    def _recipe(self, x: Any) -> Recipe | None:
        """How to make the copy's version of `x`; `None` if it holds nothing of the module."""
        key = id(x)
        if key in self._own:
            return lambda memo: memo[key]
        if key in self._visiting or (parts := _parts(x)) is None:
            return None
        members, join = parts
        self._visiting.add(key)
        recipes = [self._recipe(member) for member in members]
        self._visiting.remove(key)
        if not any(recipes):
            return None
        steps = [(r, None if r else member) for r, member in zip(recipes, members, strict=True)]

        def make(memo: Memo) -> Any:
            if key not in memo:
                memo[key] = join([r(memo) if r else member for r, member in steps])
            return memo[key]

        return make


def _parts(x: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """What `x` holds, and how to make its like from other things without keeping `x` alive."""
    cls: Any = type(x)
    if cls in (dict, OrderedDict):
        keys = list(x)
        return list(x.values()), lambda values: cls(zip(keys, values, strict=True))
    if cls in (list, tuple, set):
        return list(x), cls
    if cls is types.MethodType:
        return [x.__func__, x.__self__], lambda parts: types.MethodType(*parts)
    if cls is functools.partial:
        return [x.func, x.args, x.keywords], lambda p: functools.partial(p[0], *p[1], **p[2])
    if cls is types.FunctionType:
        return _function_parts(x)
    if cls is weakref.ReferenceType and x() is not None:
        return [x()], lambda parts: weakref.ref(parts[0])
    opaque = isinstance(
        x, Tensor | type | types.ModuleType | logging.Logger | torch.jit.ScriptModule
    )
    plain = not opaque and hasattr(x, "__dict__") and cls.__new__ is object.__new__
    return ([vars(x)], functools.partial(_instance, cls)) if plain else None


def _instance(cls: type, parts: list[Any]) -> Any:
    made: Any = object.__new__(cls)
    vars(made).update(parts[0])
    return made


def _function_parts(f: types.FunctionType) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    code, scope, name = f.__code__, f.__globals__, f.__name__

    def join(parts: list[Any]) -> Any:
        defaults, keywords, attributes, *cells = parts
        made = types.FunctionType(code, scope, name, defaults, tuple(map(types.CellType, cells)))
        made.__kwdefaults__ = keywords
        vars(made).update(attributes)
        return made

    with contextlib.suppress(ValueError):  # An empty cell.
        cells = [cell.cell_contents for cell in f.__closure__ or ()]
        return [f.__defaults__, f.__kwdefaults__, vars(f), *cells], join
    return None


class Scripted(nn.Module):
    """An ordinary module with the tensors and children of a scripted or traced one.

    TorchScript keeps its tensors in C++, where a template cannot replace them. So each call runs a
    replica of the original, which is given this module's tensors.
    """

    def __init__(self, original: Any) -> None:
        super().__init__()
        if torch_compat.module_hooks(original) or "prim::SetAttr" in torch_compat.script_code(
            original
        ):
            raise FshardError(
                f"The scripted module {original.original_name} has hooks or assigns to its "
                "attributes, which apply cannot follow. Pass it without torch.jit.script."
            )
        for ours, theirs in zip(*map(torch_compat.module_tables, (self, original)), strict=True):
            ours.update(theirs.items())
        self.training = original.training
        vars(self)["hollow"] = _hollow(original)

    def replica(self) -> Any:
        made = torch_compat.script_replica(vars(self)["hollow"])
        made.training = self.training
        for table in torch_compat.module_tables(self):
            for name, x in table.items():
                setattr(made, name, x.replica() if isinstance(x, Scripted) else x)
        return made

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Its fused kernels would read the memory of tensors that have none, as under jit.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return self.replica()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or any(name in x for x in torch_compat.module_tables(self)):
            return super().__getattr__(name)
        return getattr(self.replica(), name)


def _hollow(original: Any) -> Any:
    """A replica that keeps none of the original's tensors alive."""
    made = torch_compat.script_replica(original)
    for table in torch_compat.module_tables(original):
        for name, x in table.items():
            if x is not None:
                setattr(made, name, torch.empty(0) if torch.is_tensor(x) else _hollow(x))
    return made
