"""The ordered reduction: each rank's gradient goes straight to its owner, who adds them in turn."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from fshard.core.comm_op import CommOp, buckets, default_bucket_bytes
from fshard.core.context import effect
from fshard.core.foreach import Foreach
from fshard.core.layout import Layout, make_layout
from fshard.distributed.eager import run_or_trace
from fshard.utils import torch_compat


def with_one_owner(layout: Layout, shape: Sequence[int]) -> Layout:
    """A layout that has no replicas, for a tensor with at least one dim.

    Replicas split their shard, along a dim that is still whole if there is one. They then need only
    an all-gather to have all of it again.
    """
    if layout.placements and layout.replicas.size == 1:
        return layout
    dims = dict(layout.placements)
    whole = [dim for dim in range(-len(shape), 0) if dim not in dims.values()]
    longest = max(whole or [-1], key=shape.__getitem__)
    made = make_layout(
        layout.mesh, layout.path, shape, dict.fromkeys(layout.mesh.names, longest) | dims
    )
    return dataclasses.replace(layout, placements=made.placements, global_tail=made.global_tail)


def reduce_in_order(
    totals: Sequence[Tensor],
    fulls: Sequence[Tensor],
    layouts: Sequence[Layout],
    orders: Sequence[tuple[int, ...]],
) -> None:
    """Adds to each total this rank's shard of the full tensor of each rank that its order names.

    Terms take as much memory as the full tensors, so they arrive a bucket at a time.
    """
    comms = [
        CommOp("reduce_scatter", at.shards, (at,), x.dtype, ordered=True)
        for at, x in zip(layouts, fulls, strict=True)
    ]
    sized = [(i, comm, sum(comm.sizes([fulls[i]]))) for i, comm in enumerate(comms)]
    for bucket in buckets(sized, default_bucket_bytes(entry[1:] for entry in sized)):
        arrived = run_or_trace([comms[i] for i in bucket], [fulls[i] for i in bucket])
        for i, terms in zip(bucket, arrived, strict=True):
            effect(Foreach(add_in_order, (orders[i],), 0, 2), totals[i], terms, writes=[0])


def add_in_order(order: Sequence[int], totals: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
    """Each of `terms` has a row for each rank."""
    for rank in order:
        torch_compat.foreach_add_(totals, [rows[rank] for rows in terms])
