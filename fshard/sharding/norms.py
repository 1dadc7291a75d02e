"""A norm whose bits do not depend on the number of ranks.

A sum of floats depends on the order of its terms, and that follows where the shards end. A sum of
integers does not. So each element is divided by the largest of all, raised to the norm's order, and
rounded to a whole number of units of 2**-52. Ranks add those, exactly.

That would take ten passes over the gradients, where a plain norm takes one. So a run of up to 128
neighbours is first replaced by its own norm. A run lies along dims that are not sharded, and is
therefore the same on any mesh:

    a (6, 256) leaf, sharded on dim 0:   12 runs of 128, however the rows are dealt out
    a (6,) leaf, or one cut on all dims:  each element is a run
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fshard.core.mesh import Mesh
from fshard.distributed import host_memory
from fshard.sharding.collectives import pmax, psum
from fshard.sharding.sharded import Sharded, local_tensor
from fshard.utils.vectors import in_whole_vectors

_RUNS = (128, 32, 16, 8, 4, 2, 1)
"""The lengths of row that a GPU sums in one order, however many rows there are."""
_HALF = 26
"""Whole numbers are summed in two halves of this many bits, so that no sum overflows."""
_PIECE = 2**20
"""About how many runs are widened at a time, which bounds the scratch memory."""


def exact_norm(leaves: Sequence[Tensor | Sharded], order: float) -> Tensor:
    """The norm of all the leaves together, in float32 or wider. It cannot be differentiated."""
    if not leaves:
        return torch.zeros(())
    runs: dict[tuple[Mesh | None, torch.device], list[Tensor]] = defaultdict(list)
    for x in leaves:
        group = x.layout.shards if isinstance(x, Sharded) else None
        runs[group, local_tensor(x).device].append(_runs(x, order))
    first = leaves[0]
    device = first.layout.mesh.device if isinstance(first, Sharded) else first.device
    widest = functools.reduce(torch.promote_types, (x.dtype for x in leaves), torch.float32)
    dtype = widest.to_real()

    def on_device(x: Tensor) -> Tensor:
        return x.to(device, non_blocking=x.is_cpu)  # The host need not wait for an upload.

    tops = []
    for (group, _), xs in runs.items():
        top = torch.stack([piece.abs().amax() for piece in _pieces(xs)]).amax()
        top = on_device(top.to(dtype))
        tops.append(pmax(top, group) if group and group.size > 1 else top)
    top = torch.stack(tops).amax()
    if order == math.inf:
        return top

    counts = []
    for (group, place), xs in runs.items():
        unit = top.to(place)
        count = on_device(torch.stack([_count(piece, unit, order) for piece in _pieces(xs)]).sum(0))
        counts.append(psum(count, group) if group and group.size > 1 else count)
    high, low = torch.stack(counts).sum(0).double().unbind()
    norm = top * ((high + low / 2**_HALF) / 2**_HALF) ** (1 / order)
    return torch.where((top > 0) & (top < math.inf), norm, top).to(dtype)


def _runs(leaf: Tensor | Sharded, order: float) -> Tensor:
    """A flat tensor with the same norm as this rank's shard. An unsplit leaf counts as split on
    dim 0, so that it gives the bits that it would under the default rule."""
    x: Tensor = torch.atleast_1d(local_tensor(leaf))
    placements = leaf.layout.placements if isinstance(leaf, Sharded) else ()
    split = sorted({dim for _, dim in placements}) or [0]
    x = x.movedim(split, list(range(len(split))))
    length = next(n for n in _RUNS if math.prod(x.shape[len(split) :]) % n == 0)
    if length == 1 and not x.is_complex():
        return x.reshape(-1)
    wide = torch.promote_types(x.dtype, torch.float32)
    rows = x.contiguous().view(-1, length)
    norms: Tensor = torch.linalg.vector_norm(
        rows if x.is_floating_point() else rows.to(wide), order, dim=1, dtype=wide
    )
    if isinstance(leaf, Sharded) and leaf.layout.offload:
        host_memory.release(leaf.local_tensor)
    return norms


def _pieces(xs: Sequence[Tensor]) -> Iterator[Tensor]:
    """The elements of `xs`, in fresh tensors. Each has a zero too, so that none is empty."""
    zero = xs[0].new_zeros(1, dtype=torch.float32)
    parts = [part for x in xs for part in (x.split(_PIECE) if len(x) > _PIECE else [x])]
    ends = itertools.accumulate(map(len, parts))
    for _, batch in itertools.groupby(zip(ends, parts, strict=True), lambda x: x[0] // _PIECE):
        yield torch.cat([*(part for _, part in batch), zero])


def _count(x: Tensor, top: Tensor, order: float) -> Tensor:
    """The sum of `|x / top| ** order` in whole units, as its high and low half."""
    terms = x.double() / top
    if order == 2:
        terms.square_()
    else:
        terms.abs_()
        in_whole_vectors(lambda _, xs: [x.pow_(order) for x in xs], [terms], [terms])
    units = terms.mul_(4.0**_HALF).round_().long()
    return torch.stack([(units >> _HALF).sum(), (units & (2**_HALF - 1)).sum()])
