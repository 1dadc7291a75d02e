"""The gathers and reductions of one lazy call. Every rank runs those that any rank asks for.

Each is started in a round of `distributed.request`, so all ranks start them in one order. Waiting
needs no other rank to do more, and so each rank waits when it likes.
"""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp, Kind
from fshard.core.layout import Layout
from fshard.distributed import host_memory, transport
from fshard.distributed.connections import connections
from fshard.distributed.transport import transfers
from fshard.distributed.transport.base import Work
from fshard.lazy.order import Key
from fshard.sharding.primitives import unshared_mean
from fshard.utils import torch_compat

T = TypeVar("T")


class _Reduction(NamedTuple):
    """`work` gives the operands of the first of `stages`, which have not begun."""

    places: Sequence[int]
    stages: Sequence[CommOp]
    work: Work


Move = _Reduction | list[Key]
"""A reduction to advance, or weights to gather. Each starts at most one collective."""


class Exchange:
    """Holds the gathered weights that this rank wants, and its gradients until they are reduced."""

    def __init__(self, layouts: Sequence[Layout], shards: Sequence[Tensor]) -> None:
        self._layouts, self._shards = layouts, shards
        self._mesh, self._net = layouts[0].mesh, connections(layouts[0].mesh)
        self._on_device = [layout.offloaded_to(None) for layout in layouts]
        self._wanted: Collection[Key] = ()
        self._fulls: dict[Key, Tensor] = {}
        self._arriving: dict[Key, tuple[list[Key], Work]] = {}
        self._reducing = deque[_Reduction]()
        self.unreduced: dict[int, Tensor] = {}
        self._totals: dict[int, Tensor] = {}
        self.failure: str | None = None
        """What struck while it was serving, and may have lost gradients."""

    def has(self, key: Key) -> bool:
        return key in self._fulls or key in self._arriving

    def full(self, key: Key) -> Tensor:
        if key not in self._fulls:
            self._receive(*self._arriving[key])
        return self._fulls[key]

    def keep_only(self, wanted: Collection[Key]) -> None:
        self._wanted = wanted
        self._fulls = {key: x for key, x in self._fulls.items() if key in wanted}
        for keys, work in {id(entry): entry for entry in self._arriving.values()}.values():
            if not any(key in wanted for key in keys):
                self._receive(keys, work)

    def serve(self, requests: Iterable[Any]) -> None:
        """Starts the union of `requests`, each being buckets to gather and leaves to reduce."""
        self._carry_out(self._moves(requests))

    def totals(self, leaves: Iterable[int]) -> list[Tensor]:
        """Takes the reduced gradients of `leaves`. All ranks call it, just after they agree."""
        self._carry_out(self._last_moves())
        with _unobserved():
            transfers.synchronize()
            return [self._totals.pop(i) if i in self._totals else self._zeros(i) for i in leaves]

    def drain(self) -> None:
        """Waits for all that is in flight, and starts nothing more."""
        while self._arriving:
            self._receive(*next(iter(self._arriving.values())))
        with _unobserved():
            while self._reducing:
                self._reducing.pop().work.drain()
            transfers.synchronize()
        self.unreduced, self._totals = {}, {}

    def abandon(self) -> None:
        """Lets go of all that is in flight, since the connections have been closed."""
        self._fulls, self._arriving, self._reducing = {}, {}, deque()
        self.unreduced, self._totals = {}, {}

    def _moves(self, requests: Iterable[Any]) -> Iterator[Move]:
        gathered, reduced = set[Key](), set[int]()
        for buckets, leaves in requests:
            for bucket in buckets:
                keys = _unseen(((i, dtype) for i, dtype in bucket), gathered)
                yield from _grouped(keys, lambda key: (self._layouts[key[0]].shards, key[1]))
            if leaves := _unseen(leaves, reduced):
                for _ in range(len(self._reducing)):
                    yield self._reducing.popleft()
                yield from map(self._reduction, _grouped(leaves, self._reduced_alike))

    def _last_moves(self) -> Iterator[Move]:
        while self._reducing:
            yield self._reducing.popleft()

    def _carry_out(self, moves: Iterator[Move]) -> None:
        with _unobserved():
            for move in moves:
                begun = self._net.collectives_started
                try:
                    self._advance(move) if isinstance(move, _Reduction) else self._gather(move)
                except BaseException as error:
                    self.failure = f"{type(error).__name__}: {error}"
                    rest = itertools.chain([move] * (self._net.collectives_started == begun), moves)
                    transport.catch_up(self._mesh, error, functools.partial(self._stand_in, rest))
                    raise

    def _stand_in(self, moves: Iterable[Move]) -> None:
        """Makes `moves` in little memory, for a call that will raise on every rank."""
        self._wanted, self._fulls, self.unreduced, self._totals = (), {}, {}, {}
        for move in moves:
            if not isinstance(move, _Reduction):
                self._gather(move)
                continue
            move.work.drain()
            if move.stages:
                whole = move.stages[0].kind == "reduce_scatter"
                zeros = [self._zero(i, whole=whole) for i in move.places]
                self._advance(move._replace(work=Work.ready(zeros)))

    def _gather(self, keys: list[Key]) -> None:
        places, dtype = [i for i, _ in keys], getattr(torch, keys[0][1])
        layouts = tuple(self._on_device[i] for i in places)
        shards = self._transferred("fetch", places, [self._shards[i] for i in places])
        if layouts[0].placements:
            work = transport.start(CommOp("all_gather", layouts[0].shards, layouts, dtype), shards)
        else:
            work = Work.ready([x.to(dtype).contiguous() for x in shards])
        if ours := [key for key in keys if key in self._wanted and not self.has(key)]:
            self._arriving.update(dict.fromkeys(ours, (keys, work)))
        else:
            work.wait()

    def _receive(self, keys: Sequence[Key], work: Work) -> None:
        self._arriving = {k: entry for k, entry in self._arriving.items() if entry[1] is not work}
        with _unobserved():
            arrived = zip(keys, work.wait(), strict=True)
        self._fulls.update((key, x) for key, x in arrived if key in self._wanted)

    def _reduced_alike(self, i: int) -> object:
        return self._layouts[i].shards, self._layouts[i].replicas, self._shards[i].dtype

    def _reduction(self, places: Sequence[int]) -> _Reduction:
        """One that has not begun. A rank that has no gradient adds zeros."""
        layouts, dtype = tuple(self._on_device[i] for i in places), self._shards[places[0]].dtype
        stages = []
        if layouts[0].placements:
            stages.append(CommOp("reduce_scatter", layouts[0].shards, layouts, dtype, True))
        if layouts[0].replicas.size > 1:
            stages.append(CommOp("all_reduce", layouts[0].replicas, layouts, dtype, True))

        def gradients() -> list[Tensor]:
            own = self.unreduced
            return [own.pop(i) if i in own else self._zero(i, whole=True) for i in places]

        return _Reduction(places, stages, Work(gradients))

    def _advance(self, reduction: _Reduction) -> None:
        """Starts its next collective. If it has none, it is added to the totals."""
        (places, stages, _), xs = reduction, reduction.work.wait()
        if stages:
            self._reducing.append(_Reduction(places, stages[1:], transport.start(stages[0], xs)))
            return
        xs = [unshared_mean(self._layouts[i], x) for i, x in zip(places, xs, strict=True)]
        for i, x in zip(places, self._transferred("store", places, xs), strict=True):
            self._totals[i] = self._sum(i, x) if i in self._totals else x

    def _sum(self, i: int, x: Tensor) -> Tensor:
        if self._layouts[i].offload is None:
            return self._totals[i] + x
        transfers.synchronize()
        host_memory.release(self._totals[i].add_(x), x)
        return self._totals[i]

    def _zero(self, i: int, *, whole: bool) -> Tensor:
        x, layout = self._shards[i], self._on_device[i]
        shape = layout.global_shape(x.shape) if whole else x.shape
        return torch.zeros(shape, dtype=x.dtype, device=layout.device)

    def _zeros(self, i: int) -> Tensor:
        return host_memory.allocate(self._shards[i], self._layouts[i]).zero_()

    def _transferred(self, kind: Kind, places: Sequence[int], xs: Sequence[Tensor]) -> list[Tensor]:
        """`xs`, with those of offloaded leaves fetched or stored."""
        results, layouts = list(xs), [self._layouts[i] for i in places]
        if away := [j for j, layout in enumerate(layouts) if layout.offload is not None]:
            comm = CommOp(kind, layouts[0].mesh, tuple(layouts[j] for j in away), xs[0].dtype)
            for j, x in zip(away, transport.start(comm, [xs[j] for j in away]).wait(), strict=True):
                results[j] = x
        return results


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """This runs in the midst of the user's code, whose modes and transforms must not reach it."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch_compat.no_autocast(),
        torch_compat.no_transforms(),
        torch_compat.no_dispatch_modes(),
    ):
        yield


def _unseen(items: Iterable[T], seen: set[T]) -> list[T]:
    fresh = [x for x in items if x not in seen]
    seen.update(fresh)
    return fresh


def _grouped(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    groups: dict[object, list[T]] = {}
    for x in items:
        groups.setdefault(key(x), []).append(x)
    return list(groups.values())
