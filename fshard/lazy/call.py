"""One call of a lazy function, from its first gather to its last reduction."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp, Fingerprint
from fshard.core.context import grad_context
from fshard.distributed import transport
from fshard.distributed.agreement.consistency import agree, progress, tick
from fshard.distributed.agreement.failure import spread, spreading
from fshard.distributed.eager import REMEDY
from fshard.lazy.exchange import Exchange
from fshard.lazy.order import Bucket, Cursor, Key, Order, bucketed
from fshard.lazy.server import Server
from fshard.plan.schedule import Schedule, with_defaults
from fshard.sharding.sharded import Sharded
from fshard.utils import deferred, torch_compat
from fshard.utils.errors import FshardError, PeerLostError, dtype_name, leaf

_SAME_PASSES = (
    "Within a lazy call ranks may use different weights, but every rank must make the same calls, "
    "with the same collectives of its own, and run backward if any does."
)
_MOST_COMPUTED = 3
"""The stacks of a layer of experts: gate, up and down."""


class LazyCall:
    """Decides what this rank gathers, holds and reduces.

    It holds a window of buckets: the one in use, and the next few in the order that the last call
    of the same `function` took. With `keep_bytes`, it also keeps recent weights for backward.
    """

    def __init__(self, leaves: Sequence[Sharded], schedule: Schedule, function: object) -> None:
        self.leaves = leaves
        self.mesh = leaves[0].layout.mesh.world.full_mesh
        self.differentiable = torch.is_grad_enabled()
        self.tracked = [
            i for i, x in enumerate(leaves) if self.differentiable and x.local_tensor.requires_grad
        ]
        self.shapes = tuple(x.shape for x in leaves)
        self._counts = [math.prod(x.layout.largest_shape(x.shape)) for x in leaves]
        self._keys = tuple((i, dtype_name(x.dtype)) for i, x in enumerate(leaves))
        self._signature = (
            function,
            self.shapes,
            self._keys,
            tuple(self.tracked),
            self.differentiable,
        )
        self._versions = list(map(_version, leaves))
        gathers = (CommOp("all_gather", x.layout.shards, (x.layout,), x.dtype) for x in leaves)
        sized = zip(gathers, map(self._size, self._keys), strict=True)
        self._prefetch, self._bucket_bytes, self._keep_bytes = with_defaults(schedule, sized)
        self._neighbours = functools.partial(_neighbours, self._order_of(self._keys))

        layouts = [x.layout for x in leaves]
        self._exchange = Exchange(layouts, [x.local_tensor.detach() for x in leaves])
        self._server = Server.of(self.mesh)
        agree(self.mesh, self._fingerprints(), REMEDY)
        self._number = self._server.add(self._exchange)
        transport.connect(dict.fromkeys(m for at in layouts for m in (at.shards, at.replicas)))
        self._task, self._returned = torch_compat.graph_task_id(), False
        self._error: Exception | None = None
        self._forward = self._cursor("forward", ())
        self._backward: Cursor | None = None
        self._window: tuple[Bucket, ...] = ()
        self._kept: dict[Key, int] = {}
        self._computed: dict[object, Tensor] = {}
        self._unreduced_bytes = 0
        self._ending_tasks: set[int] = set()

        while self._server.awaiting_backward:  # Else what each holds for its backward would add up.
            self._server.awaiting_backward.pop()._hold(())
        siblings = grad_context.get().lazy_calls
        self._within_grad = siblings is not None
        if siblings is not None:
            siblings.append(self)
        if torch_compat.in_backward():
            self.end_with_backward()

    def full(self, key: Key) -> Tensor:
        """A gathered weight, which must not be written."""
        self._raise_if_failed()
        if self._returned and not torch_compat.in_backward():
            raise FshardError(
                f"This uses {self.name(key)} after the lazy fsdp call that was given it has ended, "
                "when the other ranks no longer serve it. Return it from the function, or clone it "
                "there."
            )
        is_backward = self._returned or torch_compat.graph_task_id() != self._task
        if is_backward:
            self._backward = self._backward or self._cursor("backward", self._forward.uses[::-1])
            window = self._backward.window(key)
            self._kept.pop(key, None)
        else:
            window = self._forward.window(key)
            self._keep(key)
        try:
            if window is not self._window:
                self._hold(window)
            return self._exchange.full(key)
        except (PeerLostError, KeyboardInterrupt) as error:
            self.fail(error)
            raise

    def computed(self, make: Callable[[], Tensor]) -> Tensor:
        """`make()`, for a tensor that is used a part at a time. The last few are remembered."""
        self._computed[make] = self._computed.pop(make) if make in self._computed else make()
        while len(self._computed) > _MOST_COMPUTED:
            del self._computed[next(iter(self._computed))]
        return self._computed[make]

    def name(self, key: Key) -> str:
        return leaf(self.leaves[key[0]].layout.path)

    def add_gradient(self, place: int, gradient: Tensor) -> None:
        unreduced = self._exchange.unreduced
        self._unreduced_bytes = gradient.nbytes + (self._unreduced_bytes if unreduced else 0)
        unreduced[place] = unreduced[place] + gradient if place in unreduced else gradient
        if self._unreduced_bytes >= self._bucket_bytes:
            self._request([], list(unreduced))

    def end_forward(self) -> None:
        """Serves the other ranks until all have returned."""
        self._meet("the end of a lazy call")
        self._returned = True
        self._computed.clear()
        # Backward will begin with the weights that forward ended with.
        self._hold(self._window[:1] if self.differentiable else (), keeping=self.differentiable)
        self._exchange.drain()
        self._record("forward", self._forward)
        self._server.awaiting_backward.add(self)

    def gradients(self) -> list[Tensor]:
        """The shards' gradients, once every rank has added all of its own."""
        if self._exchange.unreduced:
            self._request([], list(self._exchange.unreduced))
        with spreading(self.mesh):
            deferred.read_checks()
        self._meet("the gradients of a lazy call")
        tick(self.mesh)
        with spreading(self.mesh):
            totals = self._exchange.totals(self.tracked)
        if self.mesh.device.type != "cpu":  # A rank that has just failed has added zeros.
            self._meet("the end of a lazy call's reductions")
        if self._returned:
            self._leave_backward()
        return totals

    def end_with_backward(self) -> None:
        """Has the running backward pass serve the other ranks before it returns."""
        task = torch_compat.graph_task_id()
        if not self._within_grad and task not in self._ending_tasks:
            self._ending_tasks.add(task)
            torch_compat.queue_callback(functools.partial(_end_backward, [self]))

    def fail(self, error: BaseException) -> None:
        """Has every rank raise, and leaves the mesh usable."""
        self._error = self._error or FshardError(f"This lazy call has failed: {error}")
        try:
            spread(self.mesh, error)
        finally:
            if isinstance(error, PeerLostError) or self.mesh.device.type == "cpu":
                self._exchange.abandon()
            else:
                self._hold((), keeping=False)
                self._exchange.drain()

    def _leave_backward(self) -> None:
        self._computed.clear()
        self._hold((), keeping=False)
        self._exchange.drain()
        if self._backward is not None:
            self._record("backward", self._backward)
        self._backward = None

    def _hold(self, window: tuple[Bucket, ...], keeping: bool = True) -> None:
        """Asks for what `window` lacks, and frees all else but, if `keeping`, the kept weights."""
        self._window, self._kept = window, self._kept if keeping else {}
        self._exchange.keep_only({*self._kept, *(key for bucket in window for key in bucket)})
        missing = [[key for key in bucket if not self._exchange.has(key)] for bucket in window]
        if any(missing):
            self._check_unchanged(i for bucket in missing for i, _ in bucket)
            # Gradients that nearly fill a bucket go along, which saves a round.
            is_due = self._unreduced_bytes >= self._bucket_bytes / 2
            self._request(missing, list(self._exchange.unreduced) if is_due else [])

    def _keep(self, key: Key) -> None:
        if self._keep_bytes:
            self._kept[key] = self._kept.pop(key, 0) or self._size(key)
            while sum(self._kept.values()) > self._keep_bytes:
                del self._kept[next(iter(self._kept))]

    def _request(self, buckets: Sequence[Sequence[Key]], reduced: Sequence[int]) -> None:
        try:
            self._server.request(self.mesh, self._number, (buckets, reduced))
        except FshardError as error:
            self._error = error  # In case the function catches it, and goes on.
            raise

    def _meet(self, what: str) -> None:
        self._raise_if_failed()
        agree(self.mesh, [progress(self.mesh), (what, f"call {self._number}")], _SAME_PASSES)

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error
        if self._exchange.failure is not None:
            raise FshardError(f"This lazy call has failed: {self._exchange.failure}")

    def _check_unchanged(self, places: Iterable[int]) -> None:
        for i in places:
            if _version(self.leaves[i]) != self._versions[i]:
                raise FshardError(
                    f"The shard of {self.name(self._keys[i])} was written in place after a lazy "
                    "call began, so gathering it again would give other values. Update the "
                    "parameters after backward."
                )

    def _fingerprints(self) -> Iterator[Fingerprint]:
        yield progress(self.mesh)
        yield Fingerprint("the grad mode of a lazy call", "on" if self.differentiable else "off")
        tracked = set(self.tracked)
        for (i, dtype), x, shape in zip(self._keys, self.leaves, self.shapes, strict=True):
            at, gradient = x.layout, "a" if i in tracked else "no"
            where = f"sharded as {dict(at.placements)} of {at.mesh}, from shard call {at.tree_id}"
            form = f"{dtype} {at.parent_shape(shape)}, {where}, with {gradient} gradient"
            yield Fingerprint(f"{leaf(at.path)} in a lazy call", form)

    def _size(self, key: Key) -> int:
        return int(self._counts[key[0]] * getattr(torch, key[1]).itemsize)

    def _order_of(self, uses: Iterable[Key]) -> Order:
        return bucketed(uses, self._size, self._bucket_bytes)

    def _cursor(self, direction: str, guess: Iterable[Key]) -> Cursor:
        order = self._server.orders.get((self._signature, self._bucket_bytes, direction))
        return Cursor(order or self._order_of(guess), self._prefetch, self._neighbours)

    def _record(self, direction: str, cursor: Cursor) -> None:
        name = self._signature, self._bucket_bytes, direction
        self._server.keep_order(name, self._order_of(cursor.uses))


@contextlib.contextmanager
def ending_together(calls: Sequence[LazyCall]) -> Iterator[None]:
    """Around a forward and a backward pass, during which `calls` are made. If there are any, it
    ends only when every rank's does, and an error on one rank is raised on all."""
    try:
        yield
        _end_backward(calls)
    except BaseException as error:
        for call in calls:
            call.fail(error)
        raise


def _end_backward(calls: Sequence[LazyCall]) -> None:
    for call in {call.mesh: call for call in calls}.values():
        call._meet("the end of backward")
    for call in calls:
        call._leave_backward()


def _neighbours(in_tree: Order, key: Key) -> Bucket:
    """The bucket for a weight that no order has: the leaves beside it in its tree. If it is wanted
    in a narrower dtype, so are those that are stored as it is."""
    place, dtype = key
    last = next(bucket for bucket in in_tree.buckets if bucket[-1][0] >= place)
    stored = dict(last)[place]
    return tuple((i, dtype if theirs == stored else theirs) for i, theirs in last)


def _version(x: Sharded) -> int:
    return 0 if x.local_tensor.is_inference() else torch_compat.version(x.local_tensor)
