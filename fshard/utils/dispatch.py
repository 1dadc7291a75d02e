"""Seeing the operators that a piece of code runs, and what they write."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.utils import torch_compat

Handler = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]

_BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")


@functools.cache
def _mode() -> Any:
    class Intercept(torch_compat.TorchDispatchMode):  # type: ignore[misc]
        def __init__(self, handler: Handler) -> None:
            super().__init__()
            self.handler = handler

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Else torch imports its whole compiler to wrap the method below.

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self.handler(op, args, kwargs or {})

    return Intercept


def intercept(handler: Handler) -> Any:
    """A context in which `handler(op, args, kwargs)` runs in place of each operator."""
    return _mode()(handler)


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether autograd would have split `op` into others, had inference mode not turned it off."""
    return bool(op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd))


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in an operator's argument or result."""
    if isinstance(value, list | tuple):
        return [x for member in value for x in tensors_in(member)]
    return [value] if isinstance(value, Tensor) else []


@functools.cache
def _written_parameters(op: Any) -> tuple[tuple[int, str], ...]:
    # Batch norm updates its statistics without its schema saying so.
    hidden = ("running_mean", "running_var") if op.__name__.startswith(_BATCH_NORMS) else ()
    hidden = () if "backward" in op.__name__ else hidden
    named = enumerate(torch_compat.parameters(op))
    return tuple((i, name) for i, (name, writes) in named if writes or name in hidden)


def written(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that this call changes in place."""
    places = _written_parameters(op)
    if not places or (op.__name__.startswith(_BATCH_NORMS) and not args[5]):
        return []
    return tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in places])
