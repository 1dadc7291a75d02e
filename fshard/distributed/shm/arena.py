"""Memory that one process writes and the others of its host read.

It is a sparse file, so only what has been in flight at once takes memory. A block begins with a
byte for each rank, which is set until that rank has read it.
"""

import mmap
from collections.abc import Iterable

from fshard.utils import FshardError

_ALIGNMENT = 64
_CROWD = 64
"""With more blocks than this in flight, only one claim in so many looks for released ones."""


class Arena:
    """One rank's memory. Its owner calls `allocate`, and each reader `release`."""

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
