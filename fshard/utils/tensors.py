"""A tensor's bytes, its comparison with another, and the dtype in which ranks sum it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.utils import torch_compat


@contextlib.contextmanager
def untracked() -> Iterator[None]:
    """Within it, results have no history and no tangent, and can be trained on later.

    One made in inference mode could not be, and leaving that mode turns differentiation on.
    """
    with torch.inference_mode(False), torch.no_grad(), torch_compat.forward_grad_enabled(False):
        yield


def meta_like(x: Any) -> Tensor:
    """A tensor without values, of the shape and dtype of `x`."""
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def extent(shape: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements of its storage a tensor spans."""
    if 0 in shape:
        return 0
    return 1 + sum((length - 1) * step for length, step in zip(shape, stride, strict=True))


def as_bytes(x: Tensor) -> Tensor:
    """The bytes of a contiguous tensor. Backends refuse some dtypes, but all carry these."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def raw(x: Tensor) -> memoryview:
    """The bytes of `x` in row-major order, on the host."""
    return as_bytes(x.detach().cpu().resolve_conj().resolve_neg().contiguous()).numpy().data


def differs(a: Tensor, b: Tensor) -> Tensor:
    """`a != b`, except that a NaN equals a NaN."""
    return (a != b) & ((a == a) | (b == b))


_WIDER = {
    torch.bool: torch.int32,
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,  # Sums wrap around alike.
    torch.complex32: torch.complex64,
}


def summable(dtype: torch.dtype) -> torch.dtype:
    """Floats below 32 bits are summed in float32, so they neither overflow nor round at each rank.

    Integers that a backend lacks are summed in a type that all have.
    """
    narrow = dtype.is_floating_point and dtype.itemsize < 4
    return torch.float32 if narrow else _WIDER.get(dtype, dtype)
