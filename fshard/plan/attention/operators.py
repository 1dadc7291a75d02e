"""The operations that a plan runs in place of masked attention."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.plan.attention import kernels, ranges
from fshard.plan.attention.formula import Formula, bytes_per_entry, is_matrix, rectangle
from fshard.plan.attention.layout import Layout, Sequences, arrange, block_size, most_sequences
from fshard.plan.ir.graph import Op, Value

TOKENS_FIRST = (0, 2, 1, 3)
"""The order in memory of the dims of a gradient: batch, tokens, heads, size."""
_BYTES_PER_TOKEN = 512
"""More than finding the ranges takes."""
_CPU_TILE = 256 * 512
"""The most scores that a thread of the CPU's kernel works on."""
_FLASH_PADDING = 128


@dataclass(frozen=True)
class FindLayout:
    """Examines a mask that depends on the call. The host waits for the device."""

    __name__ = "find_attention_layout"
    formula: Formula
    device: torch.device
    sizes: tuple[int, ...]
    """The rows, queries and keys as recorded."""

    def __call__(self, batch: int, queries: int, keys: int, *leaves: Tensor) -> Layout:
        found = ranges.prove(self.formula, _with_vectors_on_host(leaves), queries, keys)
        found = ranges.scan(self.formula, leaves, found, block_size(self.device))
        return arrange(found, batch, keys, self.device)

    def workspace(self, op: Op) -> int:
        batch, queries, keys = self.sizes
        leaves = [v for v in op.reads if v.shape]
        rows = _mask_rows(leaves)
        scanning = rows * min(queries, block_size(self.device)) * keys * _entry_bytes(self.formula)
        return 2 * scanning + _BYTES_PER_TOKEN * max(rows, batch) * max(queries, keys)


class _Call(NamedTuple):
    """A kernel and its tokens, as indices into the dims (batch, tokens). `None` is all of them."""

    kernel: kernels.Kernel
    queries: tuple[Any, Any] | None
    keys: tuple[Any, Any] | None


@dataclass(frozen=True)
class RangedAttention:
    """What forward and backward have in common. Both take the layout and the leaves last."""

    formula: Formula
    scale: float | None
    unfused: bool
    """Whether blocks must keep off the fused kernels. Those give other gradients than the unfused
    one for a query that has a huge finite penalty on every key."""
    share: float
    """How many of the scores the cost model takes to be computed."""

    def workspace(self, op: Op) -> int:
        """The most that any way to run it allocates, besides its results."""
        tensors = [v for v in op.reads if v.shape]
        backward = isinstance(self, Backward)
        q, k, v = tensors[1:4] if backward else tensors[:3]
        count = 6 if backward else 3
        operands, leaves = tensors[:count], tensors[count:]
        assert q.device is not None and q.dtype is not None
        batch, heads, queries, size = q.shape
        entries = min(queries, block_size(q.device)) * k.shape[2]
        mask = _mask_rows(leaves) * entries * _entry_bytes(self.formula)
        # Operands may be gathered, and results may come in parts.
        copies = sum(map(_dense_bytes, (*operands, *op.outs)))
        wide = kernels.lse_dtype(q.dtype).itemsize
        keys = math.prod(k.shape) + math.prod(v.shape)
        if backward and wide > q.dtype.itemsize:
            copies += keys * wide
        repeated = keys * heads // k.shape[1]
        if self.unfused or kernels.may_be_unfused(q.device, q.dtype, size, v.shape[3]):
            scratch = wide * (3 * batch * heads * entries + 3 * repeated + 3 * math.prod(q.shape))
        elif q.device.type == "cpu":
            scratch = 16 * min(queries * k.shape[2], _CPU_TILE) * torch.get_num_threads()
        else:
            scratch = repeated * q.dtype.itemsize
            if backward:  # Flash attention sums `dq` in float32, and pads each sequence for that.
                tokens = queries + _FLASH_PADDING * most_sequences(queries)
                scratch += repeated * q.dtype.itemsize + 4 * batch * heads * tokens * size
        return mask + copies + scratch

    def _calls(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, leaves: Sequence[Tensor]
    ) -> Iterator[_Call]:
        """Each block's mask is computed as it is due. Together they would be the whole mask."""
        scale = q.shape[3] ** -0.5 if self.scale is None else self.scale
        groups, whole = layout.sequences, layout.whole
        kernel = kernels.for_blocks(q.device, q.dtype, q.shape[3], v.shape[3])
        plain = whole and kernels.for_whole(q, k, v, causal=whole.causal)
        if whole and plain and plain is not kernels.Unfused:
            yield _Call(plain(scale, whole.causal), None, None)
        elif groups and kernels.has_flash(q, v) and not any(x.share_keys for x in groups):
            for group in groups:
                queries, keys = group.packings
                yield _Call(kernels.VariableLength(scale, group), queries.tokens, keys.tokens)
        elif groups and kernel is kernels.CpuFlash and all(map(_are_plain, groups)):
            for group in groups:
                for row, member in group.members:
                    rows = slice(row, row + 1)
                    one = kernel(scale, group.causal)
                    yield _Call(one, (rows, member.queries), (rows, member.keys))
        else:
            kernel = kernels.Unfused if self.unfused else kernel
            for block in layout.blocks:
                mask = rectangle(self.formula, leaves, block.queries, block.keys)
                rows = slice(None)
                yield _Call(kernel(scale, mask=mask), (rows, block.queries), (rows, block.keys))


