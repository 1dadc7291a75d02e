"""A lazy round: how ranks on different paths through a function still run the same collectives.

A rank needs a weight when its own Python reaches it. But an all-gather takes every rank, and the
others may want another weight, or have returned, or be waiting in some `psum` of the user's.

So a rank never starts a gather or a reduction by itself. It states a request in place of its
fingerprints, in a round of the agreement that precedes every collective. Each rank is in that
round, whatever it came for, and sees all requests. All start their union, in rank order. Those that
asked then go on, and the others repeat their round. A rank drops what it did not ask for, and adds
zeros to a reduction for which it has no gradient.

    round   rank 0 states          rank 1 states           both start
    1       gather a               gather a                all_gather(a)
    2       gather b               gather c                all_gather(b), all_gather(c)
    3       gather d               the end of the call     all_gather(d)
    4       the end of the call    the end of the call

While ranks ask for the same, as in round 1, the vote passes and nothing more is sent.

The catch is that a rank serves only while it is in a round. So a lazy call and its backward each
end with one, and a rank that waits in `torch.distributed` itself keeps the others waiting too.
"""

import itertools
import json
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import (
    agree,
    check_reports,
    peer_failure,
    progress,
    stating,
)
from fshard.distributed.agreement.rounds import ConsistencyCheck, Reports, digest
from fshard.distributed.connections import connections
from fshard.lazy.exchange import Exchange, Wish
from fshard.lazy.order import Order

_REQUEST = "request"
_MOST_ORDERS = 256


class _Request(NamedTuple):
    call: int
    wish: Wish
    collectives_started: int
    """So that ranks which are out of step never pass a vote."""


class Server:
    """All that a process keeps of one mesh's lazy calls. It must not keep that mesh alive."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._exchanges: weakref.WeakValueDictionary[int, Exchange] = weakref.WeakValueDictionary()
        self.awaiting_backward: weakref.WeakSet[Any] = weakref.WeakSet()
        """The calls that still hold weights for their backward."""
        self.orders: dict[object, Order] = {}
        """By function, signature and pass, with the newest last. They are kept here, and not on
        the transformed function, because a step often applies `fsdp` anew each time."""

    @staticmethod
    def of(mesh: Mesh) -> "Server":
        net = connections(mesh)
        if not isinstance(net.server, Server):
            net.server = Server()
        return net.server

    def add(self, exchange: Exchange) -> int:
        """The number by which all ranks know a call while it lives. Call it after agreeing."""
        self._exchanges[number := next(self._numbers)] = exchange
        return number

    def keep_order(self, key: object, order: Order) -> None:
        self.orders.pop(key, None)
        self.orders[key] = order
        if len(self.orders) > _MOST_ORDERS:
            del self.orders[next(iter(self.orders))]

    def request(self, mesh: Mesh, call: int, wish: Wish) -> None:
        """Has every rank start what this one wishes for, and what any other does in this round."""
        net = connections(mesh)
        request = _Request(call, wish, net.collectives_started)
        ours = [(_REQUEST, json.dumps(request))]
        if net.size == 1 or not (reports := ConsistencyCheck(net, ours, digest(ours)).result()):
            self._start(mesh, [request])
        elif peer_failure(reports):
            check_reports(reports)
        else:
            self.serve(mesh, reports)

    def serve(self, mesh: Mesh, reports: Reports) -> bool:
        """Starts what was requested in a round whose ranks differed. False if nothing was."""
        texts = dict.fromkeys(x.value for x in stating(reports, _REQUEST).values())
        if not (requests := [_Request(*json.loads(text)) for text in texts]):
            return False
        states = [
            (f"lazy call {x.call}", "running" if x.call in self._exchanges else "over")
            for x in requests
        ]
        agree(mesh, [progress(mesh), *states], "Run backward on every rank, or on none.")
        self._start(mesh, requests)
        return True

    def _start(self, mesh: Mesh, requests: Sequence[_Request]) -> None:
        net = connections(mesh)
        started = net.collectives_started
        calls = list(dict.fromkeys(x.call for x in requests))
        try:
            while calls:
                call = calls.pop(0)
                self._exchanges[call].start(x.wish for x in requests if x.call == call)
        finally:
            if calls:  # The other ranks go on to collectives that this one will never start.
                net.lose_step()
            if net.in_step:  # A rank that repeats its round states the count that it had before.
                net.collectives_started = started
