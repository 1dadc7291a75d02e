"""Plans a step for each way of gathering its weights, and picks the fastest that fits.

How far to prefetch and which weights to keep change the collectives, so all ranks must use the same
rung of one short ladder. Prefetching further also lets backward recompute products, whose weights
are then at hand.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fshard.core.comm_op import CommOp
from fshard.core.mesh import Mesh
from fshard.plan.analysis import timeline
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.analysis.hardware import GPUS, NCCL_SHARE, Cluster, Cores
from fshard.plan.analysis.summary import Choice, Summary, summarize
from fshard.plan.budget.footprint import footprint
from fshard.plan.budget.greedy import Greedy
from fshard.plan.budget.liveness import Graph
from fshard.plan.budget.rewrite import replayed
from fshard.plan.ir.graph import Program, Start, Value, rearranged
from fshard.plan.ir.row_loop import RowLoop
from fshard.plan.ir.verify import name
from fshard.plan.passes import pipeline
from fshard.plan.schedule import Schedule, with_defaults
from fshard.utils.errors import FshardError

LADDER: Sequence[tuple[float, float]] = (
    *((prefetch, 1) for prefetch in (1, 2)),
    *((prefetch, 0) for prefetch in (1, 2, 4, 8, 0)),
    *((2, share) for share in (0.75, 0.5, 0.25)),
)
"""Buckets of prefetch, and the share of the gathered weights to keep. Ties go to the earlier."""
_FOR_OVERLAP = 2
"""Prefetching further than this only serves recomputation."""


class Candidate(NamedTuple):
    program: Program
    summary: Summary
    needs: int
    seconds: float
    """Infinite if it does not fit."""


class Search:
    """`seconds` has the estimated time of each rung. A plan is made again when it is asked for."""

    def __init__(
        self,
        recorded: Program,
        schedule: Schedule,
        donated: Collection[Value] = (),
        *,
        compiled: bool = False,
        machine: tuple[timeline.Machine, float] | None = None,
    ) -> None:
        assert schedule.memory is not None
        self._schedule, self._budget = schedule, schedule.memory
        self._options = pipeline.Options(schedule, donated, compiled)
        self._shared = pipeline.run(pipeline.SHARED, recorded, *self._options)
        self._machine = machine or _machine(recorded)
        self._weights = _gathered_bytes(self._shared)
        self.seconds: list[float] = []
        self.smallest = self.fastest = self.at(0)
        known: dict[object, float] = {self._schedule_at(0): self.fastest.seconds}
        for rung in range(len(LADDER)):
            if (key := self._schedule_at(rung)) not in known:
                found = self.at(rung)
                known[key] = found.seconds
                self.smallest = min(self.smallest, found, key=lambda x: x.needs)
                self.fastest = min(self.fastest, found, key=lambda x: x.seconds)
            self.seconds.append(known[key])

    def at(self, rung: int) -> Candidate:
        schedule = self._schedule_at(rung)
        prefetch, _, keep_bytes = with_defaults(schedule)
        placed = pipeline.run(
            pipeline.PLACING, self._shared, *self._options._replace(schedule=schedule)
        )
        fitted = fit(
            delay_prefetch_past_loss(placed) if prefetch > _FOR_OVERLAP else placed,
            self._budget,
        )
        program = pipeline.finished(fitted.program)
        summary = summarize(program)
        seconds = timeline.simulate(summary, *self._machine).times[-1]
        recomputed = tuple(fitted.recomputed.most_common())
        choice = Choice(self._budget, fitted.needs, prefetch, keep_bytes, recomputed, seconds)
        summary = dataclasses.replace(summary, _choice=choice)
        return Candidate(
            program, summary, fitted.needs, seconds if fitted.needs <= self._budget else math.inf
        )

    def _schedule_at(self, rung: int) -> Schedule:
        """What the user has set stays."""
        (prefetch, share), given = LADDER[rung], self._schedule
        keep = math.inf if share == 1 else int(share * self._weights)
        if not self._weights:
            prefetch, keep = 1, 0
        return dataclasses.replace(
            given,
            prefetch=prefetch if given.prefetch is None else given.prefetch,
            keep_bytes=keep if given.keep_bytes is None else given.keep_bytes,
        )

    @property
    def fits(self) -> bool:
        return self.smallest.needs <= self._budget


def best_rung(seconds: Sequence[Sequence[float]]) -> int:
    """The rung on which the slowest rank is fastest, given each rank's `seconds`."""
    slowest = [max(column) for column in zip(*seconds, strict=True)]
    if min(slowest) == math.inf:
        raise FshardError(
            "Each rank's step fits in the Schedule's memory, but only by gathering weights in ways "
            "that differ, and ranks must gather alike. Raise it a little."
        )
    return slowest.index(min(slowest))


