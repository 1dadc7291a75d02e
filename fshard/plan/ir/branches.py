"""Alternatives within one plan, of which each call runs one.

A `Gate` passes its tensor on in one case, and in the others gives `SKIPPED`. An operation that
reads what was skipped is skipped too, up to the `merge` that picks the chosen branch's result. So
the branches stay in one straight line, and the passes need not know about them. Case 0 is the
general one, and is what a plan's figures describe.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fshard.plan.ir.graph import Op, Value

SKIPPED = object()


@dataclass(frozen=True)
class Gate:
    case: int

    def __call__(self, x: Any, chosen: int) -> Any:
        return x if chosen == self.case else SKIPPED


def merge(general: Any, chosen: int, *others: Any) -> Any:
    return others[chosen - 1] if chosen else general


def cases(ops: Sequence[Op]) -> dict[Value, int]:
    """The case of each value that only one branch computes."""
    found: dict[Value, int] = {}
    for op in ops:
        if isinstance(op.target, Gate):
            found[op.outs[0]] = op.target.case
        elif found and (guard := condition(op, found.__contains__)):
            found.update(dict.fromkeys(op.outs, found[guard]))
    return found


def condition(op: Op, is_gated: Callable[[Value], bool]) -> Value | None:
    """A value that `op` reads, and that has been skipped if `op` is to be."""
    return None if op.call is None or op.target is merge else next(filter(is_gated, op.reads), None)
