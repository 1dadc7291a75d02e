"""The operation that runs some steps on one tile of rows after another."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from fshard.plan.ir.graph import Program, Value
from fshard.plan.passes.tiling import rules
from fshard.plan.passes.tiling.body import write_body
from fshard.plan.passes.tiling.rules import Rows, Space
from fshard.plan.passes.tiling.tiles import Sizes, Slot, Step, Tile


@dataclass(frozen=True, eq=False)
class RowLoop:
    """Takes the whole `operands`, and gives the whole `results`, sums in 32 bits at least.

    A tile has at most `rows` rows.
    """

    steps: tuple[Step, ...]
    results: tuple[Slot, ...]
    rows: int
    is_head: bool

    __name__ = "row_loop"

    @functools.cached_property
    def operands(self) -> list[Slot]:
        made = {slot for step in self.steps for slot in step.outs}
        reads = (slot for step in self.steps for slot in step.reads)
        return [slot for slot in dict.fromkeys(reads) if slot not in made]

    @functools.cached_property
    def is_dynamic(self) -> bool:
        return any(slot.value.symbolic for step in self.steps for slot in step.slots)

    @functools.cached_property
    def spaces(self) -> list[Space]:
        return list(dict.fromkeys(space for step in self.steps for space in step.spaces))

    @functools.cached_property
    def base(self) -> Space:
        """The rows that it goes through.

        If the loss reads only `logits[:, :-1]`, the other rows' gradients are zeros. Then those
        logits need not be computed, and no slice need be copied.
        """
        base: Space = ()
        while len(deeper := {x[: len(base) + 1] for x in self.spaces if len(x) > len(base)}) == 1:
            if not self._needs_only(candidate := deeper.pop()):
                break
            base = candidate
        return base

    def _needs_only(self, space: Space) -> bool:
        """Whether rows outside `space` give zeros to every result."""
        inside, padded, zeros = set[Value](), set[Value](), set[Value]()
        for step in self.steps:
            op, within = step.op, [len(other) >= len(space) for other in step.spaces]
            if rules.gives_zeros(op):
                zeros.update(op.outs)
            if within[-1]:
                inside.update(op.outs)
            elif rules.is_linear(op, padded | inside if any(within) else padded, zeros):
                padded.update(op.outs)
        return all(slot.value in inside or slot.value in padded for slot in self.results)

    @property
    def count(self) -> int:
        """How many rows it has, as recorded."""
        return self._count(Sizes())

    def _count(self, sizes: Sizes) -> int:
        if self.base:
            return sizes.pick(self.base[-1]).length
        slot = next(x for step in self.steps for x in step.slots if isinstance(x.role, Rows))
        if slot.rows.space:
            return math.prod(sizes.pick(slot.rows.space[0])[:3])
        return math.prod(sizes.shape(slot.like)[dim] for dim in slot.rows.dims)

    def tiles(self, sizes: Sizes) -> Iterator[Tile]:
        rows = range(self._count(sizes))
        for start in rows[:: self.rows]:
            yield Tile(rows[start : start + self.rows], self.base, sizes)

    def heights(self, tile: Tile) -> tuple[int, ...]:
        """How many rows a tile has in each of the `spaces`. Tiles with the same share a body."""
        return tuple(len(tile.span(space)) for space in self.spaces)

    def body(self, heights: Sequence[int], *, compiled: bool = False) -> Program:
        """What runs for one tile. It takes the `Tile`, the operands and then the results.

        A plan counts the plain body, which works in place. Inductor gets the `compiled` one.
        """
        by_space = dict(zip(self.spaces, heights, strict=True))
        parts = self.steps, self.operands, self.results
        return write_body(*parts, by_space, self.base, compiled=compiled)

    @functools.cached_property
    def bodies(self) -> Sequence[Program]:
        turns = Counter(map(self.heights, self.tiles(Sizes())))
        return [dataclasses.replace(self.body(each), turns=n) for each, n in turns.items()]

    def in_chunks_of(self, most: int) -> "RowLoop":
        """The loop with the fewest tiles of at most so many rows, which are as even as can be."""
        turns = -(-self.count // most)
        return dataclasses.replace(self, rows=-(-self.count // turns) if turns > 1 else most)

    def giving(self, values: Collection[Value]) -> "RowLoop":
        """The loop with only these of its results, and the steps that they need."""
        results = tuple(slot for slot in self.results if slot.value in values)
        needed, steps = set(results), list[Step]()
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outs):
                needed.update(step.reads)
                steps.append(step)
        return dataclasses.replace(self, steps=tuple(reversed(steps)), results=results)
