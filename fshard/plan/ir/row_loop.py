"""A program that is run on one chunk of rows after another."""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from fshard.plan.ir.graph import Program, Value

ROWS = -1
"""Stands in the shapes of a loop's body for the size of a chunk."""


class Part(enum.Enum):
    """What one turn of a loop takes of an operand, or gives of a result."""

    WHOLE = enum.auto()
    """All of an operand. Such a result starts as zeros, and the body adds to it in place."""
    CHUNK = enum.auto()
    """The chunk's rows."""
    INDEXED = enum.auto()
    """The rows that the chunk of the index names. The others of such a result are zeros."""


@dataclass(frozen=True, eq=False)
class RowLoop:
    """A loop over the `count` rows of its first operand, `rows` at a time.

    `template` takes a part of each operand, and then the `WHOLE` results. It returns the parts of
    the others. If any part is `INDEXED`, the second operand is the index.
    """

    template: Program
    operands: tuple[Part, ...]
    results: tuple[Part, ...]
    count: int
    rows: int

    __name__ = "row_loop"

    def in_chunks_of(self, most: int) -> "RowLoop":
        """The loop with the fewest chunks of at most so many rows, which are as even as can be."""
        turns = max(-(-self.count // most), 1)
        return dataclasses.replace(self, rows=-(-self.count // turns) if turns > 1 else most)

    @functools.cached_property
    def bodies(self) -> Sequence[Program]:
        whole, rest = divmod(self.count, self.rows)
        last = [_resized(self.template, rest)] if rest or not whole else []
        return [_resized(self.template, self.rows)] * whole + last


def _resized(template: Program, rows: int) -> Program:
    @functools.cache
    def resized(value: Value) -> Value:
        return dataclasses.replace(
            value, shape=tuple(rows if n == ROWS else n for n in value.shape)
        )

    ops = (
        op._replace(reads=tuple(map(resized, op.reads)), outs=tuple(map(resized, op.outs)))
        for op in template.ops
    )
    return Program(tuple(map(resized, template.inputs)), tuple(ops))
