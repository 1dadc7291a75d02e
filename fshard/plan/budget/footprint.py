"""The bytes that a program needs at each operation, with room for what kernels allocate."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from fshard.plan.analysis import cost_model
from fshard.plan.analysis.memory import usage
from fshard.plan.ir.aten_ops import is_rearrangement
from fshard.plan.ir.graph import FREE, Op, Program, Value
from fshard.plan.passes import loss_kernels
from fshard.plan.passes.insert_frees import insert_frees

_SCALARS = 1024
"""Python numbers that kernels wrap, and the like."""


def footprint(program: Program) -> NDArray[np.int64]:
    """For a program that has no frees yet. An operation with bodies counts at their peak."""
    freed, needs = insert_frees(program), list[int]()
    rows = usage(freed)
    for op in (op for op in freed.ops if op.target is not FREE):
        steps = Program((), (op,)).unrolled() if op.bodies else (op,)
        most = max(sum(next(rows)) + workspace(x) for x in steps if x.target is not FREE)
        if op.reads is program.ops[len(needs)].reads:  # Else it came with the frees.
            needs.append(most + _SCALARS)
    return np.array(needs, dtype=np.int64)


def own_peak(body: Program) -> int:
    """The most that a program with frees needs, beyond its arguments."""
    steps = (op for op in body.ops if op.target is not FREE)
    pairs = zip(usage(body), steps, strict=True)
    return max(sum(held) - held.arguments + workspace(op) for held, op in pairs)


# A guess, on the high side, at what a kernel allocates besides its results.


_TILE = 256 * 512
"""The most scores that a thread of the CPU's attention works on."""
_PRODUCTS = ("mm.", "addmm.", "addmm_.", "bmm.")
_FRUGAL = ("cat.", "stack.", "embedding.", "nll_loss", "new_", "empty_like.", "blank", "widened")
_FRUGAL_IF_PLAIN = ("_log_softmax", "_softmax", "sum.", "mean.")
"""These copy only an operand that is strided, or that the CPU must widen."""


def workspace(op: Op) -> int:
    tensors = [v for v in op.reads if v.shape]
    if op.call is None or op.base is not None or not tensors or is_rearrangement(op):
        return 0
    name, on_cpu = getattr(op.target, "__name__", ""), tensors[0].device == torch.device("cpu")
    result = (*op.outs, *op.written, *tensors)[0]
    if name.startswith(_FRUGAL):
        return 0
    if op.target is loss_kernels.cross_entropy_:
        return 64 * result.shape[0]  # A few numbers for each row.
    if op.aten and torch.Tag.pointwise in op.aten.tags:  # The CPU converts operands beforehand.
        dtype = max((v.dtype for v in (*tensors, result) if v.dtype), key=lambda x: x.itemsize)
        converted = (v for v in (*tensors, *op.written) if on_cpu and v.dtype != dtype)
        return sum(math.prod(v.shape) for v in converted) * dtype.itemsize
    if name.startswith(_PRODUCTS):
        strided = [v for v in tensors if 1 not in v.stride[-2:] or 0 in v.stride[-2:]]
        return _copies(strided) + 2 * result.nbytes * (on_cpu and _is_narrow(result))
    if name.startswith(_FRUGAL_IF_PLAIN):
        narrow = [v for v in tensors if on_cpu and _is_narrow(v)]
        return _copies([v for v in tensors if v.stride[-1] != 1]) + 2 * _copies(narrow)
    read = _copies([v for place, v in enumerate(op.reads) if place not in op.writes])
    if name.startswith("_scaled_dot_product") and on_cpu:
        query, key = tensors[name.count("backward") :][:2]
        return read + 16 * min(query.shape[-2] * key.shape[-2], _TILE) * torch.get_num_threads()
    if name.startswith("convolution"):  # Copies in the library's layout, or unfolded patches.
        image, weight = tensors[name.count("backward") :][:2]
        patches = image.nbytes * math.prod(weight.shape[2:]) * on_cpu
        return read + sum(v.nbytes for v in op.outs) + patches
    return min(read, cost_model.work(op).nbytes)


def _copies(values: Sequence[Value]) -> int:
    return sum(math.prod(v.shape) * v.dtype.itemsize for v in values if v.dtype)


def _is_narrow(value: Value) -> bool:
    return value.dtype is not None and value.dtype.itemsize < 4