@dataclass(frozen=True)
class Forward(RangedAttention):
    """Gives the output and `lse`. A query that sees no key gets zeros, as in eager mode."""

    __name__ = "ranged_attention"
    order: tuple[int, ...]
    """That of the output's dims in memory."""

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, layout: Layout, *leaves: Tensor
    ) -> list[Tensor]:
        q, k, v = map(_with_dense_heads, (q, k, v))
        out = _Total((*q.shape[:3], v.shape[3]), self.order, q.dtype, q.device)
        lse = _Total(q.shape[:3], (0, 1, 2), kernels.lse_dtype(q.dtype), q.device)
        for kernel, queries, keys in self._calls(q, k, v, layout, leaves):
            parts = kernel.forward(_taken(q, queries), _taken(k, keys), _taken(v, keys))
            out.put(queries, parts[0])
            lse.put(queries, parts[1])
            del kernel, parts
        return [out.result(), lse.result()]


@dataclass(frozen=True)
class Backward(RangedAttention):
    __name__ = "ranged_attention_backward"

    def __call__(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        layout: Layout,
        *leaves: Tensor,
    ) -> list[Tensor]:
        grad, q, k, v, out = map(_with_dense_heads, (grad, q, k, v, out))
        dq, dk, dv = (_Total(x.shape, TOKENS_FIRST, x.dtype, x.device) for x in (q, k, v))
        for kernel, queries, keys in self._calls(q, k, v, layout, leaves):
            tokens = queries, queries, keys, keys, queries, queries
            parts = kernel.backward(*map(_taken, (grad, q, k, v, out, lse), tokens))
            dq.put(queries, parts[0])
            dk.add(keys, parts[1])
            dv.add(keys, parts[2])
            del kernel, parts
        return [dq.result(), dk.result(), dv.result()]


class _Total:
    """A result that the calls give in parts. If one gives all of it, nothing is copied."""

    def __init__(
        self, shape: Sequence[int], order: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._shape, self._order, self._dtype, self._device = shape, order, dtype, device
        self._value: Tensor | None = None

    def put(self, tokens: tuple[Any, Any] | None, part: Tensor) -> None:
        if tokens is None:
            self._value = part
        else:
            self._held(self._dtype).transpose(1, 2)[tokens] = part.transpose(1, 2)

    def add(self, tokens: tuple[Any, Any] | None, part: Tensor) -> None:
        """Many blocks may add to one key, so the sum has 32 bits at least."""
        if tokens is None and self._value is None:
            self._value = part
        else:
            total = self._held(kernels.lse_dtype(self._dtype)).transpose(1, 2)
            total[tokens or ...] += part.transpose(1, 2)

    def result(self) -> Tensor:
        value, self._value = self._held(self._dtype), None
        if value.dtype == self._dtype and value.permute(*self._order).is_contiguous():
            return value
        return self._empty(self._dtype).copy_(value)

    def _held(self, dtype: torch.dtype) -> Tensor:
        if self._value is None:
            self._value = self._empty(dtype).zero_()
        return self._value

    def _empty(self, dtype: torch.dtype) -> Tensor:
        return torch.empty_permuted(self._shape, self._order, dtype=dtype, device=self._device)


def _mask_rows(leaves: Sequence[Value]) -> int:
    return math.prod(torch.broadcast_shapes(*(x.shape[:2] for x in leaves)))


def _entry_bytes(formula: Formula) -> int:
    """For each entry of a block: the formula's values, and the bias that is made from them."""
    return bytes_per_entry(formula) + 8


def _dense_bytes(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize if value.dtype else 0


def _taken(x: Tensor, tokens: tuple[Any, Any] | None) -> Tensor:
    return x if tokens is None else x.transpose(1, 2)[tokens].transpose(1, 2)


def _with_dense_heads(x: Tensor) -> Tensor:
    """Kernels take for granted that a head's elements are adjacent, and no token is broadcast."""
    return x if x.stride(3) == 1 and x.stride(2) else x.contiguous()


def _are_plain(group: Sequences) -> bool:
    """Whether `is_causal` alone describes each. It puts the first query on the first key."""
    square = all(x.shape[0] == x.shape[1] for _, x in group.members)
    return group.window is None and (square or not group.causal)


def _with_vectors_on_host(leaves: Sequence[Tensor]) -> list[Tensor]:
    """They travel as one run of bytes, so that the host waits once."""
    found = list(leaves)
    away = {i: x for i, x in enumerate(leaves) if not x.is_cpu and not is_matrix(x.shape)}
    if away:
        runs = [x.flatten().contiguous().view(torch.uint8) for x in away.values()]
        arrived = torch.cat(runs).cpu().split([len(run) for run in runs])
        for (i, x), run in zip(away.items(), arrived, strict=True):
            found[i] = run.clone().view(x.dtype).view(x.shape)
    return found
