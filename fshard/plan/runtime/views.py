"""Keeps each tensor in memory as it was recorded, which a kernel may rely on.

A recording leaves out the `contiguous` before attention if the fake operand already is. Yet a real
kernel's result can have other strides than its fake one, and an argument can be a conjugate view,
which its fake is not.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Op, Value
from fshard.plan.ir.strides import dim_order, is_dense, is_permuted
from fshard.utils import torch_compat

aten = torch.ops.aten

_MAY_COPY: dict[object, Callable[..., Tensor]] = {
    aten.view.default: Tensor.reshape,
    aten._unsafe_view.default: Tensor.reshape,
    aten.view_as_real.default: lambda x: torch.view_as_real(x.resolve_conj()),
}


def tolerant(flow: Flow) -> Callable[[Op], Op]:
    """Lets a view copy if it must, where no write could tell."""

    def lowered(op: Op) -> Op:
        if op.target in _MAY_COPY and not flow.is_written(op.outs[0], flow.made[op.outs[0]]):
            return op._replace(target=_MAY_COPY[op.target])
        return op

    return lowered


def in_doubt(op: Op, *, compiled: bool) -> list[Value]:
    """The results of `op` whose strides only a fake kernel vouches for.

    A compiler gives results the strides of its own fakes, which differ from the recording's only
    for permuted operands.
    """
    if not isinstance(op.target, torch_compat.OpOverload) or op.base is not None:
        return []
    if compiled and not any(is_permuted(v.shape, v.stride) for v in op.reads):
        return []
    if _is_plainly_contiguous(op):
        return []
    return [v for v in op.outs if len(v.shape) > bool(op.aten) and 0 not in v.shape]


def _is_plainly_contiguous(op: Op) -> bool:
    """Most of a step needs no check: a product, or elementwise work on contiguous operands."""
    if op.target is aten.mm.default:
        values = op.outs
    elif op.aten and (torch.Tag.pointwise in op.aten.tags or op.target is aten._to_copy.default):
        values = (*op.reads, *op.outs)
    else:
        return False
    return all(is_dense(v.shape, v.stride, range(len(v.shape))) for v in values)


def restrided(x: Any, shape: tuple[int, ...], stride: tuple[int, ...]) -> Any:
    """`x`, or a copy, laid out as a tensor of that `shape` and `stride`. Its sizes may differ."""
    if not isinstance(x, Tensor) or x.ndim != len(shape):
        return x
    if is_dense(shape, stride, order := dim_order(stride)):
        if (y := x.permute(order)).is_contiguous():
            return x
        return y.contiguous().permute([order.index(dim) for dim in range(len(order))])
    if x.shape != shape or x.stride() == stride or 0 in stride:
        return x
    return x.new_empty_strided(shape, stride).copy_(x)
