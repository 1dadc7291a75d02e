"""Shows in a profile where each operation of a plan came from.

A plan runs none of the user's Python, so neither their `record_function` ranges nor their modules
would appear. While the profiler is on, a second version of the plan's code opens a range for each.
"""

from collections.abc import Sequence
from typing import Any

from torch.profiler import record_function

from fshard.plan.ir.graph import Op, Value
from fshard.plan.runtime.codegen import Source


class Ranges:
    """The profiler's ranges that are open. One that the passes have split is entered again."""

    def __init__(self) -> None:
        self._open: list[record_function] = []

    def move_to(self, names: tuple[str, ...]) -> None:
        while tuple(x.name for x in self._open) != names[: len(self._open)]:
            self._open.pop().__exit__(None, None, None)
        self._open += [record_function(name).__enter__() for name in names[len(self._open) :]]


def profiled(
    source: Source, inputs: Sequence[Value], ops: Sequence[Op], lines: Sequence[str], ranges: Ranges
) -> Any:
    """The function of `lines`, with each inside the ranges of its operation."""
    enter = source.constant(ranges.move_to)
    ranged = (f"{enter}({_names(op)!r}); {line}" for op, line in zip(ops, lines, strict=True))
    return source.define(source.reporting(inputs, ranged))


def _names(op: Op) -> tuple[str, ...]:
    if op.bodies:  # Their own operations name the modules.
        return op.ranges
    suffix = " (backward)" if op.backward else ""
    return (*op.ranges, *(name + suffix for name in op.modules))
