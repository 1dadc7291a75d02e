"""Watches the module that `from_module` was given, since `apply` does not follow it.

After `model.eval()`, does the user mean `apply` to run in eval mode, or to go on as before? Neither
is safe to assume, so `apply` raises. The exception is a change that another `from_module` call has
seen: that one is what the change was for.
"""

import contextlib
import functools
import gc
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fshard.interop.nn.state import SCALARS, is_derived
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, listing

_SCALARS = frozenset(SCALARS)
_CONTAINERS = {list, tuple, set, dict, OrderedDict}
_DEPTH = 3
"""How far to look into containers that hold containers."""


class _Settings(dict[str, Any]):
    """A submodule's attributes as values to compare, which hold none of its tensors."""


_newest: Any = WeakIdKeyDictionary()
"""For each submodule, the settings that the last `from_module` saw."""
_in_use: Any = WeakIdKeyDictionary()
"""For each submodule, the settings of every `apply` that is still alive."""


class Original:
    """Holds neither the module nor any of its tensors."""

    def __init__(self, module: nn.Module) -> None:
        self._parts = []
        for path, part in module.named_modules():
            _newest[part] = settings = _Settings(_settings(part))
            _in_use.setdefault(part, weakref.WeakValueDictionary())[id(settings)] = settings
            self._parts.append((path, weakref.ref(part), settings))
        self._passed: dict[bool, tuple[object, list[Any]]] = {}
        """The last stamp that passed, with or without modes, and the scalars whose ids it has."""
        self.state: set[str] = set()
        """What calls are known to change, as they do when the module itself is called."""
        weights = dict(module.named_parameters())
        self._weights = {name: weakref.ref(x) for name, x in weights.items()}
        self._hooked = {name for name, x in weights.items() if torch_compat.has_grad_hooks(x)}
        self._subclasses = {
            name: type(x) for name, x in weights.items() if nn.Parameter in type(x).__mro__[1:]
        }

    def check(self, *, modes: bool = True) -> None:
        """Raises if the module has changed. One that has been dropped no longer can."""
        alive = [(path, x, old) for path, ref, old in self._parts if (x := ref()) is not None]
        stamp, members = _stamp([part for _, part, _ in alive])
        if modes in self._passed and self._passed[modes][0] == stamp:
            return
        for path, part, settings in alive:
            if (now := _settings(part)) == settings:
                continue
            moved = functools.partial(self._moved, path, type(part), now, modes)
            if all(map(moved, [_newest[part], *_in_use[part].values()])):
                raise _refusal(path or type(part).__name__, moved(settings))
        self._passed[modes] = stamp, [x for x in members if type(x) in _SCALARS]

    def check_but_modes(self) -> None:
        self.check(modes=False)

    def _moved(
        self, path: str, cls: type, now: Mapping[str, Any], modes: bool, then: _Settings
    ) -> list[str]:
        def counts(name: str) -> bool:
            if name == "training":
                return modes
            is_state = f"{path}.{name}".strip(".") in self.state
            return not is_state and (name in then or _is_news(cls, name, now[name]))

        return [k for k in {**then, **now} if then.get(k, ...) != now.get(k, ...) and counts(k)]

    @contextlib.contextmanager
    def blaming_subclasses(self) -> Iterator[None]:
        """Explains an error from the library whose kind of `Parameter` a weight used to be."""
        try:
            yield
        except (AttributeError, RuntimeError, TypeError) as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            library = frame.f_globals.get("__name__", "").partition(".")[0]
            for name, cls in self._subclasses.items():
                if cls.__module__.partition(".")[0] == library:
                    raise FshardError(
                        f'"{name}" was a {cls.__name__}, and {library} cannot use the tensor that '
                        f"apply gives it in its place ({error}). Dequantize the layer, or keep it "
                        "out of the module and call it directly, without jit."
                    ) from error
            raise

    def check_no_hooks(self, given: Mapping[str, Tensor]) -> None:
        if not torch.is_grad_enabled():
            return
        alive = ((name, x) for name, ref in self._weights.items() if (x := ref()) is not None)
        hooked = self._hooked | {name for name, x in alive if torch_compat.has_grad_hooks(x)}
        if names := sorted(name for name in hooked if given[name].requires_grad):
            raise FshardError(
                f"The module has a gradient hook on {listing(names)}, which would never run: here "
                "a gradient is a returned value. Remove the hook before from_module, and change "
                "the gradients with fshard.tree.map."
            )


def _is_news(cls: type, name: str, value: object) -> bool:
    """Whether a new attribute says more than its class did. A private one is taken for a cache."""
    if not hasattr(cls, name):
        return not name.startswith("_")
    default = getattr(cls, name)
    is_cache = isinstance(default, functools.cached_property)
    return (
        not is_cache and name != torch_compat.compiled_call_name() and value != _described(default)
    )


def _refusal(where: str, moved: list[str]) -> FshardError:
    if moved == ["training"]:
        return FshardError(
            f'The mode of "{where}" has changed since from_module saw it, and apply does not '
            "follow the module. Say which mode you mean, with apply.eval() or apply.train()."
        )
    return FshardError(
        f'The module has changed since from_module saw it ({listing(moved)}, in "{where}"), and '
        "apply does not follow it. Make the change within the call, with "
        "apply.method(lambda module, *args: ...), or call from_module again."
    )


def _stamp(parts: list[nn.Module]) -> tuple[object, list[Any]]:
    """A value that changes whenever their settings do, and what they hold.

    It is made on each call, even of a plan, so its loops run in C.
    """
    members = level = list(chain.from_iterable(map(dict.values, map(vars, parts))))
    for _ in range(_DEPTH):
        level = gc.get_referents(*[x for x in level if type(x) in _CONTAINERS and x])
        members = members + level
    frozen = [x.requires_grad for x in members if type(x) is nn.Parameter]
    return (list(map(id, members)), frozen, [part.training for part in parts]), members


def _settings(part: nn.Module) -> dict[str, Any]:
    state = vars(part)
    found: dict[str, Any] = {"training": part.training}
    weights, _, children = torch_compat.module_tables(part)
    for name in state.keys() - torch_compat.module_attributes():
        found[name] = is_derived(name, weights) or _described(state[name])
    for name, x in weights.items():
        found[name] = x is not None and (x.requires_grad,)
    for name, x in children.items():
        found[name] = id(x)
    # transformers adds its own hooks when the module is first called, and so does each copy.
    hooks = torch_compat.module_hooks(part)
    found["its hooks"] = hooks and [id(x) for x in hooks if not _is_of_transformers(x)]
    return found


def _is_of_transformers(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("transformers.")


def _described(x: Any, depth: int = _DEPTH) -> object:
    if depth and type(x) in _CONTAINERS:
        if isinstance(x, dict):
            return {name: _described(value, depth - 1) for name, value in x.items()}
        return [_described(member, depth - 1) for member in x]
    x = x() if type(x) is weakref.ReferenceType else x
    if isinstance(x, nn.Parameter):  # Its value comes from the trees.
        return nn.Parameter
    return repr(x) if isinstance(x, SCALARS) else id(x)
