"""Records a choice among differentiable functions, to be made each time that the plan runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.plan.ir.aten_ops import dim_order
from fshard.plan.ir.branches import Gate, merge
from fshard.plan.ir.graph import Call, Ref, Value
from fshard.plan.trace import symbolic_shapes
from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.sharding.autograd import batch_first


class Choice:
    """`chosen` will be a Python int, the number of one of `count` branches."""

    def __init__(self, graph: GraphBuilder, chosen: Value, count: int) -> None:
        self._graph, self._chosen, self.count = graph, chosen, count

    def forked(self, x: Tensor) -> Sequence[Tensor]:
        forks: Sequence[Tensor] = _Fork.apply(self, x)
        return forks

    def joined(self, xs: Sequence[Tensor]) -> Tensor:
        """The chosen one of `xs`. What follows is recorded once, so all get the last's strides."""
        order = dim_order([symbolic_shapes.hint(step) for step in xs[-1].stride()])
        merged: Tensor = _Join.apply(self, *(x.permute(order).contiguous() for x in xs))
        return merged.permute(sorted(range(len(order)), key=order.__getitem__))

    def view(self, target: Callable[..., Any], x: Tensor, *others: Tensor) -> Tensor:
        """Records `target(x, chosen, *others)` as a view of `x`."""
        graph = self._graph
        reads = [graph.value(x), self._chosen, *map(graph.value, others)]
        with graph.pause():
            result = graph.fake(x).detach()
        call = Call(list(map(Ref, range(len(reads)))), {}, "{}")
        graph.emit(target, reads, [graph.define(result)], call, base=0)
        return result


class _Fork(torch.autograd.Function):
    """A tensor, once for each branch. Its adjoint is `_Join`."""

    @staticmethod
    def forward(choice: Choice, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(choice.view(Gate(case), x) for case in range(choice.count))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.choice = inputs[0]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[None, Tensor]:
        return None, ctx.choice.joined(cotangents)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], choice: Choice, x: Tensor) -> Any:
        return _Fork.apply(choice, x), (dims[1],) * choice.count


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(choice: Choice, *xs: Tensor) -> Tensor:
        return choice.view(merge, *xs)

    setup_context = staticmethod(_Fork.setup_context)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_Fork.apply(ctx.choice, cotangent)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], choice: Choice, *xs: Tensor) -> Any:
        return choice.joined(batch_first(xs, dims[1:], info.batch_size)), 0
