"""Watches the module that `from_module` was given, since `apply` does not follow it."""

import contextlib
import operator
import traceback
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fshard.interop.nn.state import SCALARS
from fshard.utils import FshardError, listing, torch_compat, warn


class Original:
    """Holds neither the module nor any of its tensors."""

    def __init__(self, module: nn.Module) -> None:
        self._parts = [
            (path, weakref.ref(part), names := _watched(part), _settings(part, names))
            for path, part in module.named_modules()
        ]
        self.state: set[str] = set()
        """What calls are known to change, as they do when the module itself is called."""
        weights = dict(module.named_parameters())
        self._weights = {name: weakref.ref(x) for name, x in weights.items()}
        self._hooked = {name for name, x in weights.items() if torch_compat.has_grad_hooks(x)}
        self._subclasses = {
            name: type(x) for name, x in weights.items() if nn.Parameter in type(x).__mro__[1:]
        }

    def warn_if_changed(self) -> None:
        """Warns at most once. A module that has been dropped can no longer change."""
        for path, reference, names, settings in self._parts:
            if (part := reference()) is None:
                self._parts = []
                return
            now = _settings(part, names)
            if any(map(operator.is_not, now, settings)):
                labels = [*names, "its submodules", *(["its hooks"] * len(now))]
                pairs = zip(labels, now, settings, strict=False)
                moved = (k for k, a, b in pairs if type(a) is not type(b) or (a != b and a == a))
                if label := next(
                    (k for k in moved if f"{path}.{k}".strip(".") not in self.state), ""
                ):
                    self._parts = []
                    warn(
                        f"The module has changed since from_module saw it ({label}, in "
                        f'"{path or type(part).__name__}"), and apply does not follow it. Make the '
                        "change within the call, with apply.method(lambda module, *args: ...), or "
                        "call from_module again."
                    )
                    return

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


def _watched(part: nn.Module) -> list[str]:
    ours = torch_compat.module_attributes()
    return [name for name, x in vars(part).items() if name not in ours and _is_setting(x)]


def _is_setting(x: Any) -> bool:
    if type(x) is dict:
        return all(map(_is_setting, x.values()))
    return all(map(_is_setting, x)) if type(x) in (list, tuple, set) else isinstance(x, SCALARS)


def _settings(part: nn.Module, names: list[str]) -> list[Any]:
    """Plain values, such as whether an adapter is on. They compare equal if nothing has changed."""
    state = vars(part)
    values = [x if isinstance(x, SCALARS) else _frozen(x) for x in map(state.get, names)]
    children = sum(map(id, torch_compat.module_tables(part)[2].values()))
    # transformers adds its own when the module is first called, and so does each copy.
    owners = (getattr(hook, "__module__", None) or "" for hook in torch_compat.module_hooks(part))
    return [*values, children, sum(not name.startswith("transformers.") for name in owners)]


def _frozen(x: Any) -> str:
    return repr(x) if _is_setting(x) else type(x).__name__
