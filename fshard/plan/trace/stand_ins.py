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
from fshard.plan.trace.patches import Patch
from fshard.utils import dispatch, torch_compat

_FROM_DATA = ("tensor", "as_tensor", "asarray")


def patches(graph: GraphBuilder) -> list[Patch]:
    owner, name = torch_compat.tensor_check()
    return [
        (Tensor, "tolist", _tolist),
        (Tensor, "numpy", _numpy),
        *((torch, name, _stacking(getattr(torch, name), 0)) for name in _FROM_DATA),
        (Tensor, "new_tensor", _stacking(Tensor.new_tensor, 1)),
        (torch, "embedding", functools.partial(_dense, torch.embedding, 4)),
        (torch, "embedding_bag", functools.partial(_dense, torch.embedding_bag, 5)),
        (F, "cross_entropy", functools.partial(_by_rows, F.cross_entropy)),
        (owner, name, functools.partial(_check, graph, getattr(owner, name))),
    ]


def _tolist(x: Tensor, real: Callable[[Tensor], Any] = Tensor.tolist) -> Any:
    """`tolist` reads a closed-over tensor's memory directly, which would freeze its values."""
    return real(x) if torch_compat.layers(x)[-1] is not x else x.detach().tolist()


def _numpy(x: Tensor, *, force: bool = False) -> NoReturn:
    """A closed-over tensor must refuse this as a fake one does."""
    raise RuntimeError(".numpy() is not supported while jit records.")


def _stacking(make: Callable[..., Tensor], place: int) -> Callable[..., Tensor]:
    """`make` reads the tensors in a list at `place` directly, which would freeze their values."""

    def stand_in(*args: Any, **kwargs: Any) -> Tensor:
        data = args[place] if len(args) > place else None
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


def _by_rows(real: Any, input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`cross_entropy` of `logits.transpose(1, 2)` as one of rows, which can be chunked."""
    plain = isinstance(input, Tensor) and isinstance(target, Tensor) and not args
    if not (plain and (input.ndim, target.ndim) == (3, 2) and _is_transposed(input, target)):
        return real(input, target, *args, **kwargs)
    loss = real(input.mT.flatten(0, 1), target.flatten(), **kwargs)
    return loss.view(target.shape) if loss.ndim else loss


def _is_transposed(logits: Tensor, labels: Tensor) -> bool:
    alike = logits.shape[0] == labels.shape[0] and logits.shape[2] == labels.shape[1]
    return bool(torch_compat.statically_true(logits.stride(1) == 1) and alike)


def _check(
    graph: GraphBuilder, real: Any, error_type: type, holds: Tensor, message: Any = None
) -> None:
    """On fake tensors, torch would take the condition for granted."""
    text = "A check of this call's data failed."
    with graph.pause(), contextlib.suppress(Exception):  # It may be None, or need values.
        text = str(message())
    call = Call((error_type, Ref(0), lambda: text), {}, "_")
    graph.emit(real, [graph.value(torch_compat.layers(holds)[-1])], [], call, impure=True)
