"""Shared memory and pipes between the CPU ranks of one host."""

import contextlib
import enum
import itertools
import mmap
import os
import select
import struct
import time
import weakref
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fshard.utils.errors import FshardError

_ALIGNMENT = 64
_CROWD = 64
"""With more blocks than this in flight, only one allocation in so many looks for released ones."""


class Arena:
    """Memory that one rank writes, after `allocate`, and that the others read and `release`.

    It is a sparse file, so only what has been in flight at once takes memory. A block begins with a
    byte for each rank, which is set until that rank has read it.
    """

    def __init__(self, descriptor: int, ranks: int) -> None:
        self.memory = mmap.mmap(descriptor, 0)
        self.memory.madvise(mmap.MADV_DONTDUMP)
        self._header = _aligned(ranks)
        self._blocks: list[tuple[int, int]] = []
        self._allocations = self._cursor = 0

    def allocate(self, nbytes: int, readers: Iterable[int]) -> int:
        """The offset of `nbytes` that stay as written until each of `readers` has released them."""
        self._allocations += 1
        if len(self._blocks) <= _CROWD or not self._allocations % _CROWD:
            self._blocks, self._cursor = list(filter(self._is_unread, self._blocks)), 0
        size, blocks, at = self._header + _aligned(nbytes), self._blocks, self._cursor
        start = blocks[at - 1][1] if at else 0
        while at < len(blocks) and start + size > blocks[at][0]:
            start, at = blocks[at][1], at + 1
        if start + size > len(self.memory):
            raise FshardError(
                "More is in flight between ranks than this host has memory. Lower the Schedule's "
                "prefetch, or set FSHARD_SHARED_MEMORY=0."
            )
        blocks.insert(at, (start, start + size))
        self._cursor = at + 1
        self.memory[start : start + self._header] = bytes(self._header)
        for reader in readers:
            self.memory[start + reader] = 1
        return start + self._header

    def release(self, offset: int, reader: int) -> None:
        """Call it once torch has read the block: retaking the GIL orders those reads before it."""
        self.memory[offset - self._header + reader] = 0

    def clear(self) -> None:
        """Frees every block. Call it when no rank is reading."""
        self._blocks, self._cursor = [], 0

    def _is_unread(self, block: tuple[int, int]) -> bool:
        return self.memory.find(b"\1", block[0], block[0] + self._header) >= 0


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


_MESSAGE = struct.Struct("qq")
_EPOCH = 2**40
"""The turns of offsets between two restarts, at most. The first of them stands for a hang-up."""


class Topic(enum.IntEnum):
    """Each has its own turns, so ranks that are out of step never take a digest for an offset."""

    OFFSET = 0
    DIGEST = 1


class PipeChannel:
    """Numbers sent through a pipe to and from each peer.

    A message costs a fraction of one on gloo, and a pipe still shows that its far end has died.
    On each topic, two ranks `send` in the same order. A message's place in that order is its turn.
    A dead or late peer causes an `OSError`. After a timeout, the pipes of that peer are closed.
    """

    def __init__(self, outgoing: Mapping[int, int], incoming: Mapping[int, int]) -> None:
        self._outgoing = {peer: os.dup(pipe) for peer, pipe in outgoing.items()}
        self._senders = {os.dup(pipe): peer for peer, pipe in incoming.items()}
        self._open = {*self._outgoing.values(), *self._senders}
        for pipe in self._open:
            os.set_blocking(pipe, False)
        weakref.finalize(self, _close_all, self._open).atexit = False  # A handler may yet gather.
        self._sent, self._expected = (
            {(p, topic): itertools.count(topic, len(Topic)) for p in outgoing for topic in Topic}
            for _ in range(2)
        )
        self._arrived: dict[tuple[int, int], int] = {}
        self._unread: dict[int, list[bytes]] = {peer: [] for peer in incoming}
        self._first = -_EPOCH
        self.restart()

    def hang_up(self) -> None:
        """Makes each peer's wait for an offset fail, until all `restart`."""
        for peer in list(self._outgoing):
            with contextlib.suppress(OSError):
                self._write(peer, self._first, 0, 5)

    def restart(self) -> None:
        """Forgets the offsets so far. All ranks call it, when none is sending any."""
        self._first += _EPOCH
        for peer in self._unread:
            self._sent[peer, Topic.OFFSET] = itertools.count(self._first + len(Topic), len(Topic))
        self._arrived = {key: x for key, x in self._arrived.items() if key[1] % len(Topic)}

    def send(self, peer: int, topic: Topic, number: int, seconds: float) -> int:
        """Sends `number`, and returns the turn under which to `take` the peer's."""
        return self._write(peer, next(self._sent[peer, topic]), number, seconds)

    def _write(self, peer: int, turn: int, number: int, seconds: float) -> int:
        deadline = time.monotonic() + seconds
        while peer in self._outgoing:
            try:
                os.write(self._outgoing[peer], _MESSAGE.pack(turn, number))
                return turn
            except BlockingIOError:
                self._listen(peer, deadline, full=True)
        raise ConnectionError

    def expect(self, peer: int, topic: Topic) -> int:
        """The turn of the peer's next number, for a topic on which that may come before ours."""
        return next(self._expected[peer, topic])

    def take(self, peer: int, turn: int, seconds: float) -> int:
        deadline = time.monotonic() + seconds
        self._parse(peer)
        while (peer, turn) not in self._arrived:
            hung_up = turn % len(Topic) == Topic.OFFSET and (peer, self._first) in self._arrived
            if hung_up or peer not in self._outgoing or peer not in self._senders.values():
                raise ConnectionError
            self._listen(peer, deadline)
        return self._arrived.pop((peer, turn))

    def _listen(self, awaited: int, deadline: float, *, full: bool = False) -> None:
        """Waits for any message, or for room in a `full` pipe. Emptying all avoids a deadlock."""
        poller = select.poll()
        for pipe in self._senders:
            poller.register(pipe, select.POLLIN)
        if full:
            poller.register(self._outgoing[awaited], select.POLLOUT)
        ready = poller.poll(1000 * min(max(deadline - time.monotonic(), 0), 3600))
        if not ready and time.monotonic() >= deadline:
            self._close(awaited)  # So the late rank learns of it.
            raise TimeoutError("timed out")
        for pipe in self._senders.keys() & dict(ready):
            peer = self._senders[pipe]
            # In one call, so that no interrupt can come between reading a vote and keeping it.
            self._unread[peer].extend(map(os.read, [pipe], [512 * _MESSAGE.size]))
            if not self._unread[peer][-1]:
                del self._senders[pipe]
            self._parse(peer)

    def _parse(self, peer: int) -> None:
        for data in self._unread[peer]:
            for turn, number in _MESSAGE.iter_unpack(data):
                self._arrived[peer, turn] = number
        self._unread[peer].clear()

    def _close(self, peer: int) -> None:
        incoming = [pipe for pipe, sender in self._senders.items() if sender == peer]
        for pipe in [self._outgoing.pop(peer), *incoming]:
            self._senders.pop(pipe, None)
            self._open.remove(pipe)
            os.close(pipe)


class SharedMemory(NamedTuple):
    arenas: list[Arena]
    """By rank."""
    pipes: PipeChannel


def _close_all(pipes: set[int]) -> None:
    for pipe in pipes:
        os.close(pipe)
