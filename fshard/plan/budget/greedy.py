"""Lowers a program's peak one move at a time, by the move that costs least per byte.

The moves do not depend on the budget, which only says where to stop. So a larger budget never
recomputes more.
"""

import heapq
import itertools
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fshard.plan.analysis.cost_model import work
from fshard.plan.analysis.peaks import own_peak
from fshard.plan.budget.footprint import Needs
from fshard.plan.budget.liveness import Graph, Lifetimes, Trial, Unit
from fshard.plan.ir.graph import Op, Program, Value
from fshard.plan.passes.ordered import is_reproducible
from fshard.plan.passes.tiling.loop import RowLoop
from fshard.plan.passes.tiling.tile_rows import FEWEST_ROWS

_FLOPS_PER_BYTE = {False: 16, True: 256}
"""About how many operations of a product take as long as moving one byte, by 16-bit or not."""
_LONGEST = 32
"""The most units that one move repeats."""


def cost(ops: Iterable[Op]) -> float:
    """The time of some operations, in bytes moved. Attention runs at half a product's rate."""
    total = 0.0
    for op in ops:
        if op.bodies:
            total += sum(body.turns * cost(body.ops) for body in op.bodies)
        else:
            kernel = work(op)
            flops = 2 * kernel.flops if kernel.attention else kernel.flops
            total += kernel.nbytes + flops / _FLOPS_PER_BYTE[kernel.half]
    return total


class _Halving(NamedTuple):
    """A loop with tiles of half the size, the bytes that this frees, and what it costs."""

    loop: RowLoop
    freed: int
    cost: float


