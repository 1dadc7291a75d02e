"""Where a program's values are made, read and written."""

import bisect
from collections import defaultdict

from fshard.plan.ir.graph import Op, Program, Value


class Flow:
    """An index of one program. Positions are those of its operations."""

    def __init__(self, program: Program) -> None:
        self.made: dict[Value, int] = {}
        self.readers: dict[Value, list[int]] = defaultdict(list)
        self._roots: dict[Value, Value] = {}
        self._writes: dict[Value, list[int]] = {}
        self._last_use: dict[Value, int] = {}
        roots = self._roots
        for i, op in enumerate(program.ops):
            for value in op.reads:
                self.readers[value].append(i)
                self._last_use[roots.get(value, value)] = i
            for place in op.writes:
                self._writes.setdefault(self.root(op.reads[place]), []).append(i)
            for value in op.outs:
                self.made[value] = i
                if op.base is not None:
                    roots[value] = self.root(op.reads[op.base])

    def root(self, value: Value) -> Value:
        return self._roots.get(value, value)

    def is_written(self, value: Value, after: int = -1) -> bool:
        """Whether the storage of `value` changes in place, past position `after`."""
        writes = self._writes.get(self.root(value))
        return writes is not None and writes[-1] > after

    def last_use(self, value: Value) -> int:
        """The last position that reads any view of the storage of `value`; -1 if none does."""
        return self._last_use.get(self.root(value), -1)

    def ready(self, op: Op, at: int) -> int:
        """The first position at which `op`, now `at` that one, would read the same data."""
        latest = -1
        for value in op.reads:
            writes = self._writes.get(self.root(value), ())
            earlier = bisect.bisect_left(writes, at)
            latest = max(latest, self.made.get(value, -1), writes[earlier - 1] if earlier else -1)
        return latest + 1

    def deadline(self, op: Op, at: int) -> int | None:
        """The first position past `at` that needs the results of `op` or changes what it reads."""
        found = [self.readers[value][0] for value in op.outs if self.readers[value]]
        for value in op.reads:
            writes = self._writes.get(self.root(value), ())
            found += writes[bisect.bisect_right(writes, at) :][:1]
        return min(found, default=None)
