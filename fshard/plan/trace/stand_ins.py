"""What a recording calls in place of torch functions that fake tensors would get wrong, or that
the passes know in another form."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from fshard.plan.ir.graph import Call, Ref
from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.plan.trace.overrides import Overrides, Patch
from fshard.plan.trace.refusals import NeedsValuesError
from fshard.utils import dispatch, torch_compat
from fshard.utils.errors import user_frame


def overrides() -> Overrides:
    def around(stand_in: Callable[..., Any], *functions: Any) -> Overrides:
        return {f: functools.partial(stand_in, f) for f in functions}

    conversions = Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__complex__
    return {
        Tensor.tolist: _tolist,
        Tensor.__deepcopy__: _deepcopy,
        **dict.fromkeys((Tensor.numpy, Tensor.__array__), _needs_values),
        **around(_converted, *conversions),
        **{f: _stacking(f, 0) for f in (torch.tensor, torch.as_tensor, torch.asarray)},
        Tensor.new_tensor: _stacking(Tensor.new_tensor, 1),
        F.embedding: functools.partial(_dense, F.embedding, 6),
        F.embedding_bag: functools.partial(_dense, F.embedding_bag, 7),
        torch.embedding: functools.partial(_dense, torch.embedding, 4),
        torch.embedding_bag: functools.partial(_dense, torch.embedding_bag, 5),
        F.cross_entropy: functools.partial(_long_labels, _by_rows),
        **around(_long_labels, F.nll_loss),
        F.one_hot: _one_hot,
        torch_compat.is_all_true: _validated,
        **around(_pooled, F.max_pool1d, torch.max_pool1d),
        **around(_without_cudnn, torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
        torch_compat.flatten_rnn_weights: lambda *_: None,
    }


def _tolist(x: Tensor) -> Any:
    """`tolist` reads a closed-over tensor's memory directly, which would freeze its values."""
    return x.tolist() if torch_compat.layers(x)[-1] is not x else x.detach().tolist()


def _needs_values(*_: Any, **__: Any) -> NoReturn:
    """A closed-over tensor must refuse this as a fake one does."""
    raise NeedsValuesError


def _converted(real: Callable[[Tensor], Any], x: Tensor) -> Any:
    """`torch.Tensor([x])` converts `x` with the dispatcher off, which would freeze its value."""
    number = real(x)
    is_fake = type(torch_compat.layers(x)[-1]) is torch_compat.FakeTensor
    return number if is_fake else _needs_values()


def _deepcopy(x: Tensor, _: object) -> Tensor:
    """torch's copies the storage, which no operator does."""
    return x.detach().clone().requires_grad_(x.requires_grad)


def _stacking(make: Callable[..., Tensor], place: int) -> Callable[..., Tensor]:
    """`make` reads the tensors in a list at `place` directly, which would freeze their values."""

    def stand_in(*args: Any, **kwargs: Any) -> Tensor:
        args += tuple(kwargs.pop(name) for name in ("data", "obj") if name in kwargs)
        data = args[place]
        if not isinstance(data, list | tuple) or not dispatch.tensors_in(data):
            return make(*args, **kwargs)

        def zeros(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return list(map(zeros, x))
            with torch_compat.no_dispatch_modes():
                return torch.zeros((), dtype=x.dtype, device="cpu") if torch.is_tensor(x) else x

        like = make(*args[:place], zeros(data), *args[place + 1 :], **kwargs)

        def stacked(x: Any) -> Tensor:
            if isinstance(x, list | tuple):
                return torch.stack(list(map(stacked, x)))
            return (
                x.detach().reshape(()).to(like) if isinstance(x, Tensor) else like.new_full((), x)
            )

        return stacked(data).detach().requires_grad_(like.requires_grad)

    return stand_in


def _dense(lookup: Callable[..., Any], place: int, *args: Any, **kwargs: Any) -> Any:
    """`lookup`, with a dense gradient whatever its argument `sparse`, at `place`, asks for."""
    kwargs.pop("sparse", None)
    return lookup(*(False if i == place else x for i, x in enumerate(args)), **kwargs)


def _by_rows(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`cross_entropy` of `logits.transpose(1, 2)` as one of rows, which can be chunked."""
    plain = isinstance(input, Tensor) and isinstance(target, Tensor)
    if not (plain and (input.ndim, target.ndim) == (3, 2) and _is_transposed(input, target)):
        return F.cross_entropy(input, target, *args, **kwargs)
    loss = F.cross_entropy(input.mT.flatten(0, 1), target.flatten(), *args, **kwargs)
    return loss.view(target.shape) if loss.ndim else loss


def _long_labels(
    loss: Callable[..., Any], input: Any, target: Any, *args: Any, **kwargs: Any
) -> Any:
    """The real kernel takes labels in bytes too, and the fake one does not."""
    is_bytes = isinstance(target, Tensor) and target.dtype == torch.uint8
    return loss(input, target.long() if is_bytes else target, *args, **kwargs)


def _is_transposed(logits: Tensor, labels: Tensor) -> bool:
    alike = logits.shape[0] == labels.shape[0] and logits.shape[2] == labels.shape[1]
    return bool(torch_compat.statically_true(logits.stride(1) == 1) and alike)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """torch reads real labels to check their range, and skips the check for fake ones."""
    if num_classes == -1 or tensor.dtype != torch.long:
        return F.one_hot(tensor, num_classes)
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter(-1, tensor[..., None], 1)


def _validated(valid: Tensor) -> bool:
    """`torch.distributions` branches on this to raise. The plan raises instead, on every call."""
    message = f"{user_frame()}: a distribution got a parameter or a value that it does not allow."
    getattr(torch, torch_compat.tensor_check_function.__name__)(ValueError, valid, lambda: message)
    return True


def _pooled(pool: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Without a gradient, the CPU has a kernel of its own, which torch hides from any mode."""
    y = pool(*args, **kwargs)
    return y.contiguous() if y.is_cpu and not y.requires_grad else y


def _without_cudnn(recurrent: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch's path to cuDNN compares the weights' addresses, and moves them into one buffer."""
    enabled = torch.backends.cudnn.enabled
    try:
        torch_compat.set_cudnn_enabled(False)
        return recurrent(*args, **kwargs)
    finally:
        torch_compat.set_cudnn_enabled(enabled)


def checks_of_data(graph: GraphBuilder) -> Patch:
    """On fake tensors, torch would take a tensor of conditions for granted. No mode sees that."""
    real = torch_compat.tensor_check_function

    def check(error_type: type, holds: Tensor, message: Any = None) -> None:
        text = "A check of this call's data failed."
        # The message may be None, or need values.
        with graph.pause(), torch_compat.no_torch_function_modes(), contextlib.suppress(Exception):
            text = str(message())
        call = Call((error_type, Ref(0), lambda: text), {}, "_")
        graph.emit(real, [graph.value(torch_compat.layers(holds)[-1])], [], call, impure=True)

    return torch, real.__name__, check


# Records a GPU's kernels for tensors on the meta device, which stands in for a GPU in a plan.
#
# torch would split these functions into slower operators, that keep more for backward.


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


GPU_KERNELS: Overrides = {
    _attention: _gpu_attention,
    _rms_norm: _gpu_rms_norm,
    _dropout: _gpu_dropout,
}
