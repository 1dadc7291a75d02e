"""Views that depend on how their operand lies in memory.

A real kernel's result can have other strides than its fake one, and an argument can be a conjugate
view, which its fake is not.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir import aten_ops
from fshard.plan.ir.graph import Op
from fshard.utils import USE_LAZY, FshardError

aten = torch.ops.aten

_MAY_COPY: dict[object, Callable[..., Tensor]] = {
    aten.view.default: Tensor.reshape,
    aten._unsafe_view.default: Tensor.reshape,
    aten.view_as_real.default: lambda x: torch.view_as_real(x.resolve_conj()),
}


def tolerant(flow: Flow) -> Callable[[Op], Op]:
    """Lets a view copy if it must, where no write could tell; and checks `as_strided`."""

    def lowered(op: Op) -> Op:
        if op.base != 0 or not op.outs:
            return op
        if op.target in _MAY_COPY and not flow.is_written(op.outs[0], flow.made[op.outs[0]]):
            return op._replace(target=_MAY_COPY[op.target])
        if op.target in (aten.as_strided.default, aten_ops.restride) and not op.reads[0].symbolic:
            return op._replace(target=functools.partial(_checked, op))
        return op

    return lowered


def _checked(op: Op, x: Tensor, *args: Any) -> Any:
    steps = tuple(step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1)
    if x.numel() and steps != op.reads[0].meta[1]:
        raise FshardError(
            f"{op.line}: as_strided was recorded for strides {op.reads[0].stride}, but its operand "
            f"has {x.stride()}. Give it a clone in the contiguous format. {USE_LAZY}"
        )
    assert callable(op.target)
    return op.target(x, *args)
