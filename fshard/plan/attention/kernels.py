"""torch's attention kernels behind one interface, and which of them take given operands.

A plan runs without autograd, so each has its backward here too. Tensors have the dims (batch,
heads, tokens, size). Keys and values may have fewer heads than queries. `lse` is each query's
log-sum-exp of scores, with the dims (batch, heads, tokens).
"""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fshard.plan.attention.layout import Sequences
from fshard.utils import torch_compat

aten = torch.ops.aten

_BIAS_ALIGNMENT = 16
_LSE_ALIGNMENT = 32


@dataclass(frozen=True)
class Kernel(abc.ABC):
    scale: float

    @abc.abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        """The output and `lse`."""

    @abc.abstractmethod
    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Sequence[Tensor]:
        """The gradients of `q`, `k` and `v`."""


@dataclass(frozen=True)
class Dense(Kernel):
    """A kernel for one rectangle of scores. If it is `causal`, that is a square."""

    causal: bool = False
    mask: Tensor | None = None

    def _bias(self, dtype: torch.dtype) -> Tensor | None:
        if self.mask is None:
            return None
        if self.mask.is_floating_point():
            return self.mask.to(dtype).contiguous()
        return self.mask.new_zeros((), dtype=dtype).where(self.mask, -torch.inf).contiguous()


class CpuFlash(Dense):
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu
        return tuple(kernel(q, k, v, **self._options(q)))

    def backward(self, *tensors: Tensor) -> Sequence[Tensor]:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return tuple(kernel(*tensors, **self._options(tensors[1])))

    def _options(self, q: Tensor) -> dict[str, Any]:
        bias = self._bias(lse_dtype(q.dtype))
        return {"dropout_p": 0.0, "is_causal": self.causal, "attn_mask": bias, "scale": self.scale}


class Flash(Dense):
    """It takes no mask."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        kernel = aten._scaled_dot_product_flash_attention
        return tuple(kernel(q, k, v, 0.0, self.causal, scale=self.scale)[:2])

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Sequence[Tensor]:
        kernel = aten._scaled_dot_product_flash_attention_backward
        options = None, None, q.shape[2], k.shape[2], 0.0, self.causal, *_no_draws(q, torch.uint64)
        return tuple(kernel(grad, q, k, v, out, lse, *options, scale=self.scale))


class Cudnn(Dense):
    """It is given no mask, since it would compile anew for each size of block."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        kernel = aten._scaled_dot_product_cudnn_attention
        out, lse, *_ = kernel(q, k, v, None, True, 0.0, self.causal, scale=self.scale)
        return out, lse.view(q.shape[:3])

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Sequence[Tensor]:
        kernel = aten._scaled_dot_product_cudnn_attention_backward
        options = *_no_draws(q), None, None, None, q.shape[2], k.shape[2], 0.0, self.causal
        return tuple(kernel(grad, q, k, v, out, lse[..., None], *options, scale=self.scale))


class Efficient(Dense):
    """It takes no groups of heads, and pads the rows of its bias and of `lse`."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        kernel = aten._scaled_dot_product_efficient_attention
        operands = q, _repeated(k, q), _repeated(v, q), self._aligned_bias(q)
        out, lse, *_ = kernel(*operands, True, 0.0, self.causal, scale=self.scale)
        return out, lse[..., : q.shape[2]]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Sequence[Tensor]:
        kernel = aten._scaled_dot_product_efficient_attention_backward
        operands = grad, q, _repeated(k, q), _repeated(v, q), self._aligned_bias(q), out
        lse = F.pad(lse, (0, -q.shape[2] % _LSE_ALIGNMENT), value=torch.inf).contiguous()
        options = *_no_draws(q), 0.0, [True, True, True, False], self.causal
        dq, dk, dv, _ = kernel(*operands, lse, *options, scale=self.scale)
        return dq, _summed(dk, k), _summed(dv, v)

    def _aligned_bias(self, q: Tensor) -> Tensor | None:
        bias = self._bias(q.dtype)
        if bias is None:
            return None
        *rows, keys = bias.shape
        padded = bias.new_zeros(*rows, keys + -keys % _BIAS_ALIGNMENT)
        return padded[..., :keys].copy_(bias).expand(*q.shape[:3], keys)


class Unfused(Dense):
    """For any dtype and sizes. It holds all its scores, so it is given only blocks."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        weights = self._weights(q, k)
        out = weights @ _repeated(v, q).to(weights.dtype)
        return out, weights.new_zeros(q.shape[:3])  # Backward has no use for `lse`.

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Sequence[Tensor]:
        weights = self._weights(q, k)
        grad, q, keys, values = (_repeated(x, q).to(weights.dtype) for x in (grad, q, k, v))
        scores = (grad @ values.mT).mul_(weights)
        scores.addcmul_(weights, scores.sum(-1, keepdim=True), value=-1).mul_(self.scale)
        return scores @ keys, _summed(scores.mT @ q, k), _summed(weights.mT @ grad, v)

    def _weights(self, q: Tensor, k: Tensor) -> Tensor:
        wide = lse_dtype(q.dtype)
        scores = (q.to(wide) @ _repeated(k, q).to(wide).mT).mul_(self.scale)
        bias = self._bias(wide)
        assert bias is not None
        weights: Tensor = aten._safe_softmax(scores.add_(bias), -1)
        return weights


