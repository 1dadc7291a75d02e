"""The gathers and reductions of one lazy call. Every rank runs those that any rank asks for.

Each is started in a round (`server.py`), so all ranks start them in one order. Waiting needs no
other rank to do more, and so each rank waits when it likes.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp, Kind
from fshard.core.context import TensorMeta
from fshard.core.layout import Layout
from fshard.distributed import host_memory, transport
from fshard.distributed.connections import connections
from fshard.distributed.transport import transfers
from fshard.distributed.transport.base import Work
from fshard.lazy.order import Key
from fshard.sharding.primitives import REDUCTION_STAGES, all_gather_stage, unshared_mean
from fshard.utils import torch_compat
from fshard.utils.tensors import untracked

T = TypeVar("T")

Wish = tuple[Sequence[Sequence[Key]], Sequence[int]]
"""The buckets that a rank wants gathered, and the places of the leaves that it wants reduced."""


class _Reduction(NamedTuple):
    """`work` gives the operands of the first of `stages`, which have not started."""

    places: Sequence[int]
    stages: Sequence[CommOp]
    work: Work


Task = _Reduction | list[Key]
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
        """The error that struck as it started collectives, and so may have lost gradients."""

    def has(self, key: Key) -> bool:
        return key in self._fulls or key in self._arriving

    def full(self, key: Key) -> Tensor:
        if key not in self._fulls:
            self._receive(*self._arriving[key])
        return self._fulls[key]

    def keep_only(self, wanted: Collection[Key]) -> None:
        """Frees every other weight. A gather that is in flight must be waited for first."""
        self._wanted = wanted
        self._fulls = {key: x for key, x in self._fulls.items() if key in wanted}
        for keys, work in {id(entry): entry for entry in self._arriving.values()}.values():
            if not any(key in wanted for key in keys):
                self._receive(keys, work)

    def start(self, wishes: Iterable[Wish]) -> None:
        """Starts the union of what the ranks have asked for."""
        self._carry_out(self._tasks(wishes))

    def totals(self, leaves: Iterable[int]) -> list[Tensor]:
        """Takes the reduced gradients of `leaves`. All ranks call it, just after they agree."""
        self._carry_out(self._last_tasks())
        with _unobserved():
            transfers.synchronize([self._mesh])
            return [self._totals.pop(i) if i in self._totals else self._zeros(i) for i in leaves]

    def drain(self) -> None:
        """Waits for all that is in flight, and starts nothing more."""
        while self._arriving:
            self._receive(*next(iter(self._arriving.values())))
        with _unobserved():
            while self._reducing:
                self._reducing.pop().work.drain()
            transfers.synchronize([self._mesh])
        self.unreduced, self._totals = {}, {}

    def abandon(self) -> None:
        """Lets go of all that is in flight, since the connections have been closed."""
        self._fulls, self._arriving, self._reducing = {}, {}, deque()
        self.unreduced, self._totals = {}, {}

    def _tasks(self, wishes: Iterable[Wish]) -> Iterator[Task]:
        """Each new reduction first moves the earlier ones on a stage, so few are ever in flight."""
        gathered, reduced = set[Key](), set[int]()
        for buckets, leaves in wishes:
            for bucket in buckets:
                keys = _unseen(((i, dtype) for i, dtype in bucket), gathered)
                yield from _grouped(keys, lambda key: (self._layouts[key[0]].shards, key[1]))
            if leaves := _unseen(leaves, reduced):
                for _ in range(len(self._reducing)):
                    yield self._reducing.popleft()
                yield from map(self._reduction, _grouped(leaves, self._reduced_alike))

    def _last_tasks(self) -> Iterator[Task]:
        while self._reducing:
            yield self._reducing.popleft()

    def _carry_out(self, tasks: Iterator[Task]) -> None:
        with _unobserved():
            for task in tasks:
                started = self._net.collectives_started
                try:
                    self._advance(task) if isinstance(task, _Reduction) else self._gather(task)
                except BaseException as error:
                    self.failure = f"{type(error).__name__}: {error}"
                    if self._net.collectives_started == started:
                        tasks = itertools.chain([task], tasks)
                    transport.drain_with_zeros(self._mesh, error, self._remaining(tasks))
                    raise

    def _remaining(self, tasks: Iterable[Task]) -> Iterator[tuple[CommOp, Sequence[Any]]]:
        """The collectives of `tasks`, after a failure. It first frees what memory it can."""
        self._wanted, self._fulls, self.unreduced, self._totals = (), {}, {}, {}
        for task in tasks:
            if not isinstance(task, _Reduction):
                if (comm := self._all_gather(task)) is not None:
                    yield comm, self._fetched(task)
                continue
            task.work.drain()
            if task.stages:
                comm, *later = task.stages
                self._reducing.append(_Reduction(task.places, later, Work.ready([])))
                full = comm.kind == "reduce_scatter"
                yield comm, [self._gradient_meta(i, full=full) for i in task.places]

    def _all_gather(self, keys: Sequence[Key]) -> CommOp | None:
        layouts = tuple(self._on_device[i] for i, _ in keys)
        return all_gather_stage(layouts, getattr(torch, keys[0][1]))

    def _fetched(self, keys: Sequence[Key]) -> list[Tensor]:
        return self._transferred("fetch", [i for i, _ in keys], [self._shards[i] for i, _ in keys])

    def _gather(self, keys: list[Key]) -> None:
        shards = self._fetched(keys)
        if (comm := self._all_gather(keys)) is not None:
            work = transport.start(comm, shards)
        else:
            work = Work.ready([x.to(getattr(torch, keys[0][1])).contiguous() for x in shards])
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
        """One that has not started. A rank that has no gradient adds zeros."""
        layouts, dtype = tuple(self._on_device[i] for i in places), self._shards[places[0]].dtype
        stages = [comm for stage in REDUCTION_STAGES if (comm := stage(layouts, dtype))]

        def gradient(i: int) -> Tensor:
            if i in self.unreduced:
                return self.unreduced.pop(i)
            shape, dtype, device = self._gradient_meta(i, full=True)
            return torch.zeros(shape, dtype=dtype, device=device)

        return _Reduction(places, stages, Work(lambda: list(map(gradient, places))))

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
        transfers.synchronize([self._mesh])
        host_memory.release(self._totals[i].add_(x), x)
        return self._totals[i]

    def _gradient_meta(self, i: int, *, full: bool) -> TensorMeta:
        x, layout = self._shards[i], self._on_device[i]
        return TensorMeta(layout.global_shape(x.shape) if full else x.shape, x.dtype, layout.device)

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
        untracked(),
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
