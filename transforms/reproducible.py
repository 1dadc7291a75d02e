"""`reproducible`: a gradient whose bits do not depend on the number of ranks.

A sum of floats depends on how its terms are grouped, and data parallelism groups them by rank: each
sums over its own rows, and a reduction adds those sums in an order of its own. Here the grouping is
fixed instead. The global batch is cut into the same microbatches at any size, and the gradient is

    (((g[0] + g[1]) + g[2]) + ...) / microbatches

Ranks take microbatches in rounds. Each gradient is cut up and sent straight to the owners of its
shards, which costs the bytes of a reduce-scatter, and they add in the order of the microbatches:

    round   rank 0   rank 1   rank 2   each owner adds
    0       g[0]     g[1]     g[2]     g[0], g[1], g[2]
    1       g[3]     g[4]     g[4]     g[3], g[4]        A spare rank's repeat is never read.

The catch is that `g[i]` must itself be the same wherever it is computed. So its draws are keyed by
`i`, it runs on a fixed number of threads, and a memory budget chooses no tiles for it. A microbatch
may not talk to others, and may use parameters only as gathered tensors, whose gradients are
diverted before any ordinary reduction could see them.

Ranks along an axis that the function names in `local=`, as for tensor parallelism, must share a
microbatch. That shows only once it calls `fsdp`. So the microbatches are first dealt out along all
axes, and if it then names one, they are dealt out again without that.
"""

import functools
import itertools
import operator
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core.context import (
    RanCollective,
    changed_grad_context,
    effect,
    is_differentiating,
    recorder,
)
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.failure import spreading
from fshard.distributed.agreement.rounds import mark_broadcast
from fshard.sharding import pytree
from fshard.sharding.autograd import is_traced
from fshard.sharding.collectives import all_gather, pmean
from fshard.sharding.draws import drawing_from, new_key
from fshard.sharding.gather import check_not_mixed
from fshard.sharding.ordered import OrderedSums
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import Sharded, local_tensor
from fshard.transforms.accumulate import (
    MicrobatchRunner,
    Sums,
    Weight,
    check_count,
    has_rows,
    scales,
    split,
)
from fshard.transforms.grad import differentiable_leaves, mesh_of
from fshard.utils.errors import FshardError, leaf
from fshard.utils.object_graph import named_after
from fshard.utils.tensors import raw
from fshard.utils.threads import fixed_threads


