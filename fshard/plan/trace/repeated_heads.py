"""Finds the key and value heads that a model repeated, so that attention can take them as groups.

transformers repeats them by `expand` and `reshape` whenever it passes a mask. The copies then go
unread, which is right only if nothing has changed them or asks for their gradient.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.plan.trace.overrides import Overrides
from fshard.plan.trace.symbolic_shapes import same_shape
from fshard.utils import dispatch, torch_compat

_SEE_GRADIENTS = (
    *(Tensor.register_hook, Tensor.retain_grad, Tensor.backward),
    *(torch.autograd.grad, torch.autograd.backward),
)


class RepeatsNeededError(Exception):
    """The function asks for the gradient of repeated heads, which attention has gone around."""


class _Repeat(NamedTuple):
    """`source`, of (batch, heads, 1, length, size), and the tensors that repeat its heads."""

    source: Tensor
    copies: tuple[Tensor, ...]
    storages: tuple[int, ...]
    """Those that all of them had, which change if `.data` is assigned."""


class RepeatedHeads:
    """One recording's. It calls what `inner` has for a function, if anything."""

    def __init__(self, wrote: Callable[[Tensor], bool], inner: Overrides) -> None:
        self._wrote, self._inner = wrote, dict(inner)
        self._expanded: dict[int, _Repeat] = {}
        self._repeated: dict[int, _Repeat] = {}
        self._bypassed: set[int] = set()
        self._watched: dict[int, Tensor] = {}
        """The tensors whose gradients the function asks for."""

    def overrides(self) -> Overrides:
        watching = {f: functools.partial(self._watching, f) for f in _SEE_GRADIENTS}
        return {Tensor.expand: self._expand, Tensor.reshape: self._reshape, **watching}

    def check(self) -> None:
        if not self._bypassed.isdisjoint(self._watched):
            raise RepeatsNeededError

    def unrepeated(self, query: Tensor, *xs: Tensor) -> list[Tensor] | None:
        """The keys and values before their heads were repeated, if they were."""
        repeats = [self._repeated[id(x)] for x in xs if id(x) in self._repeated]
        if len(repeats) < len(xs) or not all(map(self._is_intact, repeats)):
            return None
        alike = all(same_shape(x.shape[1::2], query.shape[1::2]) for x in xs)
        if not alike or not same_shape(*(repeat.source.shape for repeat in repeats)):
            return None
        self._bypassed.update(id(x) for repeat in repeats for x in repeat.copies)
        return [repeat.source.squeeze(2) for repeat in repeats]

    def _is_intact(self, repeat: _Repeat) -> bool:
        """Whether the copies still have the source's values, and only pass gradients on to it."""
        source, copies, storages = repeat
        changed = any(self._wrote(torch_compat.layers(x)[-1]) for x in (source, *copies))
        linked = all(
            x.requires_grad == source.requires_grad == (x.grad_fn is not None)
            and id(x) not in self._watched
            for x in copies
        )
        return linked and not changed and _storages(source, *copies) == storages

    def _expand(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        y = x.expand(*args, **kwargs)
        if y.ndim == 5 and same_shape(x.shape, (*y.shape[:2], 1, *y.shape[3:])):
            self._expanded[id(y)] = _Repeat(x, (y,), _storages(x, y))
        return y

    def _reshape(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        y = x.reshape(*args, **kwargs)
        if id(x) in self._expanded:
            (batch, heads, repeats, *rest), (source, _, storages) = x.shape, self._expanded[id(x)]
            if same_shape(y.shape, (batch, heads * repeats, *rest)):
                self._repeated[id(y)] = _Repeat(source, (x, y), storages + _storages(y))
        return y

    def _watching(self, f: Any, *args: Any, **kwargs: Any) -> Any:
        found = dispatch.tensors_in([args, list(kwargs.values())])
        self._watched.update((id(x), x) for x in found)
        return self._inner.get(f, f)(*args, **kwargs)


def _storages(*xs: Tensor) -> tuple[int, ...]:
    return tuple(torch_compat.storage_id(torch_compat.layers(x)[-1]) for x in xs)
