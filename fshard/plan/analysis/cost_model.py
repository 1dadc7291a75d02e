"""The arithmetic and memory traffic of an operation, and the bytes that a collective sends."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from fshard.core.comm_op import CommOp
from fshard.core.layout import Layout, overlap
from fshard.distributed import transport
from fshard.distributed.transport import activations
from fshard.plan.attention.operators import RangedAttention
from fshard.plan.ir.aten_ops import is_rearrangement
from fshard.plan.ir.graph import Op, Start, Value, Wait
from fshard.utils import torch_compat

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "matmul": 0, "_grouped_mm": 0}
_PRODUCTS |= {"addmm": 1, "addmm_": 1, "baddbmm": 1, "addmv": 1}
"""Which of its reads is each product's left factor."""


_LOOKUPS = ("embedding.", "index.", "index_select.", "gather.", "nll_loss", "new_", "_like.")
"""Parts of the names of operators that read no more of an operand than they give."""


class KernelCost(NamedTuple):
    """What one operation asks of a GPU."""

    flops: int = 0
    """Without the scores that attention skips."""
    nbytes: int = 0
    """Read from and written to the device's memory."""
    half: bool = False
    """Whether it computes in 16 bits."""
    attention: bool = False
    strided: bool = False
    """Whether it is elementwise on tensors that differ in layout, and so is not vectorized."""


def with_workspace(nbytes: Callable[[Op], int]) -> Callable[[Kernel], Kernel]:
    """Has a kernel of our own tell a memory budget what it allocates besides its results."""
    return _stating("workspace", nbytes)


def with_traffic(nbytes: Callable[[Op], int]) -> Callable[[Kernel], Kernel]:
    """Has a kernel of our own say how many bytes it moves, if it touches only part of a tensor."""
    return _stating("traffic", nbytes)


def _stating(name: str, nbytes: Callable[[Op], int]) -> Callable[[Kernel], Kernel]:
    def stating(kernel: Kernel) -> Kernel:
        vars(kernel)[name] = nbytes
        return kernel

    return stating


def work(op: Op) -> KernelCost:
    if isinstance(op.target, Start):  # Packing a bucket, or unpacking it.
        return KernelCost(nbytes=2 * transport.scratch_bytes(op.comm, op.reads), strided=True)
    waits = isinstance(op.target, Wait) or op.target is activations.wait
    if waits or op.base is not None or not (op.outs or op.writes):
        return KernelCost()
    if stated := getattr(op.target, "traffic", None):
        return KernelCost(nbytes=stated(op))
    name = op.aten.__name__ if op.aten else ""
    given, read = sum(v.nbytes for v in (*op.outs, *op.written)), sum(v.nbytes for v in op.reads)
    read = min(read, given) if any(part in name for part in _LOOKUPS) else read
    count, attention = flops(op), _is_attention(op)
    dtype = op.reads[_PRODUCTS.get(name.partition(".")[0], 0)].dtype if count else None
    half = dtype is not None and dtype.itemsize == 2
    if attention:
        count = int(count * _share_of_scores(op))
    return KernelCost(count, read + given, half, attention, _is_strided(op))


def _is_strided(op: Op) -> bool:
    elementwise = is_rearrangement(op) or bool(op.aten and torch.Tag.pointwise in op.aten.tags)
    return elementwise and len({v.meta[:2] for v in (*op.reads, *op.outs) if v.shape}) > 1


def _is_attention(op: Op) -> bool:
    is_torchs = op.aten is not None and op.aten.__name__.startswith("_scaled_dot_product")
    return is_torchs or isinstance(op.target, RangedAttention)


def _share_of_scores(op: Op) -> float:
    """How much of its matrix of scores attention computes."""
    if isinstance(op.target, RangedAttention):
        return op.target.share
    assert op.call is not None
    names = (name for name, _ in torch_compat.parameters(op.aten))
    given = dict(zip(names, op.call.args, strict=False), **op.call.kwargs)
    return 0.5 if given.get("is_causal") else 1


def flops(op: Op) -> int:
    """The floating-point operations of a matrix product, attention or convolution; else 0.

    Attention is counted in full, even if it is causal or masked.
    """
    if not op.aten and not _is_attention(op):
        return 0
    name = getattr(op.target, "__name__", "").partition(".")[0]
    if name in _PRODUCTS:
        left, right, *_ = op.reads[_PRODUCTS[name] :]
        return 2 * math.prod(left.shape) * (right.shape[-1] if len(right.shape) > 1 else 1)
    backward = name.endswith("_backward")
    if _is_attention(op):
        query, key, value = (x.shape for x in op.reads[backward : backward + 3])
        scores = 2 * math.prod(query[:-1]) * key[-2]
        # Backward computes the scores again, then two gradients for each of the two products.
        return scores * (3 * query[-1] + 2 * value[-1] if backward else query[-1] + value[-1])
    if name in ("convolution", "convolution_backward") and op.call is not None:
        x, weight = op.reads[backward : backward + 2]
        y = op.reads[0] if backward else op.outs[0]
        transposed = op.call.args[6 + backward]
        once = 2 * math.prod((x if transposed else y).shape) * math.prod(weight.shape[1:])
        return once * sum(op.call.args[-1][:2]) if backward else once
    return 0


def sent_bytes(comm: CommOp, operands: Sequence[Value]) -> int:
    """What this rank sends, without padding. An all-reduce is taken to be a ring."""
    ranks, count = comm.mesh.size, sum(math.prod(x.shape) for x in operands)
    itemsize = transport.sent_dtype(comm, operands).itemsize
    if comm.kind == "all_reduce":
        return 2 * (ranks - 1) * count * itemsize // ranks
    if comm.kind == "all_gather":
        count *= ranks - 1
    elif comm.kind == "reduce_scatter":
        pairs = zip(comm.layouts, operands, strict=True)
        count -= sum(math.prod(at.local_shape(x.shape)) for at, x in pairs)
    elif comm.kind == "all_to_all":
        count -= count // ranks
    elif comm.is_ragged:  # As if the rows were spread evenly.
        count = math.prod(operands[0].shape) * (ranks - 1) // ranks
    elif comm.kind == "reshard":
        count = sum(map(_resharded, comm.layouts, comm.targets, operands))
    elif comm.kind == "ppermute":
        count *= any(source == comm.mesh.rank != to for source, to in comm.pairs)
    return count * itemsize


def _resharded(source: Layout, target: Layout, shard: Value) -> int:
    """How many elements of this rank's shard the others are sent."""
    full, own = source.global_shape(shard.shape), source.mesh.world.rank
    parts = (overlap(full, source, own, target, r) for r in source.shards.members if r != own)
    lengths = ((len(range(n)[cut]) for n, cut in zip(shard.shape, at, strict=True)) for at in parts)
    return sum(map(math.prod, lengths))