def _gathered_bytes(program: Program) -> int:
    gathers = (
        op for op in program.unrolled() if op.kind == "all_gather" and not op.comm.is_explicit
    )
    sizes = {(op.comm.layouts[0].path, op.comm.layouts[0].tree_id): op.comm_bytes for op in gathers}
    return sum(sizes.values())


def _machine(program: Program) -> tuple[timeline.Machine, float]:
    """What to estimate on, and the share of a collective's time that computation loses."""
    values = (v for op in program.unrolled() for v in op.outs)
    if all(v.device is None or v.device.type == "cpu" for v in values):
        return Cores(), Cores.CROWDING
    comms = (op.comm for op in program.unrolled() if isinstance(op.target, CommOp | Start))
    meshes: list[Mesh] = [comm.mesh.world.full_mesh for comm in comms]
    axes = {name: size for mesh in meshes for name, size in mesh.axes}
    return Cluster(GPUS["h100"], tuple(axes.items())), NCCL_SHARE


# Fits one program into a budget, by choices that are this rank's own: no collective changes.


class Fitted(NamedTuple):
    """The program that was found. If it `needs` more than the budget, it is the smallest."""

    program: Program
    needs: int
    recomputed: Counter[str]


def fit(program: Program, budget: float) -> Fitted:
    needs, recomputed = footprint(program), Counter[str]()
    for subgraph in dict.fromkeys(op.target for op in program.ops if type(op.target) is Program):
        calls = [i for i, op in enumerate(program.ops) if op.target is subgraph]
        if (excess := needs[calls].max() - budget) > 0:
            inner = fit(subgraph, footprint(subgraph).max() - excess)
            swapped = (
                op._replace(target=inner.program) if op.target is subgraph else op
                for op in program.ops
            )
            program = program.running(swapped)
            needs = footprint(program)
            recomputed += inner.recomputed
    best = Fitted(program, int(needs.max()), recomputed)
    if best.needs <= budget:
        return best

    graph = Graph(program)
    greedy, target = Greedy(graph, needs), budget

    def so_far() -> Fitted:
        ops = list(program.ops)
        for i, loop in greedy.loops.items():
            ops[i] = ops[i]._replace(target=loop)
        result = replayed(program.running(ops), graph, greedy.when)
        repeated = (ops[i] for unit in greedy.when for i in unit.places if ops[i].base is None)
        names = Counter(name(op).partition(".")[0] for op in repeated)
        return Fitted(result, int(footprint(result).max()), recomputed + names)

    for _ in greedy.moves():
        if greedy.peak <= target:
            if (found := so_far()).needs <= budget:
                return found
            target = greedy.peak - (found.needs - budget)  # Its model of memory was too low.
    return min(best, so_far(), key=lambda found: found.needs)


# Keeps deep prefetch out of the loss, which is where memory peaks.


def delay_prefetch_past_loss(program: Program) -> Program:
    """Of the gathers that would be in flight during a loop, all but the first start after it.

    They are the last to have started, so the order of collectives stays as it is.
    """
    subgraphs = {op.target for op in program.ops if isinstance(op.target, Program)}
    done: dict[object, Program] = {one: delay_prefetch_past_loss(one) for one in subgraphs}
    program = program.running(
        op._replace(target=done.get(op.target, op.target)) for op in program.ops
    )
    loops = [i for i, op in enumerate(program.ops) if isinstance(op.target, RowLoop)]
    if not loops:
        return program
    flow, idle = Flow(program), list[int]()
    for i in reversed(range(loops[-1])):
        op = program.ops[i]
        if isinstance(op.target, Start | Program):
            of_weights = op.kind == "all_gather" and not op.comm.is_explicit
            if not of_weights or (flow.deadline(op, i) or 0) <= loops[-1]:
                break
            idle.insert(0, i)
    late = {loops[-1] + 1: [program.ops[i] for i in idle[1:]]}
    return program.running(rearranged(program.ops, late, idle[1:]))
