"""The linear primitives, each beside its adjoint.

Adjoints follow from the Mean law. The objective is the mean over ranks of a per-rank scalar. A
stored part's cotangent is that objective's gradient, while a plain tensor's is its own rank's
derivative, which is the number of ranks times as large.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fshard.core.comm_op import Kind, Move
from fshard.core.layout import Layout
from fshard.distributed.eager import perform
from fshard.sharding.autograd import Map

Layouts = Sequence[Layout]
Tensors = Sequence[Tensor]


def _over_shards(kind: Kind, layouts: Layouts, xs: Tensors) -> list[Tensor]:
    moves = [
        Move(kind, at.shards, (at,), x.dtype, mean=kind == "reduce_scatter") if at.splits else None
        for at, x in zip(layouts, xs, strict=True)
    ]
    return perform(moves, xs)


def _mean_over_replicas(layouts: Layouts, xs: Tensors) -> list[Tensor]:
    moves = [
        Move("all_reduce", at.replicas, (at,), x.dtype, mean=True) if at.replicas.size > 1 else None
        for at, x in zip(layouts, xs, strict=True)
    ]
    there = [x.to(move.mesh.device) if move else x for move, x in zip(moves, xs, strict=True)]
    return [y.to(x.device) for x, y in zip(xs, perform(moves, there), strict=True)]


class Gather:
    """Stored parts to whole tensors."""

    @staticmethod
    def run(layouts: Layouts, xs: Tensors) -> list[Tensor]:
        wholes = _over_shards("all_gather", layouts, xs)
        return _fresh(xs, wholes)

    @staticmethod
    def adjoint() -> Map:
        return Scatter


class Scatter:
    """Whole tensors to the stored parts of their mean over ranks."""

    @staticmethod
    def run(layouts: Layouts, xs: Tensors) -> list[Tensor]:
        return _fresh(xs, _mean_over_replicas(layouts, _over_shards("reduce_scatter", layouts, xs)))

    @staticmethod
    def adjoint() -> Map:
        return Gather


def _fresh(xs: Tensors, ys: Tensors) -> list[Tensor]:
    with torch.inference_mode(False), torch.no_grad():
        return [y.clone() if y is x else y for x, y in zip(xs, ys, strict=True)]


class Local:
    """A stored part as a plain tensor."""

    @staticmethod
    def run(layouts: Layouts, xs: Tensors) -> list[Tensor]:
        return list(xs)

    @staticmethod
    def adjoint() -> Map:
        return _LocalAdjoint


class _LocalAdjoint:
    @staticmethod
    def run(layouts: Layouts, xs: Tensors) -> list[Tensor]:
        means = _mean_over_replicas(layouts, xs)
        return [x / at.shards.size for at, x in zip(layouts, means, strict=True)]

    @staticmethod
    def adjoint() -> Map:
        return Local


class FromLocal:
    """A plain tensor, the same on all replicas, as a stored part."""

    @staticmethod
    def run(layouts: Layouts, xs: Tensors) -> list[Tensor]:
        return list(xs)

    @staticmethod
    def adjoint() -> Map:
        return _FromLocalAdjoint


class _FromLocalAdjoint:
    @staticmethod
    def run(layouts: Layouts, xs: Tensors) -> list[Tensor]:
        return [x * at.shards.size for at, x in zip(layouts, xs, strict=True)]

    @staticmethod
    def adjoint() -> Map:
        return _MeanFromLocal


class _MeanFromLocal:
    """`FromLocal` for cotangents, which replicas need not agree on."""

    run = staticmethod(_mean_over_replicas)

    @staticmethod
    def adjoint() -> Map:
        return _FromLocalAdjoint


@dataclass(frozen=True)
class Plain:
    """A collective on plain tensors, or a transfer: one move, whose adjoint is one move."""

    kind: Kind
    mean: bool = False
    pairs: tuple[tuple[int, int], ...] = ()

    def run(self, layouts: Layouts, xs: Tensors) -> list[Tensor]:
        moves = [
            Move(self.kind, at.mesh, (at,), x.dtype, self.mean, self.pairs)
            for at, x in zip(layouts, xs, strict=True)
        ]
        return perform(moves, xs)

    def adjoint(self) -> Map:
        backwards = tuple((to, source) for source, to in self.pairs)
        return Plain(_ADJOINTS.get(self.kind, self.kind), self.mean, backwards)


_ADJOINTS: dict[Kind, Kind] = {
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
    "fetch": "store",
    "store": "fetch",
}
