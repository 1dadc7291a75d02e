"""Messages between ranks of one process, in place of gloo's sockets."""

import ctypes
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from torch import Tensor

from fshard.distributed.in_process.turns import Rank


class _Box:
    def __init__(self) -> None:
        self.messages: dict[tuple[int, int, int], Any] = {}
        """By sender, receiver and the count of earlier ones between the two."""
        self.closed: set[int] = set()
        self.ranks: dict[int, Rank] = {}


class _Work(NamedTuple):
    wait: Callable[[timedelta], object]


class Port:
    """One rank's connections to the others of `members` that open a port of the same `name`.

    A peer is a place in `members`. With `send` and `recv`, it serves as a process group.
    """

    def __init__(self, rank: Rank, name: object, members: Sequence[int]) -> None:
        self.rank, self._name, self._own = rank, name, members.index(rank.number)
        self._box: _Box = rank.turns.mail.setdefault(name, _Box())
        self._box.ranks[self._own] = rank
        self._sent = defaultdict[int, int](int)
        self._expected = defaultdict[int, int](int)
        self._serials = itertools.count()

    def another(self, members: Sequence[int]) -> "Port":
        """A new port. All ranks must call this together, each with the members of its own group."""
        return Port(self.rank, (self._name, next(self._serials), tuple(members)), members)

    def post(self, peer: int, message: object) -> None:
        self._sent[peer] += 1
        self._box.messages[self._own, peer, self._sent[peer]] = message

    def expect(self, peer: int) -> Callable[[timedelta], Any]:
        """A function that waits for the peer's next message. It fails as a wait in gloo does."""
        self._expected[peer] += 1
        box, key = self._box, (peer, self._own, self._expected[peer])

        def settled() -> bool:
            gone = peer in box.ranks and box.ranks[peer].ended
            return key in box.messages or gone or peer in box.closed or self._own in box.closed

        def wait(timeout: timedelta) -> Any:
            if not self.rank.turns.wait(settled, timeout.total_seconds()):
                raise RuntimeError("timed out")
            if key not in box.messages:
                raise RuntimeError("the connection is closed")
            return box.messages.pop(key)

        return wait

    def close(self) -> None:
        self._box.closed.add(self._own)

    # A wire is no part of the program, so these two copy in a way that torch's modes do not see.
    def send(self, xs: Sequence[Tensor], peer: int, tag: int) -> _Work:
        self.post(peer, bytes((ctypes.c_char * xs[0].nbytes).from_address(xs[0].data_ptr())))
        return _Work(lambda _: None)

    def recv(self, xs: Sequence[Tensor], peer: int, tag: int) -> _Work:
        incoming = self.expect(peer)

        def wait(timeout: timedelta) -> None:
            if len(data := incoming(timeout)) != xs[0].nbytes:
                raise RuntimeError(f"{len(data)} bytes came in place of {xs[0].nbytes}")
            ctypes.memmove(xs[0].data_ptr(), data, len(data))

        return _Work(wait)


class MailLink:
    """A link of the agreement's tree."""

    def __init__(self, port: Port, peer: int) -> None:
        self._port, self._peer = port, peer

    def send(self, number: int) -> None:
        self._port.post(self._peer, number)

    def expect(self) -> Callable[[timedelta], int]:
        return self._port.expect(self._peer)

    def send_bytes(self, data: bytes) -> None:
        self._port.post(self._peer, data)

    def expect_bytes(self, count: int) -> Callable[[timedelta], bytes]:
        return self._port.expect(self._peer)

    def flush(self, timeout: timedelta) -> None:
        pass
