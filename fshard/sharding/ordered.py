"""The ordered reduction: each rank's gradient goes straight to its owner, who adds them in turn."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp, buckets, default_bucket_bytes
from fshard.core.context import effect, recorder
from fshard.core.foreach import Foreach
from fshard.core.layout import Layout, make_layout
from fshard.core.mesh import Mesh, coordinates
from fshard.distributed.eager import run_or_trace
from fshard.sharding.autograd import dense
from fshard.sharding.blocks import possible_blocks
from fshard.sharding.gather import offload_shards, zeros_like
from fshard.sharding.reshard import move_shards
from fshard.sharding.sharded import Sharded
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, leaf
from fshard.utils.tensors import summable


class _Sum(NamedTuple):
    """One way in which a leaf could be gathered, and where the sum of its gradients lies."""

    place: int
    """Of the leaf."""
    gathered: Layout
    owned: Layout
    shape: tuple[int, ...]
    """Of the full gradient. A scalar gets a dim to be split along."""


class OrderedSums:
    """The running sums of `count` microbatches' gradients, on the device and in float32 or wider.

    Gradients come from `sinks`. A leaf has one for each way to gather it over all `data` ranks.
    """

    def __init__(self, leaves: Sequence[Sharded], data: Mesh, count: int) -> None:
        self._leaves, self.data, self._count = leaves, data, count
        self._sums: list[_Sum] = []
        for place, x in enumerate(leaves):
            for at in possible_blocks(x.layout.offloaded_to(None)):
                if data.names <= at.mesh.names:
                    shape = at.global_shape(x.local_tensor.shape) or (1,)
                    self._sums.append(_Sum(place, at, _with_one_owner(at, shape), shape))
        self.sinks = [(one.place, one.gathered) for one in self._sums]
        self._used: set[int] = set()
        self._totals: dict[int, Tensor] = {}
        if recorder.get() is not None:  # A recorded microbatch needs its sums to exist already.
            self._totals = dict(enumerate(map(self._zeros, self._sums)))

    def add(
        self, grads: Sequence[Tensor | None], diverted: Mapping[int, torch.dtype], busy: int
    ) -> None:
        """Adds the first `busy` data ranks' `grads`: those of the leaves, then of the sinks."""
        for x, grad in zip(self._leaves, grads, strict=False):
            if grad is not None:
                raise _not_gathered(x)
        sunk, eager = grads[len(self._leaves) :], recorder.get() is None
        # Eagerly, ranks may have used different leaves. A recording is the same on all.
        used = [i for i in sorted(diverted, reverse=True) if eager or sunk[i] is not None]
        self._used.update(used)
        self._totals |= {i: self._zeros(self._sums[i]) for i in used if i not in self._totals}
        layouts = [self._sums[i].owned for i in used]
        orders = {mesh: self._order(mesh, busy) for mesh in {at.mesh for at in layouts}}
        fulls = [_full(self._sums[i], sunk[i], diverted[i]) for i in used]
        reduce_in_order([self._totals[i] for i in used], fulls, layouts, orders)

    def means(self) -> list[Tensor | Sharded]:
        used = sorted(self._used)
        sums, means = [self._sums[i] for i in used], []
        for i, one in zip(used, sums, strict=True):
            x = self._leaves[one.place]
            sharers = x.layout.mesh.size // self.data.size  # The mean is over those too.
            means.append(self._totals.pop(i).div_(self._count * sharers).to(x.dtype))
        shards = move_shards(means, [one.owned for one in sums], [one.gathered for one in sums])
        found: dict[int, Tensor] = {}
        for (place, *_), shard in zip(sums, shards, strict=True):
            shard = shard if self._leaves[place].ndim else shard.reshape(())
            found[place] = found[place] + shard if place in found else shard
        layouts = [self._leaves[place].layout for place in found]
        placed = dict(zip(found, offload_shards(layouts, list(found.values())), strict=True))
        return [placed[i] if i in placed else zeros_like(x) for i, x in enumerate(self._leaves)]

    def _order(self, mesh: Mesh, busy: int) -> tuple[int, ...]:
        """The ranks of `mesh` that have a microbatch, in the order of those."""

        def along_data(rank: int) -> list[int]:
            return [coordinates(mesh.axes, rank)[axis] for axis, _ in self.data.axes]

        return tuple(sorted(range(mesh.size), key=along_data)[: busy * mesh.size // self.data.size])

    def _zeros(self, one: _Sum) -> Tensor:
        dtype = summable(self._leaves[one.place].dtype)
        return torch.zeros(one.owned.local_shape(one.shape), dtype=dtype, device=one.owned.device)


def _with_one_owner(layout: Layout, shape: Sequence[int]) -> Layout:
    """`layout` with no replicas.

    They split their shard, along a dim that is still whole if there is one. They then need only an
    all-gather to have all of it again.
    """
    if layout.placements and layout.replicas.size == 1:
        return layout
    dims = dict(layout.placements)
    whole = [dim for dim in range(-len(shape), 0) if dim not in dims.values()]
    dims = dict.fromkeys(layout.mesh.names, max(whole or [-1], key=shape.__getitem__)) | dims
    made = make_layout(layout.mesh, layout.path, shape, dims)
    return dataclasses.replace(layout, placements=made.placements, global_tail=made.global_tail)


def _full(one: _Sum, grad: Tensor | None, dtype: torch.dtype) -> Tensor:
    if grad is None:
        return torch.zeros(one.shape, dtype=dtype, device=one.owned.device)
    full = dense(grad).to(dtype)
    return full if full.ndim else full[None]


def _not_gathered(x: Sharded) -> FshardError:
    return FshardError(
        f"A gradient reaches {leaf(x.layout.path)} other than through a gather over all the data "
        "ranks, so its bits would depend on their number. Give the parameters to fsdp as they are, "
        "and put any other use of them, such as a penalty or an inner gradient, inside it."
    )


def reduce_in_order(
    totals: Sequence[Tensor],
    fulls: Sequence[Tensor],
    layouts: Sequence[Layout],
    orders: Mapping[Mesh, tuple[int, ...]],
) -> None:
    """Adds to each total this rank's shard of the full tensor of each rank in its mesh's order.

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
            add = Foreach(add_in_order, (orders[layouts[i].mesh],), shared=0, width=2)
            effect(add, totals[i], terms, writes=[0])


def add_in_order(order: Sequence[int], totals: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
    """Each of `terms` has a row for each rank."""
    for rank in order:
        torch_compat.foreach_add_(totals, [rows[rank] for rows in terms])
