"""The connections over which ranks agree: the edges of a binary tree, so three a rank at most.

Each edge is a gloo group of two. One group of all ranks would connect every pair or, if it were
made lazily, could wait for ever on a rank that has died. And a timeout closes a whole group, which
would leave no way to tell the other neighbours who was late.
"""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from fshard.distributed.shm import PipeChannel, Topic

Incoming = Callable[[timedelta], int]
"""Waits, for at most so long, for one number."""


def parent_and_children(rank: int, size: int) -> tuple[int, list[int]]:
    """Ranks 0 and 1 are each other's parents, so that two ranks agree in a single exchange."""
    parent = 1 - rank if rank < 2 else rank // 2 - 1
    return parent, [child for child in (2 * rank + 2, 2 * rank + 3) if child < size]


class Link(Protocol):
    """Carries 64-bit numbers, in order, to and from one neighbour.

    Sending to a rank that has gone does nothing: waiting for its answer is what fails.
    """

    def send(self, number: int) -> None: ...

    def expect(self) -> Incoming: ...

    def flush(self, timeout: timedelta) -> None:
        """Waits until all that was sent has left."""


class ByteLink(Link, Protocol):
    """A link that carries bytes too."""

    def send_bytes(self, data: bytes) -> None: ...

    def expect_bytes(self, count: int) -> Callable[[timedelta], bytes | bytearray]: ...


class SocketLink:
    """A `ByteLink` between processes. Both ends make it at once, through the job's `store`."""

    def __init__(self, store: Any, rank: int, peer: int, timeout: timedelta) -> None:
        edge = PrefixStore(f"{min(rank, peer)}-{max(rank, peer)}", store)
        self._peer = int(peer > rank)
        self._group: Any = dist.ProcessGroupGloo(edge, 1 - self._peer, 2, timeout)
        self._sending: list[Any] = []

    def send(self, number: int) -> None:
        self.send_bytes(number.to_bytes(8, signed=True))

    def expect(self) -> Incoming:
        incoming = self.expect_bytes(8)
        return lambda timeout: int.from_bytes(incoming(timeout), signed=True)

    def send_bytes(self, data: bytes) -> None:
        with contextlib.suppress(RuntimeError):
            self._sending.append(self._post(self._group.send, bytearray(data)))

    def expect_bytes(self, count: int) -> Callable[[timedelta], bytearray]:
        data = bytearray(count)
        work = self._post(self._group.recv, data)

        def wait(timeout: timedelta) -> bytearray:
            work.wait(timeout)
            return data

        return wait

    def flush(self, timeout: timedelta) -> None:
        while self._sending:
            with contextlib.suppress(RuntimeError):
                self._sending.pop().wait(timeout)

    def _post(self, act: Callable[..., Any], data: bytearray) -> Any:
        return act([torch.frombuffer(data, dtype=torch.uint8)], self._peer, 0)


class PipeLink:
    """A link between CPU ranks of one host, at a fraction of a socket's cost."""

    def __init__(self, channel: PipeChannel, peer: int, timeout: timedelta) -> None:
        self._channel, self._peer, self._seconds = channel, peer, timeout.total_seconds()

    def send(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self._channel.send(self._peer, Topic.DIGEST, number, self._seconds)

    def expect(self) -> Incoming:
        turn = self._channel.expect(self._peer, Topic.DIGEST)
        return lambda timeout: self._channel.take(self._peer, turn, timeout.total_seconds())

    def flush(self, timeout: timedelta) -> None:
        pass
