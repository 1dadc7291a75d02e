"""`reshard`: the same values in another layout."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp
from fshard.core.layout import Layout, contains, make_layout, overlap
from fshard.distributed.agreement.failure import spreading
from fshard.distributed.eager import run_or_trace
from fshard.sharding import pytree
from fshard.sharding.autograd import LinearOp, apply, is_transformed
from fshard.sharding.gather import check_batch_dims, fetch, is_sharded, offload_shards
from fshard.sharding.pytree import Tree
from fshard.sharding.shard import Rule
from fshard.sharding.sharded import Sharded, dated_like
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, leaf
from fshard.utils.tensors import untracked


def reshard(tree: Tree, *, rule: Rule) -> Tree:
    """Moves sharded values to another layout on the same mesh, differentiably.

    Each rank is sent only what its new shard lacks, so no tensor is whole unless `rule` says so.

    Args:
        tree: A tree with `Sharded` leaves, which stay offloaded if they are. Others are kept.
        rule: As for `shard`. Its tensor is on the meta device.

    Returns:
        `tree`, with each `Sharded` leaf in fresh memory and laid out as `rule` says.

    Example:
        >>> fshard.reshard(params, rule=lambda path, x: {"shard": 1})
        {'w': Sharded((4, 4), float32, {'shard': 1})}
    """
    named = [(path, x) for path, x in pytree.items(tree) if is_sharded(x)]
    if not named:
        raise FshardError("reshard got no Sharded leaf. For plain tensors, use fshard.shard.")
    leaves = [x for _, x in named]
    with spreading(leaves[0].layout.mesh):
        targets = [_target(path, x, rule) for path, x in named]
    fetched = fetch(leaves)
    moves = [_Move(x.layout, at.offloaded_to(None)) for x, at in zip(fetched, targets, strict=True)]
    parts = apply(_Reshard(), moves, [x.local_tensor for x in fetched])
    moved = map(dated_like, offload_shards(targets, parts), leaves)
    return pytree.replace(tree, is_sharded, lambda _: moved)


def move_shards(
    xs: Sequence[Tensor], sources: Sequence[Layout], targets: Sequence[Layout]
) -> list[Tensor]:
    """Shards on the device, in their `targets` layouts. Those already there are not copied."""
    away = [i for i in range(len(xs)) if sources[i] != targets[i]]
    moves = [_Move(sources[i], targets[i]) for i in away]
    moved = dict(zip(away, apply(_Reshard(), moves, [xs[i] for i in away]), strict=True))
    return [moved.get(i, x) for i, x in enumerate(xs)]


def _target(path: str, x: Sharded, rule: Rule) -> Layout:
    if not callable(rule):
        raise FshardError(f"rule is {rule!r}. Pass a function (path, tensor) -> {{axis: dim}}.")
    if is_transformed():
        check_batch_dims(x.local_tensor, x.layout)
    shape = x.shape
    with torch_compat.no_dispatch_modes(), torch_compat.no_transforms():
        dims = rule(path, torch.empty(shape, dtype=x.dtype, device="meta"))
    made = make_layout(x.layout.mesh, path, shape, dims)
    if any(dim >= -len(made.global_tail or ()) for dim in torch_compat.batch_dims(x.local_tensor)):
        raise FshardError(
            f"vmap maps over a dim of {leaf(path)} that follows one which the rule shards. "
            "Map over dim 0."
        )
    return dataclasses.replace(x.layout, placements=made.placements, global_tail=made.global_tail)


class _Move(NamedTuple):
    source: Layout
    target: Layout


@dataclasses.dataclass(frozen=True)
class _Reshard:
    """A shard's cotangent is a shard of the gradient, so the adjoint is the move `back`."""

    back: bool = False

    def run(self, moves: Sequence[_Move], xs: Sequence[Tensor]) -> list[Tensor]:
        pairs = [(b, a) if self.back else (a, b) for a, b in moves]
        comms = [_comm(*pair, x) for pair, x in zip(pairs, xs, strict=True)]
        rows = zip(comms, pairs, run_or_trace(comms, xs), strict=True)
        return [y if comm else _sliced(*pair, y) for comm, pair, y in rows]

    def adjoint(self) -> LinearOp:
        return _Reshard(not self.back)


def _comm(source: Layout, target: Layout, x: Tensor) -> CommOp | None:
    if contains(source, target):
        return None
    if contains(target, source):
        block = source.local_block_layout(target.shards.names)
        return CommOp("all_gather", block.shards, (block,), x.dtype, targets=(target,))
    return CommOp("reshard", source.shards, (source,), x.dtype, targets=(target,))


def _sliced(source: Layout, target: Layout, x: Tensor) -> Tensor:
    rank = source.mesh.world.rank
    with untracked():
        part = x[overlap(source.global_shape(x.shape), source, rank, target, rank)]
        return part.clone(memory_format=torch.contiguous_format)
