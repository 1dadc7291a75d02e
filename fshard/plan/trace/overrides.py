"""How a recording replaces those functions of torch that the dispatcher never sees whole.

Some read a tensor's memory directly (`tolist`, `torch.tensor`), and some must be known before
autograd splits them (attention). A torch function mode sees them on the recording's thread alone,
under whatever name they were imported. The few that no mode sees are patched in the process.
"""

import contextlib
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fshard.core.context import recorder

Overrides = Mapping[Any, Callable[..., Any]]
"""What a recording calls in place of each function or method of torch."""
Patch = tuple[Any, str, Any]
"""A module or class, the name of an attribute, and what it holds during a recording."""

_CALLERS = (
    torch.autograd.grad,
    torch.autograd.backward,
    Tensor.backward,
    F.multi_head_attention_forward,
)
"""These run the user's code, or functions that are overridden."""


class OverrideMode(TorchFunctionMode):
    """Calls `overrides`, which run with the mode off unless they enter it again."""

    def __init__(self) -> None:
        super().__init__()
        self.overrides: dict[Any, Callable[..., Any]] = {f: self._opened(f) for f in _CALLERS}
        self.errors: list[tuple[Any, Exception]] = []
        """Each function that has raised, and its error, even if the caller then caught that."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self.overrides.get(func, func)(*args, **(kwargs or {}))
        except Exception as error:
            self.errors.append((func, error))
            raise

    def _opened(self, f: Any) -> Callable[..., Any]:
        """`f`, with the mode on inside. It is a copy that does not hand itself to the mode again.

        Backward stays on this thread. A device's own would not see `recorder`, and would race the
        CPU's for the graph.
        """
        checks = "has_torch_function", "has_torch_function_unary"
        scope = f.__globals__ | dict.fromkeys(checks, lambda *_: False)
        body = types.FunctionType(f.__code__, scope, f.__name__, f.__defaults__, f.__closure__)
        body.__kwdefaults__ = f.__kwdefaults__

        def call(*args: Any, **kwargs: Any) -> Any:
            with torch.autograd.set_multithreading_enabled(False), self:
                return body(*args, **kwargs)

        return call


def patched(patches: Iterable[Patch]) -> contextlib.AbstractContextManager[None]:
    """Applies `patches` of functions. Other threads go on reaching the real ones."""
    return replaced((x, name, _either(new, getattr(x, name))) for x, name, new in patches)


@contextlib.contextmanager
def replaced(patches: Iterable[Patch]) -> Iterator[None]:
    """Applies `patches` for every thread."""
    with contextlib.ExitStack() as undo:
        for owner, name, new in patches:
            if name in vars(owner) or not isinstance(owner, type):
                undo.callback(setattr, owner, name, getattr(owner, name))
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, new)
        yield


def _either(recorded: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: (real if recorder.get() is None else recorded)(*args, **kwargs)
