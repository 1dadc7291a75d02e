"""The bytes that a program needs at each operation, with room for what kernels allocate."""

import functools
import math
from collections.abc import Iterator, Sequence

import torch

from fshard.plan.analysis import cost_model
from fshard.plan.analysis.memory import usage
from fshard.plan.ir.aten_ops import is_rearrangement
from fshard.plan.ir.graph import FREE, Op, Program, Value

aten = torch.ops.aten


def peaks(program: Program) -> Iterator[tuple[Op, int]]:
    """Each operation but frees, with what it needs. A body is gone through only once."""
    peak_of = functools.cache(own_peak)
    steps = (op for op in program.ops if op.target is not FREE)
    for op, held in zip(steps, usage(program, expanded=False), strict=True):
        yield op, sum(held) + (max(map(peak_of, op.bodies)) if op.bodies else workspace(op))


def room(program: Program, spare: float) -> list[float]:
    """How many more bytes each operation may take, if the peak may rise by `spare`.

    For a program with frees, which get no room.
    """
    needs = [most for _, most in peaks(program)]
    limit, each = max(needs) + spare, iter(needs)
    return [0 if op.target is FREE else limit - next(each) for op in program.ops]


def own_peak(body: Program) -> int:
    """The most that a program with frees needs, beyond its arguments."""
    return max(most for _, most in peaks(body)) - next(usage(body)).arguments


_TILE = 256 * 512
"""The most scores that a thread of the CPU's attention works on."""
_PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm}
_FRUGAL = {aten.cat, aten.stack, aten.embedding, aten.empty_like}
_FRUGAL |= {aten.new_empty, aten.new_empty_strided, aten.new_full, aten.new_ones, aten.new_zeros}
_FRUGAL |= {aten.nll_loss_forward, aten.nll_loss2d_forward}
_FRUGAL |= {aten.nll_loss_backward, aten.nll_loss2d_backward}
_FRUGAL_IF_PLAIN = {aten.sum, aten.mean, aten._softmax, aten._log_softmax}
_FRUGAL_IF_PLAIN |= {aten._softmax_backward_data, aten._log_softmax_backward_data}
"""These copy only an operand that is strided, or that the CPU must widen."""
_CPU_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu: 0,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: 1,
}
_CONVOLUTIONS = {aten.convolution: 0, aten.convolution_backward: 1}
"""These two give the place of the query or the image among the operands."""


def workspace(op: Op) -> int:
    """A guess, on the high side, at what a kernel allocates besides its results.

    A kernel of our own can say, with `cost_model.with_workspace`.
    """
    if stated := getattr(op.target, "workspace", None):
        return int(stated(op))
    tensors = [v for v in op.reads if v.shape]
    if op.call is None or op.base is not None or not tensors or is_rearrangement(op):
        return 0
    kernel, on_cpu = op.aten and op.aten.overloadpacket, tensors[0].device == torch.device("cpu")
    result = (*op.outs, *op.written, *tensors)[0]
    if kernel in _FRUGAL:
        return 0
    if op.aten and torch.Tag.pointwise in op.aten.tags:  # The CPU converts operands beforehand.
        dtype = max((v.dtype for v in (*tensors, result) if v.dtype), key=lambda x: x.itemsize)
        converted = (v for v in (*tensors, *op.written) if on_cpu and v.dtype != dtype)
        return sum(math.prod(v.shape) for v in converted) * dtype.itemsize
    if kernel in _PRODUCTS:
        strided = [v for v in tensors if 1 not in v.stride[-2:] or 0 in v.stride[-2:]]
        wide_result = 2 * result.nbytes if on_cpu and _is_narrow(result) else 0
        return _copies(strided) + wide_result
    if kernel in _FRUGAL_IF_PLAIN:
        narrow = [v for v in tensors if on_cpu and _is_narrow(v)]
        return _copies([v for v in tensors if v.stride[-1] != 1]) + 2 * _copies(narrow)
    read = _copies([v for place, v in enumerate(op.reads) if place not in op.writes])
    if kernel in _CPU_ATTENTION:
        query, key = tensors[_CPU_ATTENTION[kernel] :][:2]
        return read + 16 * min(query.shape[-2] * key.shape[-2], _TILE) * torch.get_num_threads()
    if kernel in _CONVOLUTIONS:  # Copies in the library's layout, or unfolded patches.
        image, weight = tensors[_CONVOLUTIONS[kernel] :][:2]
        patches = image.nbytes * math.prod(weight.shape[2:]) if on_cpu else 0
        return read + sum(v.nbytes for v in op.outs) + patches
    return min(read, cost_model.work(op).nbytes)


def _copies(values: Sequence[Value]) -> int:
    return sum(math.prod(v.shape) * v.dtype.itemsize for v in values if v.dtype)


def _is_narrow(value: Value) -> bool:
    return value.dtype is not None and value.dtype.itemsize < 4
