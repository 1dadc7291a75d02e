"""The rule that what is computed from gathered weights alone is computed again, and not saved.

Autograd saves the operands of a product. If the weight was first cast, masked or decoded, it saves
that result, which is as large as the full weight. Every rank would end forward with the whole
model, however well the weights themselves are sharded.

So such a result counts as a weight too. It is made where it is used, and is dropped after that.
Backward gathers what it came from, in the stored encoding, and makes it again:

    x @ (codes * scales).T      forward:  gather(codes, scales) mul mm
                                backward: gather(codes, scales) mul mm

The catch is that not everything should be done twice. These results are saved, like activations:

- a draw, which would come out differently;
- a costly one, such as an inverse or a large product;
- a reduction, since saving it takes less than gathering its operand again;
- the end of a long chain, or a mix of many weights.

A saved result or a constant may still be an operand, as the norm is in `w / w.norm()`.

Under `jit`, the answer decides which gathers backward starts, so all ranks must get the same one.
It therefore goes by the kind of operator, and never by a size that could follow the batch, as that
of `positions[:length]` does. `plan/passes/weights.py` and `lazy/weight.py` apply it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fshard.utils import dispatch

MOST_STEPS = 32
"""Of operators that make one value again. Views do not count."""
MOST_WEIGHTS = 12
"""Of gathered weights behind one value. They are all in memory together."""

_THIN = 128
"""A product over so few terms, as of two low-rank factors, takes no longer than writing it."""

_COPIES = {"_to_copy", "clone", "cat", "stack", "repeat", "flip", "roll", "constant_pad_nd"}
_COPIES |= {"slice_scatter", "select_scatter", "tril", "triu"}
_UNTAGGED_ELEMENTWISE = {"floor_divide", "__lshift__", "__rshift__"}
_LOOKUPS = {"index", "index_select", "gather", "take", "embedding"}
_PRODUCTS = {"mm", "bmm", "addmm"}


def is_cheap(
    op: Any, operands: Sequence[Any], weights: Sequence[bool], result_bytes: Callable[[], int]
) -> bool:
    """Whether to repeat `op`, which has one result. `weights` marks its operands that are such."""
    if dispatch.is_random(op):
        return False
    if op.namespace != "aten":  # A library's operator is taken for a decoder if it expands.
        return result_bytes() >= 2 * max(int(x.nbytes) for x in operands)
    name = _name(op)
    if name in _PRODUCTS:
        return all(weights) and operands[-1].shape[-2] <= _THIN
    if name in _LOOKUPS:  # In a codebook, by indices that are weights. A mask picks too little.
        return all(weights[1:]) and all(x.dtype.itemsize > 1 for x in operands[1:])
    return torch.Tag.pointwise in op.tags or name in _COPIES or name in _UNTAGGED_ELEMENTWISE


@functools.cache
def _name(op: Any) -> str:
    return str(op.__name__.partition(".")[0])
