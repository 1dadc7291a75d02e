"""The order in which an earlier call used its weights, and a cursor that follows it.

An order is only a hint. A wrong one costs time, and never a value.
"""

import bisect
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

Key = tuple[int, str]
"""A leaf's place among those of a call, and the name of the dtype in which it is gathered."""
Bucket = tuple[Key, ...]


@dataclass(frozen=True)
class Order:
    buckets: tuple[Bucket, ...] = ()

    @functools.cached_property
    def _places(self) -> dict[Key, list[int]]:
        found: dict[Key, list[int]] = {}
        for place, bucket in enumerate(self.buckets):
            for key in bucket:
                found.setdefault(key, []).append(place)
        return found

    def find(self, key: Key, after: int) -> int | None:
        """The next bucket that holds `key`. The search wraps round, as generation does."""
        places = self._places.get(key)
        return None if places is None else places[bisect.bisect(places, after) % len(places)]


def bucketed(uses: Iterable[Key], size: Callable[[Key], int], most: float) -> Order:
    """`uses` in buckets of about `most` bytes. One that is nearly empty takes any next weight."""
    buckets: list[dict[Key, None]] = []
    held = 0
    for key in uses:
        if buckets and key in buckets[-1]:
            continue
        if not buckets or (held + size(key) > most and held > most / 8):
            buckets.append({})
            held = 0
        buckets[-1][key] = None
        held += size(key)
    return Order(tuple(map(tuple, buckets)))


class Cursor:
    """Says which buckets to hold at each use, and notes the uses for the next call's order.

    `neighbours(key)` is the bucket to gather for a weight that the order lacks.
    """

    def __init__(self, order: Order, prefetch: float, neighbours: Callable[[Key], Bucket]) -> None:
        self._order, self._neighbours = order, neighbours
        self._span = 1 + int(min(prefetch, len(order.buckets)))
        self._at, self._current = -1, frozenset[Key]()
        self._window: tuple[Bucket, ...] = ()
        self.uses: list[Key] = []

    def window(self, key: Key) -> tuple[Bucket, ...]:
        """The bucket of `key`, and others worth holding. The same object until the cursor moves."""
        if key not in self.uses[-1:]:
            self.uses.append(key)
        if key not in self._current:
            at = self._order.find(key, self._at)
            if at is None:
                self._window = self._neighbours(key), *self._window[: self._span]
            else:
                self._at, self._window = at, self._order.buckets[at : at + self._span]
            self._current = frozenset(self._window[0])
        return self._window