class Greedy:
    """`when` says before which position each unit is repeated, and `loops` has the smaller ones.
    `spent` is the `cost` of all that."""

    def __init__(self, graph: Graph, needs: Needs) -> None:
        self.graph, self._memory = graph, Lifetimes(graph, needs)
        self.when = self._memory.when
        self.loops: dict[int, RowLoop] = {}
        self.spent = 0.0
        units = dict.fromkeys(graph.units.values())
        self._costs = {unit: cost(graph.ops[i] for i in unit.places) for unit in units}
        self._saved = {unit: unit.first_late for unit in units if unit.first_late is not None}
        """What backward reads, itself or to recompute from, and where it first does."""
        self._halvings: dict[RowLoop, _Halving] = {}
        self._may_halve = not is_reproducible(Program((), tuple(graph.ops)))

    @property
    def peak(self) -> int:
        return int(self._memory.needs.max())

    def moves(self) -> Iterator[float]:
        """Gives the cost per byte of the next move, and then makes it, until none helps."""
        ties, progress = itertools.count(), True
        while progress:
            progress, at = False, -1
            queue: list[tuple[float, int, int, Unit]] = []
            idle = [unit for unit in self._saved if unit not in self.when]
            while True:
                if at != (at := int(self._memory.needs.argmax())):
                    for unit in [unit for unit in idle if self._spans_gap(unit, at)]:
                        heapq.heappush(queue, (0, unit.places[0], next(ties), unit))
                    idle = [unit for unit in idle if not self._spans_gap(unit, at)]
                half = self._halving(at)
                if half and (not queue or half.cost / half.freed <= queue[0][0]):
                    yield half.cost / half.freed
                    self.loops[at], progress = half.loop, True
                    self._memory.needs[at] -= half.freed
                    self.spent += half.cost
                    continue
                if not queue:
                    break
                unit = heapq.heappop(queue)[-1]
                if not self._spans_gap(unit, at):
                    if unit not in self.when:
                        idle.append(unit)
                    continue
                price, units = self._cheapest(unit, at)
                if units and queue and price > queue[0][0]:
                    heapq.heappush(queue, (price, unit.places[0], next(ties), unit))
                elif units and (trial := self._trial(units, at)):
                    yield price
                    self.spent += sum(self._costs[x] for x in trial.when if x not in self.when)
                    self._memory.accept(trial)
                    for kept in self._save_operands(units):
                        heapq.heappush(queue, (0, kept.places[0], next(ties), kept))
                    progress = True

    def _spans_gap(self, unit: Unit, at: int) -> bool:
        return unit not in self.when and unit.places[-1] < at < self._saved[unit]

    def _save_operands(self, repeated: Iterable[Unit]) -> list[Unit]:
        """The units that are saved from now on, only to repeat these from. They may go in turn."""
        operands = (self.graph.units.get(need) for unit in repeated for need in unit.needs)
        kept = [unit for unit in dict.fromkeys(operands) if unit and unit not in self.when]
        new = [unit for unit in kept if unit not in self._saved]
        self._saved.update((unit, self._due(unit)) for unit in kept)
        return new

    def _cheapest(self, unit: Unit, at: int) -> tuple[float, list[Unit]]:
        """The units to repeat so as to drop `unit`, and their cost per byte freed `at` the peak.

        An operand that is gone by then must be kept instead, or be repeated too, latest first.
        """
        graph, due = self.graph, self._due(unit)
        freed = sum(graph.nbytes(root) for root in unit.made if self._memory.lives(root, at))
        best, spent, units = (math.inf, list[Unit]()), 0.0, list[Unit]()
        kept: dict[Value, int] = {}
        while unit.deadline >= due and len(units) < _LONGEST:
            units.append(unit)
            spent += self._costs[unit]
            for root in (graph.source(need, due) for need in unit.needs):
                if graph.units.get(root) not in self.when and not self._memory.lives(root, at):
                    kept[root] = graph.nbytes(root) if graph.flow.made.get(root, at) < at else 0
            for root in unit.made:
                kept.pop(root, None)
            gain = freed - sum(kept.values())
            if gain > 0 and spent / gain < best[0]:
                best = spent / gain, list(units)
            more = [graph.units[root] for root in kept if root in graph.units]
            if not more or spent >= best[0] * freed:
                break
            unit = max(more, key=lambda other: other.places[-1])
        return best

    def _due(self, unit: Unit) -> int:
        """Where the results of `unit` are first needed in backward."""
        others = (
            self.when.get(other) for root in unit.made for other in self.graph.dependents[root]
        )
        return min(filter(None, (unit.first_late, *others)))

    def _trial(self, units: Sequence[Unit], at: int) -> Trial | None:
        """The move, if it frees memory `at` the peak and overall, and makes no new peak."""
        graph, changed = self.graph, dict[Unit, int]()
        when, due = ChainMap(changed, self.when), self._due(units[0])
        pending = [(unit, due) for unit in units]
        while pending:
            unit, due = pending.pop()
            if unit in when and when[unit] <= due:
                continue
            due = due if unit in when or not self._is_needed(unit) else min(due, self._due(unit))
            if not unit.places[-1] < due <= unit.deadline:
                return None
            changed[unit] = due
            earlier = filter(None, map(graph.units.get, unit.needs))
            pending += [(other, due) for other in earlier if other in when or other in units]
        old, trial = self._memory.needs, self._memory.trial(changed)
        if trial.needs[at] >= old[at] or trial.needs.max() > old[at]:
            return None
        if trial.needs.sum() >= old.sum():  # Such as keeping an embedding's table for its rows.
            return None
        return trial

    def _is_needed(self, unit: Unit) -> bool:
        others = (other for root in unit.made for other in self.graph.dependents[root])
        return unit.first_late is not None or any(other in self.when for other in others)

    def _halving(self, at: int) -> _Halving | None:
        """The move that halves the tiles of the loop `at` the peak, if there is one."""
        loop = self.loops.get(at, self.graph.ops[at].target)
        if not isinstance(loop, RowLoop) or not self._may_halve:
            return None
        if loop not in self._halvings:
            self._halvings[loop] = _halved(loop)
        return self._halvings[loop] if self._halvings[loop].freed > 0 else None


def _halved(loop: RowLoop) -> _Halving:
    rows = -(-min(loop.rows, loop.count) // 2)
    smaller = loop.in_chunks_of(rows) if rows >= FEWEST_ROWS else loop
    old, new = (max(map(own_peak, x.bodies)) for x in (loop, smaller))
    before, after = (sum(body.turns * cost(body.ops) for body in x.bodies) for x in (loop, smaller))
    return _Halving(smaller, old - new, after - before)
