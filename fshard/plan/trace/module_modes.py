"""Notes each module whose train or eval mode a recording depends on."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fshard.core import recorder
from fshard.plan.trace.overrides import patched


class _Training:
    """Stands in for the attribute `training` of all modules, and sees it read."""

    def __init__(self, note: Callable[[nn.Module], None]) -> None:
        self._note = note

    def __get__(self, module: Any, _: object = None) -> Any:
        if module is None or "training" not in vars(module):  # A scripted one keeps it elsewhere.
            raise AttributeError("training")
        if recorder.get() is not None:
            self._note(module)
        return vars(module)["training"]

    def __set__(self, module: Any, mode: bool) -> None:
        vars(module)["training"] = mode


@contextlib.contextmanager
def watching_modes() -> Iterator[Callable[[], bool]]:
    """Gives a test that those modules are in the modes that they had when the block ended."""
    seen: dict[int, nn.Module] = {}
    modes: list[tuple[weakref.ref[nn.Module], bool]] = []

    def note(module: nn.Module) -> None:
        seen[id(module)] = module

    def call(module: Any, *args: Any, real: Any = nn.Module.__call__, **kwargs: Any) -> Any:
        note(module)
        return real(module, *args, **kwargs)

    def unchanged() -> bool:
        modes[:] = [entry for entry in modes if entry[0]() is not None]
        return all(getattr(module(), "training", mode) == mode for module, mode in modes)

    outer = vars(nn.Module).get("training")
    nn.Module.training = _Training(note)  # type: ignore[assignment]
    try:
        with patched([(torch.jit.ScriptModule, "__call__", call)]):
            yield unchanged
    finally:
        del nn.Module.training
        if outer is not None:
            nn.Module.training = outer
    modes += [(weakref.ref(module), module.training) for module in seen.values()]
    seen.clear()
