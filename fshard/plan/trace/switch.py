"""Records a choice among differentiable functions, to be made each time that the plan runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.plan.ir import Call, Ref, Value
from fshard.plan.ir.branches import Gate, merge
from fshard.plan.trace import symbolic_shapes
from fshard.plan.trace.graph_builder import GraphBuilder


def switch(
    builder: GraphBuilder,
    chosen: Value,
    branches: Sequence[Callable[..., Tensor]],
    *operands: Tensor,
) -> Tensor:
    """`branches[chosen](*operands)`, where `chosen` will be a Python int."""
    choice = _Choice(builder, chosen, len(branches))
    gated = zip(*(_Fork.apply(choice, x) for x in operands), strict=True)
    return choice.joined([branch(*xs) for branch, xs in zip(branches, gated, strict=True)])


class _Choice:
    def __init__(self, builder: GraphBuilder, chosen: Value, count: int) -> None:
        self._builder, self._chosen, self.count = builder, chosen, count

    def joined(self, xs: Sequence[Tensor]) -> Tensor:
        """The chosen one of `xs`. What follows is recorded once, so all get the last's strides."""
        strides = [symbolic_shapes.hint(step) for step in xs[-1].stride()]
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        merged: Tensor = _Join.apply(self, *(x.permute(order).contiguous() for x in xs))
        return merged.permute(sorted(range(len(order)), key=order.__getitem__))

    def view(self, target: Callable[..., Any], x: Tensor, *others: Tensor) -> Tensor:
        """Records `target(x, chosen, *others)` as a view of `x`."""
        builder = self._builder
        reads = [builder.value(x), self._chosen, *map(builder.value, others)]
        with builder.pause():
            result = builder.fake(x).detach()
        call = Call(list(map(Ref, range(len(reads)))), {}, "{}")
        builder.emit(target, reads, [builder.define(result)], call, base=0)
        return result


class _Fork(torch.autograd.Function):
    """A tensor, once for each branch. Its adjoint is `_Join`."""

    @staticmethod
    def forward(choice: _Choice, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(choice.view(Gate(case), x) for case in range(choice.count))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.choice = inputs[0]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[None, Tensor]:
        return None, ctx.choice.joined(cotangents)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], choice: _Choice, x: Tensor) -> Any:
        return _Fork.apply(choice, x), (dims[1],) * choice.count


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(choice: _Choice, *xs: Tensor) -> Tensor:
        return choice.view(merge, *xs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.choice = inputs[0]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_Fork.apply(ctx.choice, cotangent)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], choice: _Choice, *xs: Tensor) -> Any:
        batched = [
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(xs, dims[1:], strict=True)
        ]
        return choice.joined(batched), 0
