"""Elementwise work whose bits do not depend on where in a tensor an element lies.

A kernel takes most elements a vector at a time, and the last few one by one, in code that may round
otherwise. Which elements those are depends on where a shard ends, and so on the number of ranks.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fshard.utils import torch_compat

_VECTOR = 64
"""The most elements that a kernel takes at once."""
_GRAIN = 2**15
"""torch uses one more CPU thread for each so many elements, and gives the threads equal parts."""
_SMALL = 2**12
"""To copy a tensor of this size costs less than to cut it in two."""


def in_whole_vectors(
    update: Callable[..., object], read: Sequence[Tensor], *written: Sequence[Tensor]
) -> None:
    """`update(read, *written)`, on tensors that leave a kernel no odd elements.

    Each argument has a contiguous tensor for each leaf. The odd ends of all leaves are copied into
    one more, which is padded with zeros.
    """
    lengths = list(map(_whole_length, read))
    odd = {i: length for i, length in enumerate(lengths) if length < read[i].numel()}
    if not odd:
        update(read, *written)
        return
    columns, ends = list[list[Tensor]](), list[list[Tensor]]()
    for column in (read, *written):
        starts = [x for i, x in enumerate(column) if i not in odd]
        starts += [column[i].view(-1)[:length] for i, length in odd.items() if length]
        ends.append([column[i].view(-1)[length:] for i, length in odd.items()])
        padding = column[0].new_zeros(-sum(x.numel() for x in ends[-1]) % _VECTOR)
        columns.append([*starts, torch.cat([*ends[-1], padding])])
    update(*columns)
    for (*_, joined), homes in zip(columns[1:], ends[1:], strict=True):
        torch_compat.foreach_copy_(homes, torch_compat.unflatten_tensors(joined, homes))


def _whole_length(x: Tensor) -> int:
    """How many of the first elements to update where they lie."""
    length = x.numel() - x.numel() % _VECTOR
    if length < x.numel() <= _SMALL:
        return 0
    threads = torch.get_num_threads() if x.is_cpu else 1
    while length and length % (_VECTOR * min(threads, math.ceil(length / _GRAIN))):
        length -= _VECTOR
    return length
