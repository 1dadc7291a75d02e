"""What a recording calls in place of torch functions that fake tensors would get wrong."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fshard.plan.ir.graph import Call, Ref
from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.plan.trace.patches import Patch
from fshard.utils import torch_compat


def patches(graph: GraphBuilder) -> list[Patch]:
    owner, name = torch_compat.tensor_check()
    return [
        (Tensor, "tolist", _tolist),
        (torch, "embedding", functools.partial(_dense, torch.embedding, 4)),
        (torch, "embedding_bag", functools.partial(_dense, torch.embedding_bag, 5)),
        (owner, name, functools.partial(_check, graph, getattr(owner, name))),
    ]


def _tolist(x: Tensor, real: Callable[[Tensor], Any] = Tensor.tolist) -> Any:
    """`tolist` reads a closed-over tensor's memory directly, which would freeze its values."""
    return real(x) if torch_compat.layers(x)[-1] is not x else x.detach().tolist()


def _dense(lookup: Callable[..., Any], place: int, *args: Any, **kwargs: Any) -> Any:
    """`lookup`, with a dense gradient whatever its argument `sparse`, at `place`, asks for."""
    kwargs.pop("sparse", None)
    return lookup(*(False if i == place else x for i, x in enumerate(args)), **kwargs)


def _check(
    graph: GraphBuilder, real: Any, error_type: type, holds: Tensor, message: Any = None
) -> None:
    """On fake tensors, torch would take the condition for granted."""
    text = "A check of this call's data failed."
    with graph.pause(), contextlib.suppress(Exception):  # It may be None, or need values.
        text = str(message())
    call = Call((error_type, Ref(0), lambda: text), {}, "_")
    graph.emit(real, [graph.value(torch_compat.layers(holds)[-1])], [], call, impure=True)
