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
