"""Results that depend on a tensor which requires a gradient, but have no graph back to it.

The outermost `grad` builds no second-order graph, so what its function closes over is a constant.
If that requires a gradient, a later backward pass through the results would silently leave out
their share of it. So the results are joined to it by a node that raises if backward ever runs it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fshard.sharding import pytree
from fshard.sharding.sharded import is_differentiable, local_tensor, with_local
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError


class _Severed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, xs: Sequence[Tensor], *leaves: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.detach() for x in xs)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise FshardError(
            "This differentiates a result of fshard.grad with respect to a tensor that its "
            "function closed over or took in another argument, and that graph was not kept. Take "
            "the outer gradient with fshard.grad too, or use torch.func.grad inside. If the tensor "
            "is a constant, detach it."
        )


def severed(tree: pytree.Tree, leaves: Sequence[Tensor]) -> pytree.Tree:
    """`tree`, whose floating tensors depend on `leaves` in a way that cannot be differentiated."""

    def join(found: list[Any]) -> Iterable[Any]:
        return map(with_local, found, _Severed.apply(list(map(local_tensor, found)), *leaves))

    return pytree.replace(tree, is_differentiable, join) if leaves else tree


def is_only_severed(x: Tensor) -> bool:
    """Whether `x` requires a gradient, but no backward pass could get one from it."""
    nodes = graph_nodes([x.grad_fn], ends=lambda node: node.name() == "_SeveredBackward")
    return x.grad_fn is not None and not leaves_among(nodes)


def leaves_among(nodes: Iterable[Any]) -> list[Tensor]:
    """The tensors whose gradients these autograd nodes store."""
    return [node.variable for node in nodes if type(node) is torch_compat.AccumulateGrad]


def graph_nodes(
    start: Iterable[Any], stop: Iterable[Any] = (), ends: Callable[[Any], bool] | None = None
) -> Iterator[Any]:
    """The autograd nodes that can be reached from those in `start`, without passing one that is
    in `stop` or that `ends` accepts."""
    seen, stack = {None, *stop}, list(start)
    while stack:
        node = stack.pop()
        if node not in seen and not (ends and ends(node)):
            seen.add(node)
            yield node
            stack += [following for following, _ in node.next_functions]
