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

from fshard.core.comm_op import CommOp, Fingerprint, Kind
from fshard.core.layout import Layout
from fshard.core.mesh import Mesh
from fshard.distributed import host_memory
from fshard.distributed.eager import Agreement, run_or_trace, usual_agreement
from fshard.sharding.autograd import LinearOp
from fshard.sharding.marks import mark_block
from fshard.utils import deferred
from fshard.utils.tensors import untracked

Layouts = Sequence[Layout]
Tensors = Sequence[Tensor]
Stage = Callable[[tuple[Layout, ...], torch.dtype], CommOp | None]
"""Gives one collective for leaves that are sharded alike, or `None` if they need none."""


def all_gather_stage(layouts: tuple[Layout, ...], dtype: torch.dtype) -> CommOp | None:
    at = layouts[0]
    return CommOp("all_gather", at.shards, layouts, dtype) if at.placements else None


def _reduce_scatter_stage(layouts: tuple[Layout, ...], dtype: torch.dtype) -> CommOp | None:
    at = layouts[0]
    return CommOp("reduce_scatter", at.shards, layouts, dtype, mean=True) if at.placements else None


def _all_reduce_stage(layouts: tuple[Layout, ...], dtype: torch.dtype) -> CommOp | None:
    replicas = layouts[0].replicas
    return CommOp("all_reduce", replicas, layouts, dtype, mean=True) if replicas.size > 1 else None


REDUCTION_STAGES: tuple[Stage, ...] = (_reduce_scatter_stage, _all_reduce_stage)
"""How a full gradient becomes a shard's, in every mode: a mean over the ranks that hold the other
shards, and then one over the replicas. `unshared_mean` follows."""


def _run_stage(stage: Stage, layouts: Layouts, xs: Tensors) -> list[Tensor]:
    comms = [stage((at,), x.dtype) for at, x in zip(layouts, xs, strict=True)]
    return run_or_trace(
        comms, xs, _agree_to_reduce if stage in REDUCTION_STAGES else usual_agreement
    )


def _agree_to_reduce(mesh: Mesh, fingerprints: list[Fingerprint]) -> None:
    deferred.read_checks()  # A gradient that fails one must not reach the other ranks.
    usual_agreement(mesh, fingerprints)


def _gather(layouts: Layouts, xs: Tensors) -> list[Tensor]:
    fulls = _fresh(xs, _run_stage(all_gather_stage, layouts, xs))
    for full, layout in zip(fulls, layouts, strict=True):
        mark_block(full, layout)
    return fulls


def _scatter(layouts: Layouts, xs: Tensors) -> list[Tensor]:
    ys = xs
    for stage in REDUCTION_STAGES:
        ys = _run_stage(stage, layouts, ys)
    return _fresh(xs, list(map(unshared_mean, layouts, ys)))


def _mean_over_replicas(layouts: Layouts, xs: Tensors) -> list[Tensor]:
    """For local shards, which may be offloaded."""
    pairs = zip(layouts, xs, strict=True)
    on_device = [x.to(at.mesh.device) if at.replicas.size > 1 else x for at, x in pairs]
    means = _run_stage(_all_reduce_stage, layouts, on_device)
    return [mean.to(x.device) for x, mean in zip(xs, means, strict=True)]


def unshared_mean(layout: Layout, x: Tensor) -> Tensor:
    """A block that one rank holds alone meets no reduction, and so is divided here."""
    alone = layout.parent is not None and not layout.placements and layout.replicas.size == 1
    return x / layout.num_local_blocks if alone else x


def _fresh(xs: Tensors, ys: Tensors) -> list[Tensor]:
    """`ys`, with a copy of each leaf that needed no collective."""
    with untracked():
        return [y.clone() if y is x else y for x, y in zip(xs, ys, strict=True)]


def _local_adjoint(layouts: Layouts, xs: Tensors) -> list[Tensor]:
    means = _mean_over_replicas(layouts, xs)
    return [x / at.shards.size for at, x in zip(layouts, means, strict=True)]


def _from_local_adjoint(layouts: Layouts, xs: Tensors) -> list[Tensor]:
    return [x * at.shards.size for at, x in zip(layouts, xs, strict=True)]


class _Primitive(NamedTuple):
    run: Callable[[Layouts, Tensors], list[Tensor]]
    adjoint: Callable[[], LinearOp]


Gather: LinearOp = _Primitive(_gather, lambda: Scatter)
"""Local shards to full tensors."""
Scatter: LinearOp = _Primitive(_scatter, lambda: Gather)
"""Full tensors to the local shards of their mean over ranks."""
Local: LinearOp = _Primitive(
    lambda _, xs: list(xs), lambda: _Primitive(_local_adjoint, lambda: Local)
)
"""A local shard as a plain tensor."""
FromLocal: LinearOp = _Primitive(lambda _, xs: list(xs), lambda: _FromLocalAdjoint)
"""A plain tensor, the same on all replicas, as a local shard."""
_FromLocalAdjoint: LinearOp = _Primitive(_from_local_adjoint, lambda: _MeanFromLocal)
_MeanFromLocal: LinearOp = _Primitive(_mean_over_replicas, lambda: _FromLocalAdjoint)
"""`FromLocal` for cotangents, which replicas need not agree on."""


class OffloadedCast(NamedTuple):
    """Casts shards within their place. `Tensor.to` would put a model that is on disk in memory."""

    source: torch.dtype
    target: torch.dtype

    def run(self, layouts: Layouts, xs: Tensors) -> list[Tensor]:
        results = []
        for at, x in zip(layouts, xs, strict=True):
            like = torch.empty(x.shape, dtype=self.target, device="meta")
            results.append(host_memory.allocate(like, at).copy_(x))
            host_memory.release(x, results[-1])
        return results

    def adjoint(self) -> LinearOp:
        return OffloadedCast(self.target, self.source)


@dataclass(frozen=True)
class CollectiveOp:
    """A collective on plain tensors, or a transfer. Its adjoint is another such."""

    kind: Kind
    mean: bool = False
    pairs: tuple[tuple[int, int], ...] = ()
    maximum: bool = False
    """Only for operands that are not differentiated, since it is not linear."""

    def run(
        self, layouts: Layouts, xs: Tensors, agreement: Agreement = usual_agreement
    ) -> list[Tensor]:
        comms = [
            CommOp(self.kind, at.mesh, (at,), x.dtype, self.mean, self.pairs, self.maximum)
            for at, x in zip(layouts, xs, strict=True)
        ]
        return run_or_trace(comms, xs, agreement)

    def adjoint(self) -> "CollectiveOp":
        backwards = tuple((to, source) for source, to in self.pairs)
        return CollectiveOp(_ADJOINTS.get(self.kind, self.kind), self.mean, backwards)


_ADJOINTS: dict[Kind, Kind] = {"all_gather": "reduce_scatter", "fetch": "store"}
_ADJOINTS |= {adjoint: kind for kind, adjoint in _ADJOINTS.items()}
