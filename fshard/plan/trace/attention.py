"""Keeps attention on its fastest kernels while recording.

A library that sees no values cannot tell that its mask is only causal. It passes a dense one and
repeats the key heads, and flash attention refuses any mask. So the recorder looks instead: now, if
the mask is a constant, and otherwise once in each call, with every outcome in the one plan.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fshard.plan.ir.graph import Value
from fshard.plan.trace import masks
from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.plan.trace.masks import Pattern
from fshard.plan.trace.overrides import Overrides
from fshard.plan.trace.switch import switch
from fshard.utils import dispatch, torch_compat

_WIDEST_FLASH_HEAD = 256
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


class Attention:
    """Stands in for `scaled_dot_product_attention` during one recording.

    It calls what `inner` has for a function, if anything.
    """

    def __init__(
        self, graph: GraphBuilder, wrote: Callable[[Tensor], bool], inner: Overrides, grouping: bool
    ) -> None:
        self._graph, self._wrote, self._inner, self._grouping = graph, wrote, dict(inner), grouping
        real = F.scaled_dot_product_attention
        self._real: Callable[..., Tensor] = inner.get(real, real)
        self._expanded: dict[int, _Repeat] = {}
        self._repeated: dict[int, _Repeat] = {}
        self._bypassed: set[int] = set()
        self._watched: dict[int, Tensor] = {}
        """The tensors whose gradients the function asks for."""

    def overrides(self) -> Overrides:
        found: dict[Any, Callable[..., Any]] = {F.scaled_dot_product_attention: self._attend}
        if self._grouping:
            found |= {Tensor.expand: self._expand, Tensor.reshape: self._reshape}
            found |= {f: functools.partial(self._watching, f) for f in _SEE_GRADIENTS}
        return found

    def check(self) -> None:
        if not self._bypassed.isdisjoint(self._watched):
            raise RepeatsNeededError

    def _watching(self, f: Any, *args: Any, **kwargs: Any) -> Any:
        found = dispatch.tensors_in([args, list(kwargs.values())])
        self._watched.update((id(x), x) for x in found)
        return self._inner.get(f, f)(*args, **kwargs)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        attend = functools.partial(self._real, dropout_p=dropout_p, is_causal=is_causal, **options)
        if attn_mask is None or is_causal or self._graph.in_branch:
            return attend(query, key, value, attn_mask)
        if not _may_drop(attn_mask, query, key, value):
            return attend(query, key, value, attn_mask)
        square = _same(query.shape[2:3], key.shape[2:3])
        pattern = self._pattern(attn_mask, square)
        if pattern is Pattern.OTHER:
            return attend(query, key, value, attn_mask)

        heads, grouped = key.shape[1], self._unrepeated(query, key, value)
        key, value = grouped or (key, value)

        def masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
            if grouped:  # The kernels that take a mask take no groups.
                k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
            return attend(q, k, v, mask)

        def unmasked(causal: bool, q: Tensor, k: Tensor, v: Tensor, _: Tensor) -> Tensor:
            return attend(q, k, v, is_causal=causal, **({"enable_gqa": True} if grouped else {}))

        full, causal = (functools.partial(unmasked, flag) for flag in (False, True))
        branches: list[Callable[..., Tensor]] = [masked, full, causal]  # In the order of `Pattern`.
        if isinstance(pattern, Pattern):
            return branches[pattern](query, key, value, attn_mask)
        return switch(self._graph, pattern, branches[: 2 + square], query, key, value, attn_mask)

    def _pattern(self, mask: Tensor, square: bool) -> Pattern | Value:
        """Layers share a mask, or views of it that look alike, and it is examined only once."""
        x, known = self._graph.fake(torch_compat.layers(mask)[-1]), self._graph.masks
        key = torch_compat.storage_id(x), str((x.storage_offset(), x.shape, x.stride())), square
        if key not in known or self._wrote(x):
            known[key] = masks.pattern(self._graph, x, square)
        found: Pattern | Value = known[key]
        return found

    def _unrepeated(self, query: Tensor, *xs: Tensor) -> list[Tensor] | None:
        """The keys and values before their heads were repeated, if a fused kernel takes those."""
        fused = query.is_cpu or (_is_narrow(query) and query.shape[-1] <= _WIDEST_FLASH_HEAD)
        if not fused or not torch.backends.cuda.flash_sdp_enabled():
            return None
        repeats = [self._repeated[id(x)] for x in xs if id(x) in self._repeated]
        if len(repeats) < len(xs) or not all(map(self._is_intact, repeats)):
            return None
        alike = all(_same(x.shape[1::2], query.shape[1::2]) for x in xs)
        if not alike or not _same(*(repeat.source.shape for repeat in repeats)):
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
        if y.ndim == 5 and _same(x.shape, (*y.shape[:2], 1, *y.shape[3:])):
            self._expanded[id(y)] = _Repeat(x, (y,), _storages(x, y))
        return y

    def _reshape(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        y = x.reshape(*args, **kwargs)
        if id(x) in self._expanded:
            (batch, heads, repeats, *rest), (source, _, storages) = x.shape, self._expanded[id(x)]
            if _same(y.shape, (batch, heads * repeats, *rest)):
                self._repeated[id(y)] = _Repeat(source, (x, y), storages + _storages(y))
        return y


def _storages(*xs: Tensor) -> tuple[int, ...]:
    return tuple(torch_compat.storage_id(torch_compat.layers(x)[-1]) for x in xs)


def _may_drop(mask: Tensor, *operands: Tensor) -> bool:
    """A mask of another form gets the math kernel, on which a higher derivative may rely."""
    usual = mask.dtype == torch.bool and mask.ndim in (2, 4) and all(x.ndim == 4 for x in operands)
    return usual and torch_compat.only_grad_transforms()


def _is_narrow(x: Tensor) -> bool:
    return x.dtype.itemsize == 2 or (x.is_cuda and torch.is_autocast_enabled("cuda"))


def _same(one: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether two shapes are equal for every dynamic size."""
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(torch_compat.statically_true(a == b) for a, b in pairs)
