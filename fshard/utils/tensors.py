"""A tensor's bytes."""

import torch
from torch import Tensor


def as_bytes(x: Tensor) -> Tensor:
    """The bytes of a contiguous tensor. Backends refuse some dtypes, but all carry these."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def raw(x: Tensor) -> memoryview:
    """The bytes of `x` in row-major order, on the host."""
    return as_bytes(x.detach().cpu().resolve_conj().resolve_neg().contiguous()).numpy().data
