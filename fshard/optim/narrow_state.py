"""Moments that are stored in another dtype than their parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.optim.kernels import opaque
from fshard.utils.errors import FshardError

_GOLDEN_RATIO = (1 + 5**0.5) / 2
_DROPPED = 2**16
"""How many values of float32 lie from one bfloat16 to the next."""
_PIECE = 2**22
"""How many elements are widened at a time, which bounds the scratch memory."""


def check_state_dtype(dtype: object) -> None:
    if dtype not in (None, torch.bfloat16, torch.float32):
        raise FshardError(
            f"state_dtype is {dtype!r}. Pass torch.bfloat16 or torch.float32, or None for each "
            "parameter's own. Squared gradients underflow in float16."
        )


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rounded(x: Tensor, dtype: torch.dtype, number: Tensor) -> Tensor:
    """`x` in `dtype`, for the step with that number. Over many steps the rounding has no bias.

    Rounded to the nearest bfloat16, an average that moves by a thousandth would never move. So it
    is dithered, by one amount for all elements, which makes it the same however they are sharded.
    """
    if dtype != torch.bfloat16:
        return x.to(dtype)
    x = x.float()
    dither = (number * _GOLDEN_RATIO % 1 * _DROPPED).to(x.device, torch.int32)
    exact = x.detach()
    cut = ((exact.view(torch.int32) + dither) & -_DROPPED).view(torch.float32)
    # Adding the difference keeps the derivative, and a NaN whose bits the dither carried away.
    return (x + (cut - exact).nan_to_num(0)).to(dtype)


def wide_formula(formula: Callable[..., Any]) -> Callable[..., Any]:
    """An elementwise optimizer's formula, computed in float32 or wider."""

    def wide(p: Tensor, g: Tensor, moments: Sequence[Tensor], rate: Any, number: Tensor) -> Any:
        p = widened(p)
        p, *new = formula(p, g.to(p.dtype), [x.to(p.dtype) for x in moments], rate, number)
        return [p, *(rounded(x, old.dtype, number) for x, old in zip(new, moments, strict=True))]

    return wide


def wide_kernel(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The same for its kernel. It is one opaque step, so that a plan can move it into backward."""

    def update(rate: Any, number: Tensor, *columns: Sequence[Tensor]) -> None:
        pieces = ([piece for x in xs for piece in x.view(-1).split(_PIECE)] for xs in columns)
        for g, p, *moments in zip(*pieces, strict=True):
            param = widened(p)
            copies = [x.to(param.dtype) for x in moments]
            kernel(param, g.to(param.dtype), copies, rate, number)
            if param.dtype != p.dtype:
                p.copy_(param)
            for x, copy in zip(moments, copies, strict=True):
                if copy.dtype != x.dtype:
                    x.copy_(rounded(copy, x.dtype, number))

    return opaque(update)
