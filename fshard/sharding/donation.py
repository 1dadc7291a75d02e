"""What becomes of a tensor whose memory a `jit` call has taken, and of its aliases.

The caller still holds the tensor, and would silently read the values of some result. So it is
marked, and any use raises. An alias cannot be found and marked, so then the call works on a copy.
"""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, leaf

_DONATED, _TORN = "_fshard_donated", "_fshard_torn"
_READS_NO_DATA = {"__get__", "data_ptr", "dim", "numel", "size", "stride", "untyped_storage"}
_overwritten: list["weakref.ref[Tensor]"] = []
"""The last call's donated tensors, which still share memory with its results."""


class Donated(Tensor):
    """The class that a tensor is given once its memory holds some other value."""

    _fshard_donated = True

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        shows_data = getattr(getattr(func, "__self__", None), "__name__", "") in ("data", "T", "mT")
        if getattr(func, "__name__", "") not in _READS_NO_DATA or shows_data:
            raise _refusal("a tensor")
        with torch_compat.no_torch_function_modes():
            return func(*args, **(kwargs or {}))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<a donated tensor of shape {tuple(self.shape)}>"


class DonatedParameter(Donated, torch.nn.Parameter):
    """The same for a `Parameter`, which a module may still hold."""


def mark_donated(xs: Iterable[Tensor]) -> None:
    """Has fshard refuse `xs`. torch can still read them."""
    for x in xs:
        setattr(x, _DONATED, True)


def mark_overwritten(xs: Sequence[Tensor]) -> None:
    """Has torch refuse `xs` too."""
    for x in xs:
        x.__class__ = DonatedParameter if isinstance(x, torch.nn.Parameter) else Donated
    _overwritten.extend(map(weakref.ref, xs))


def any_donated(xs: Iterable[Tensor]) -> bool:
    return any(map(hasattr, xs, itertools.repeat(_DONATED)))


def check_not_donated(x: Tensor, path: str) -> None:
    if hasattr(x, _DONATED):
        raise _refusal(leaf(path))


def _refusal(what: str) -> FshardError:
    return FshardError(
        f"The memory of {what} was donated to a jit call, which has overwritten it. "
        "Use the value that the call returned, or leave this argument out of `donate`."
    )


def aliased(xs: Sequence[Tensor]) -> list[int]:
    """The places of those of `xs` whose memory some other tensor shares, or inference mode made."""
    # A caller often still holds the state of its first step. That is no reason to copy.
    with torch_compat.no_torch_function_modes():
        for x in [reference() for reference in _overwritten]:
            if isinstance(x, Donated):
                x.data = torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape)
    _overwritten.clear()
    return [i for i, x in enumerate(xs) if torch_compat.storage_users(x) > 1 or x.is_inference()]


def mark_torn(xs: Iterable[Tensor]) -> None:
    """`xs` were being written in place by a step that failed."""
    for x in xs:
        setattr(x, _TORN, True)


def is_torn(x: Tensor) -> bool:
    return hasattr(x, _TORN)