@dataclass(frozen=True)
class VariableLength(Kernel):
    """Flash attention on `sequences`, whose tokens are all the operands', row after row."""

    sequences: Sequences

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
        operands = *map(_as_tokens, (q, k, v)), *self._arguments()
        out, lse, *_ = torch_compat.varlen_flash(*operands, False, **self._options())
        return _as_rows(out, q), _as_rows(lse.T, q)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor
    ) -> Sequence[Tensor]:
        operands = *map(_as_tokens, (grad, q, k, v, out)), _as_tokens(lse).T.contiguous()
        options = *self._arguments(), *_no_draws(q, torch.uint64)
        grads = torch_compat.varlen_flash_backward(*operands, *options, **self._options())
        return list(map(_as_rows, grads, (q, k, v)))

    def _arguments(self) -> tuple[Any, ...]:
        queries, keys = self.sequences.packings
        # At a length of 1 the kernel takes a path for decoding, with another form of `lse`.
        longest = max(self.sequences.longest, 2)
        return queries.offsets, keys.offsets, longest, longest, 0.0, self.sequences.causal

    def _options(self) -> dict[str, Any]:
        window = self.sequences.window
        return {
            "scale": self.scale,
            "window_size_left": -1 if window is None else window,
            "window_size_right": 0 if self.sequences.causal else -1,
        }


def lse_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def for_blocks(device: torch.device, dtype: torch.dtype, *sizes: int) -> type[Dense]:
    """The kernel that takes a mask, given the sizes of a key's head and of a value's."""
    if device.type == "cpu":
        return CpuFlash if sizes[0] == sizes[1] else Unfused
    return Efficient if _takes(SDPBackend.EFFICIENT_ATTENTION, device, dtype, *sizes) else Unfused


def may_be_unfused(device: torch.device, dtype: torch.dtype, *sizes: int) -> bool:
    """Whether `for_blocks` may give `Unfused`. A plan asks this, and may have no GPU to ask."""
    if device.type == "cpu":
        return sizes[0] != sizes[1]
    return dtype.itemsize > 4 or any(size % 8 for size in sizes)


def for_whole(q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> type[Dense]:
    """The kernel that torch would pick if there were no mask."""
    if q.is_cuda:
        choice = _choice([x.shape for x in (q, k, v)], q.device, q.dtype, causal=causal)
        if choice == SDPBackend.CUDNN_ATTENTION:
            return Cudnn
        if has_flash(q, v):
            return Flash
    return for_blocks(q.device, q.dtype, q.shape[3], v.shape[3])


def has_flash(q: Tensor, v: Tensor) -> bool:
    """Whether a GPU's flash kernel takes these as they are. torch would pad other sizes."""
    if not q.is_cuda or q.shape[3] % 8:
        return False
    return _takes(SDPBackend.FLASH_ATTENTION, q.device, q.dtype, q.shape[3], v.shape[3])


@functools.cache
def _takes(backend: SDPBackend, device: torch.device, dtype: torch.dtype, *sizes: int) -> bool:
    shapes = [(1, 1, 2, size) for size in (sizes[0], *sizes)]
    with sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
        return _choice(shapes, device, dtype, causal=False) == backend


def _choice(
    shapes: Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype, *, causal: bool
) -> SDPBackend:
    """Some kernels take less if they must run backward, so torch is asked as if they must."""
    with torch.inference_mode(False), torch.enable_grad():
        heads = (torch.empty(shape[3], dtype=dtype, device=device) for shape in shapes)
        probes = [x.expand(*shape).requires_grad_() for x, shape in zip(heads, shapes, strict=True)]
        grouped = shapes[0][1] != shapes[1][1]
        return SDPBackend(aten._fused_sdp_choice(*probes, is_causal=causal, enable_gqa=grouped))


def _no_draws(like: Tensor, dtype: torch.dtype = torch.long) -> tuple[Tensor, Tensor]:
    """Stands for the generator's state, which is not read without dropout."""
    return like.new_empty(2, dtype=dtype), like.new_empty((), dtype=dtype)


def _repeated(x: Tensor, query: Tensor) -> Tensor:
    repeats = query.shape[1] // x.shape[1]
    return x if repeats == 1 else x[:, :, None].expand(-1, -1, repeats, -1, -1).flatten(1, 2)


def _summed(grad: Tensor, like: Tensor) -> Tensor:
    """The adjoint of `_repeated`."""
    return grad if grad.shape == like.shape else grad.unflatten(1, (like.shape[1], -1)).sum(2)


def _as_tokens(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)


def _as_rows(x: Tensor, like: Tensor) -> Tensor:
    return torch.unflatten(x, 0, (len(like), -1)).transpose(1, 2)