def reproducible(
    f: Callable[..., Any], microbatches: int, *, weight: Weight | None = None, has_aux: bool = False
) -> Callable[..., Any]:
    """`accumulate` over a global batch, with the same bits at any number of ranks.

    Every rank passes the whole batch. Random draws depend only on rank 0's generator and on the
    microbatch's number. Ranks along the axes that `f` names in `local=` share each microbatch, and
    those axes must keep their sizes.

    Args:
        f: A loss `f(params, batch, *rest)`, which uses `params` only through `fsdp` or `gather`.
        microbatches: How many pieces `batch` is split into, over all ranks. A multiple of the
            number of ranks leaves none idle.
        weight: As for `accumulate`.
        has_aux: Whether `f` returns `(scalar, aux)`. Every rank then gets the `aux` of every
            microbatch, which must be a tree of tensors or numbers.

    Returns:
        A function like that of `value_and_grad`, for the weighted mean over microbatches.

    Example:
        >>> value, grads = fshard.reproducible(fshard.fsdp(loss), 4)(params, x)
    """
    check_count(microbatches)

    @named_after(f)
    def transformed(params: Tree, batch: Tree, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = differentiable_leaves(params)
        with spreading(mesh := mesh_of(leaves)), fixed_threads():
            _check_params(params, mesh)
            run = MicrobatchRunner(
                lambda params, piece: f(params, piece, *args, **kwargs),
                leaves,
                structure,
                weighted=weight is not None,
                has_aux=has_aux,
            )
            pieces = split(batch, microbatches)
            key, factors = _shared_key(batch, mesh), scales(pieces, weight, mesh, whole=True)
            takers = mesh
            while True:
                try:
                    return accumulated(run, pieces, factors, key, takers)
                except _SharedAxes as found:
                    takers = found.others

    def accumulated(
        run: MicrobatchRunner,
        pieces: Sequence[Tree],
        factors: Sequence[Tensor],
        first_key: Tensor,
        takers: Mesh | None,
    ) -> Any:
        if takers is None:  # One process adds in order anyway.
            sums: Sums | OrderedSums = Sums(run.leaves, once=False, count=microbatches)
        else:
            sums = OrderedSums(run.leaves, takers, microbatches)

        def microbatch(row: tuple[Tree, Tensor, Tensor, int]) -> tuple[Tensor, Tree]:
            piece, factor, key, busy = row
            log: list[RanCollective] = []
            stop = functools.partial(_stop_if_dealt_along, takers)
            with drawing_from(key), changed_grad_context(collective_logs=(log,), on_local=stop):
                done = run(piece, factor, sums.sinks, uncast=True)
            if isinstance(sums, OrderedSums):
                _check_alone(log, sums.data)
                sums.add(done.grads, done.diverted, busy)
            else:
                sums.add(done.grads, done.diverted)
            return done.value, done.aux

        rank, size = (takers.rank, takers.size) if takers else (0, 1)
        rounds, rows = _rounds(pieces, size, alike=has_aux), []
        for numbers in rounds:
            i = numbers[min(rank, len(numbers) - 1)]
            rows.append((pieces[i], factors[i], first_key + i, len(numbers)))
        # Even one round is a subgraph, so that it is planned as it would be among more.
        active = recorder.get()
        results = list(active.repeat(microbatch, rows) if active else map(microbatch, rows))
        results = _everyones(results, rounds, takers) if takers else results
        values, aux = zip(*results, strict=True)
        value = torch.stack(values).mean()
        if takers and (mesh := mesh_of(run.leaves)) and mesh.size > takers.size:
            value = pmean(value, mesh[tuple(mesh.names - takers.names)])
        grads = run.structure.unflatten(sums.means())
        return run.constants.severing(((value, aux) if has_aux else value, grads))

    return transformed


class _SharedAxes(BaseException):
    """Stops the first round on every rank. It is no error, so the function must not catch it."""

    def __init__(self, others: Mesh) -> None:
        self.others = others
        mark_broadcast(self)


def _stop_if_dealt_along(takers: Mesh | None, axes: frozenset[str]) -> None:
    if takers and takers.names & axes:
        raise _SharedAxes(takers[tuple(takers.names - axes)])


def _rounds(pieces: Sequence[Tree], ranks: int, *, alike: bool) -> list[list[int]]:
    """The numbers of each round's microbatches. If `alike`, they have equally many rows."""

    def rows(i: int) -> int:
        return next(filter(has_rows, pytree.leaves(pieces[i]))).shape[0] if alike else 0

    runs = [list(run) for _, run in itertools.groupby(range(len(pieces)), rows)]
    return [run[at : at + ranks] for run in runs for at in range(0, len(run), ranks)]


def _everyones(results: list[Tree], rounds: Sequence[Sequence[int]], data: Mesh) -> list[Tree]:
    """The result of each microbatch, given this rank's of each round."""
    rows = pytree.map_leaves(lambda x: x[None] if isinstance(x, Tensor) else x, results)
    return [
        pytree.map_leaves(operator.itemgetter(rank), gathered)
        for gathered, numbers in zip(all_gather(rows, data), rounds, strict=True)
        for rank in range(len(numbers))
    ]


def _shared_key(batch: Tree, mesh: Mesh | None) -> Tensor:
    """A key from rank 0's generator. The same message shows that all ranks have the same batch."""
    key = new_key(0)
    if mesh is None or mesh.size == 1:
        return key
    named = [(path, x) for path, x in pytree.items(batch) if isinstance(x, Tensor)]
    sums = torch.zeros(len(named), dtype=torch.int64, device="cpu")
    effect(_checksums, sums, *(x for _, x in named), writes=[0])
    table = all_gather(torch.cat([key[None], sums])[None], mesh).cpu()
    effect(functools.partial(_check_same_batch, tuple(path for path, _ in named)), table)
    return table[0, 0]


def _checksums(out: Tensor, *xs: Tensor) -> None:
    out.copy_(torch.tensor([zlib.crc32(raw(x)) for x in xs], device="cpu"))


def _check_same_batch(paths: Sequence[str], table: Tensor) -> None:
    for rank, place in (table[:, 1:] != table[0, 1:]).nonzero().tolist():
        raise FshardError(
            f"The batch differs between rank 0 and rank {rank}, in {leaf(paths[place])}. "
            "reproducible deals out the microbatches itself, so pass every rank the whole batch."
        )


def _check_params(params: Tree, mesh: Mesh | None) -> None:
    named = list(pytree.items(params))
    check_not_mixed(named, "reproducible")
    if is_differentiating() or is_traced([local_tensor(x) for _, x in named]):
        raise FshardError(
            "reproducible cannot be differentiated or batched, nor take parameters that require a "
            "gradient. Detach them, or use accumulate."
        )
    for path, x in named:
        if mesh and not (isinstance(x, Sharded) and x.layout.mesh.names == mesh.names):
            raise FshardError(
                f"The ranks of {mesh} take the microbatches, but {leaf(path)} is not spread over "
                "them all. Shard every leaf over one mesh."
            )


def _check_alone(log: Sequence[RanCollective], data: Mesh) -> None:
    for mesh, *_ in log:
        if data[tuple(mesh.names & data.names)].size > 1:
            raise FshardError(
                f"The function runs a collective over {mesh}, whose ranks have different "
                "microbatches, so its result would depend on their number. Move it out of the "
                "function or, if those ranks share one microbatch, give fsdp their axis as local=."
            )
