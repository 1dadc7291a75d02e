"""The linear primitives, each beside its adjoint.

Adjoints follow from the Mean law. The objective is the mean over ranks of a per-rank scalar. A
local shard's cotangent is that objective's gradient, while a plain tensor's is its own rank's
derivative, which is the number of ranks times as large.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp, Kind
from fshard.core.layout import Layout
from fshard.distributed.eager import run_or_trace
from fshard.sharding.autograd import LinearOp

Layouts = Sequence[Layout]
Tensors = Sequence[Tensor]


def _over_shards(kind: Kind, layouts: Layouts, xs: Tensors) -> list[Tensor]:
    comms = [
        CommOp(kind, at.shards, (at,), x.dtype, mean=kind == "reduce_scatter")
        if at.placements
        else None
        for at, x in zip(layouts, xs, strict=True)
    ]
    return run_or_trace(comms, xs)


def _mean_over_replicas(layouts: Layouts, xs: Tensors) -> list[Tensor]:
    comms = [
        CommOp("all_reduce", at.replicas, (at,), x.dtype, mean=True)
        if at.replicas.size > 1
        else None
        for at, x in zip(layouts, xs, strict=True)
    ]
    there = [x.to(comm.mesh.device) if comm else x for comm, x in zip(comms, xs, strict=True)]
    return [y.to(x.device) for x, y in zip(xs, run_or_trace(comms, there), strict=True)]


class Gather:
    """Local shards to full tensors."""

    @staticmethod
    def run(layouts: Layouts, xs: Tensors) -> list[Tensor]:
        fulls = _over_shards("all_gather", layouts, xs)
        return _fresh(xs, fulls)

    @staticmethod
    def adjoint() -> LinearOp:
        return Scatter


class Scatter:
    """Full tensors to the local shards of their mean over ranks."""

    @staticmethod
    def run(layouts: Layouts, xs: Tensors) -> list[Tensor]:
        return _fresh(xs, _mean_over_replicas(layouts, _over_shards("reduce_scatter", layouts, xs)))

    @staticmethod
    def adjoint() -> LinearOp:
        return Gather


def _fresh(xs: Tensors, ys: Tensors) -> list[Tensor]:
    with torch.inference_mode(False), torch.no_grad():
        return [y.clone() if y is x else y for x, y in zip(xs, ys, strict=True)]


class Local:
    """A local shard as a plain tensor."""

    @staticmethod
    def run(layouts: Layouts, xs: Tensors) -> list[Tensor]:
        return list(xs)

    @staticmethod
    def adjoint() -> LinearOp:
        return _LocalAdjoint


class _LocalAdjoint:
    @staticmethod
    def run(layouts: Layouts, xs: Tensors) -> list[Tensor]:
        means = _mean_over_replicas(layouts, xs)
        return [x / at.shards.size for at, x in zip(layouts, means, strict=True)]

    @staticmethod
    def adjoint() -> LinearOp:
        return Local


class FromLocal:
    """A plain tensor, the same on all replicas, as a local shard."""

    @staticmethod
    def run(layouts: Layouts, xs: Tensors) -> list[Tensor]:
        return list(xs)

    @staticmethod
    def adjoint() -> LinearOp:
        return _FromLocalAdjoint


class _FromLocalAdjoint:
    @staticmethod
    def run(layouts: Layouts, xs: Tensors) -> list[Tensor]:
        return [x * at.shards.size for at, x in zip(layouts, xs, strict=True)]

    @staticmethod
    def adjoint() -> LinearOp:
        return _MeanFromLocal


class _MeanFromLocal:
    """`FromLocal` for cotangents, which replicas need not agree on."""

    run = staticmethod(_mean_over_replicas)

    @staticmethod
    def adjoint() -> LinearOp:
        return _FromLocalAdjoint


@dataclass(frozen=True)
class CollectiveOp:
    """A collective on plain tensors, or a transfer. Its adjoint is another such."""

    kind: Kind
    mean: bool = False
    pairs: tuple[tuple[int, int], ...] = ()

    def run(self, layouts: Layouts, xs: Tensors) -> list[Tensor]:
        comms = [
            CommOp(self.kind, at.mesh, (at,), x.dtype, self.mean, self.pairs)
            for at, x in zip(layouts, xs, strict=True)
        ]
        return run_or_trace(comms, xs)

    def adjoint(self) -> LinearOp:
        backwards = tuple((to, source) for source, to in self.pairs)
        return CollectiveOp(_ADJOINTS.get(self.kind, self.kind), self.mean, backwards)


_ADJOINTS: dict[Kind, Kind] = {
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
    "fetch": "store",
    "store": "fetch",
}
