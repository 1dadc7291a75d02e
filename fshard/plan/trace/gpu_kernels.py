"""Records a GPU's kernels for tensors on the meta device, which stands in for a GPU in a plan.

torch would split these functions into slower operators, that keep more for backward.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fshard.plan.trace.overrides import Overrides

aten = torch.ops.aten
_attention, _rms_norm, _dropout = F.scaled_dot_product_attention, F.rms_norm, F.dropout
_WIDEST_HEAD = 256


def _gpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The first kernel that an H100 accepts, in its order: cuDNN's, flash, memory-efficient."""
    operands, options = (query, key, value), (dropout_p, is_causal)
    if query.is_meta and query.ndim == 4 and query.dtype.itemsize <= 4:
        sizes = key.shape[-1], value.shape[-1]
        narrow = query.dtype.itemsize == 2 and max(sizes) <= _WIDEST_HEAD
        aligned = all(size * query.dtype.itemsize % 16 == 0 for size in sizes)
        # cuDNN drops out in sixteenths.
        if narrow and aligned and key.shape[-2] > 1 and dropout_p * 16 % 1 == 0:
            kernel = aten._scaled_dot_product_cudnn_attention
            return kernel(*operands, _bias(attn_mask, query, key), True, *options, scale=scale)[0]
        if narrow and attn_mask is None and sizes[0] == sizes[1]:
            return aten._scaled_dot_product_flash_attention(*operands, *options, scale=scale)[0]
        if aligned and (not enable_gqa or torch.__version__ >= "2.14"):
            kernel = aten._scaled_dot_product_efficient_attention
            return kernel(*operands, _bias(attn_mask, query, key), True, *options, scale=scale)[0]
    return _attention(*operands, attn_mask, *options, scale=scale, enable_gqa=enable_gqa)


def _bias(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    return None if mask is None else mask.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])


def _gpu_rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Any:
    if input.is_meta and (weight is None or weight.dtype == input.dtype):
        return aten._fused_rms_norm(input, normalized_shape, weight, eps)[0]
    return _rms_norm(input, normalized_shape, weight, eps)


def _gpu_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    if input.is_meta and training and not inplace and 0 < p < 1:
        return aten.native_dropout(input, p, True)[0]
    return _dropout(input, p, training, inplace)


OVERRIDES: Overrides = {
    _attention: _gpu_attention,
    _rms_norm: _gpu_rms_norm,
    _dropout: _gpu_dropout,
}
