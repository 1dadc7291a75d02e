"""The linear primitives, each beside its adjoint.

Adjoints follow from the Mean law. The objective is the mean over ranks of a per-rank scalar. A
local shard's cotangent is that objective's gradient, while a plain tensor's is its own rank's
derivative, which is the number of ranks times as large.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp, Kind
from fshard.core.layout import Layout
from fshard.distributed.eager import run_or_trace
from fshard.sharding.autograd import LinearOp

Layouts = Sequence[Layout]
Tensors = Sequence[Tensor]


def _over_shards(kind: Kind, layouts: Layouts, xs: Tensors) -> list[Tensor]:
    pairs, mean = zip(layouts, xs, strict=True), kind == "reduce_scatter"
    ops = [
        CommOp(kind, at.shards, (at,), x.dtype, mean) if at.placements else None for at, x in pairs
    ]
    return run_or_trace(ops, xs)


def _mean_over_replicas(layouts: Layouts, xs: Tensors) -> list[Tensor]:
    comms = [
        CommOp("all_reduce", at.replicas, (at,), x.dtype, True) if at.replicas.size > 1 else None
        for at, x in zip(layouts, xs, strict=True)
    ]
    there = [x.to(comm.mesh.device) if comm else x for comm, x in zip(comms, xs, strict=True)]
    return [y.to(x.device) for x, y in zip(xs, run_or_trace(comms, there), strict=True)]


def _gather(layouts: Layouts, xs: Tensors) -> list[Tensor]:
    return _fresh(xs, _over_shards("all_gather", layouts, xs))


def _scatter(layouts: Layouts, xs: Tensors) -> list[Tensor]:
    ys = _mean_over_replicas(layouts, _over_shards("reduce_scatter", layouts, xs))
    return _fresh(xs, list(map(unshared_mean, layouts, ys)))


def unshared_mean(layout: Layout, x: Tensor) -> Tensor:
    """A block that one rank holds alone meets no reduction, and so is divided here."""
    alone = layout.parent is not None and not layout.placements and layout.replicas.size == 1
    return x / layout.num_local_blocks if alone else x


def _fresh(xs: Tensors, ys: Tensors) -> list[Tensor]:
    with torch.inference_mode(False), torch.no_grad():
        return [y.clone() if y is x else y for x, y in zip(xs, ys, strict=True)]


def _divided(layouts: Layouts, xs: Tensors) -> list[Tensor]:
    means = _mean_over_replicas(layouts, xs)
    return [x / at.shards.size for at, x in zip(layouts, means, strict=True)]


def _multiplied(layouts: Layouts, xs: Tensors) -> list[Tensor]:
    return [x * at.shards.size for at, x in zip(layouts, xs, strict=True)]


class _Primitive(NamedTuple):
    run: Callable[[Layouts, Tensors], list[Tensor]]
    adjoint: Callable[[], LinearOp]


Gather: LinearOp = _Primitive(_gather, lambda: Scatter)
"""Local shards to full tensors."""
Scatter: LinearOp = _Primitive(_scatter, lambda: Gather)
"""Full tensors to the local shards of their mean over ranks."""
Local: LinearOp = _Primitive(lambda _, xs: list(xs), lambda: _Primitive(_divided, lambda: Local))
"""A local shard as a plain tensor."""
FromLocal: LinearOp = _Primitive(lambda _, xs: list(xs), lambda: _FromLocalAdjoint)
"""A plain tensor, the same on all replicas, as a local shard."""
_FromLocalAdjoint: LinearOp = _Primitive(_multiplied, lambda: _MeanFromLocal)
_MeanFromLocal: LinearOp = _Primitive(_mean_over_replicas, lambda: _FromLocalAdjoint)
"""`FromLocal` for cotangents, which replicas need not agree on."""


@dataclass(frozen=True)
class CollectiveOp:
    """A collective on plain tensors, or a transfer. Its adjoint is another such."""

    kind: Kind
    mean: bool = False
    pairs: tuple[tuple[int, int], ...] = ()
    maximum: bool = False
    """Only for operands that are not differentiated, since it is not linear."""

    def run(self, layouts: Layouts, xs: Tensors) -> list[Tensor]:
        comms = [
            CommOp(self.kind, at.mesh, (at,), x.dtype, self.mean, self.pairs, self.maximum)
            for at, x in zip(layouts, xs, strict=True)
        ]
        return run_or_trace(comms, xs)

    def adjoint(self) -> LinearOp:
        backwards = tuple((to, source) for source, to in self.pairs)
        return CollectiveOp(_ADJOINTS.get(self.kind, self.kind), self.mean, backwards)


_ADJOINTS: dict[Kind, Kind] = {"all_gather": "reduce_scatter", "fetch": "store"}
_ADJOINTS |= {adjoint: kind for kind, adjoint in _ADJOINTS.items()}
