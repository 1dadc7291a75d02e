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


class _Incoming(NamedTuple):
    """A message that is expected, and the tensor to fill with it, if any."""

    box: _Box
    key: tuple[int, int, int]
    target: Tensor | None

    def is_settled(self) -> bool:
        box, (peer, own, _) = self.box, self.key
        gone = peer in box.ranks and box.ranks[peer].ended
        return self.key in box.messages or gone or peer in box.closed or own in box.closed

    def wait(self, timeout: timedelta) -> Any:
        """The message. This fails as a wait in gloo does."""
        if not self.box.ranks[self.key[1]].wait(self.is_settled, timeout.total_seconds()):
            raise RuntimeError("timed out")
        if self.key not in self.box.messages:
            raise RuntimeError("the connection is closed")
        message, x = self.box.messages.pop(self.key), self.target
        if x is not None:
            _memory(x)[:] = message
        return message


class _Sent:
    @staticmethod
    def wait(timeout: timedelta) -> None:
        pass


def _memory(x: Tensor) -> Any:
    """The bytes of `x`. A wire is no part of the program, so torch's modes must not see a copy."""
    return memoryview((ctypes.c_char * x.nbytes).from_address(x.data_ptr())).cast("B")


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

    def expect(self, peer: int, target: Tensor | None = None) -> _Incoming:
        self._expected[peer] += 1
        return _Incoming(self._box, (peer, self._own, self._expected[peer]), target)

    def close(self) -> None:
        self._box.closed.add(self._own)

    def send(self, xs: Sequence[Tensor], peer: int, tag: int) -> type[_Sent]:
        self.post(peer, bytes(_memory(xs[0])))
        return _Sent

    def recv(self, xs: Sequence[Tensor], peer: int, tag: int) -> _Incoming:
        return self.expect(peer, xs[0])


class MailLink:
    """A link of the agreement's tree."""

    def __init__(self, port: Port, peer: int) -> None:
        self._port, self._peer = port, peer

    def send(self, number: int) -> None:
        self._port.post(self._peer, number)

    def expect(self) -> Callable[[timedelta], int]:
        return self._port.expect(self._peer).wait

    def send_bytes(self, data: bytes) -> None:
        self._port.post(self._peer, data)

    def expect_bytes(self, count: int) -> Callable[[timedelta], bytes]:
        return self._port.expect(self._peer).wait

    def flush(self, timeout: timedelta) -> None:
        pass
