"""The search for the fastest plan within a memory budget.

A step can save memory in four ways, and each costs time: it can gather weights later or keep fewer
of them, recompute activations, run blocks in tiles of rows, or offload activations to the host.
Gathering changes the collectives, so all ranks must do it alike. The rest is each rank's own
business, and depends on its batch. So the search has two levels.

**The ladder** has ten pairs of `prefetch` and `keep_bytes`, which are called rungs. For each rung,
`Search` places the collectives, fits the result into the budget, and estimates its time on a model
of the hardware. Ranks exchange those ten times, and take the rung on which the slowest is fastest.
Prefetching far ahead is on the ladder because a product is cheap to recompute only if its weight
has already been gathered. Two rungs are also fitted with every MLP and norm in tiles.

**Levels** continue the ladder for a step with microbatches. Each keeps one more weight across them
than the last, or, once all are kept, defers one more reduction (`passes/microbatches.py`). A rank
bisects for the highest level that fits with nothing recomputed, and ranks take the lowest of those.
Time is not estimated, since the link that makes levels worth while is not known. The ten rungs then
keep nothing, and so a larger budget never sends more.

**`fit`** works on one rung. `footprint` gives the bytes that are needed at each operation. `greedy`
lowers the peak by one move at a time, the cheapest per byte first, on `liveness`'s model of what a
move frees. `rewrite` writes the moves into the program, `offloading` sends what is still too much
to the host, and the result is measured again.

Say that backward reads `g = x @ w`, `s = silu(g)` and `x` of each of 10 layers, that each is 1 GiB,
and that nothing else counts:

    budget    the plan
    30 GiB    keeps everything
    25 GiB    recomputes `s` in the first layers, which moves about two bytes for each that it frees
    15 GiB    recomputes every `s`, and `g` in some layers. With `host_memory`, it offloads instead
              as many of those as can cross while forward computes.
     6 GiB    with `host_memory`, also offloads the `x` of the first layers, from which all else
              is recomputed
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from fshard.core.comm_op import CommOp
from fshard.core.mesh import Mesh
from fshard.plan.analysis import timeline
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.analysis.hardware import GPUS, NCCL_SHARE, Cluster, Cores
from fshard.plan.analysis.microbatches import Shared, find_microbatches
from fshard.plan.analysis.summary import Choice, Summary, summarize
from fshard.plan.budget.fit import Fitted, fit
from fshard.plan.budget.footprint import footprint
from fshard.plan.ir.graph import Program, Start, Value, rearranged
from fshard.plan.passes import pipeline
from fshard.plan.passes.tiling.loop import RowLoop
from fshard.plan.passes.tiling.tile_rows import tile_blocks
from fshard.plan.schedule import Schedule, with_defaults
from fshard.utils.errors import FshardError

LADDER: Sequence[tuple[float, float]] = (
    *((prefetch, 1) for prefetch in (1, 2)),
    *((prefetch, 0) for prefetch in (1, 2, 4, 8, 0)),
    *((2, share) for share in (0.75, 0.5, 0.25)),
)
"""Buckets of prefetch, and the share of the gathered weights to keep. Ties go to the earlier."""
_FOR_OVERLAP: float = 2
"""Prefetching further than this only serves recomputation."""
_TILED_TO_GAIN, _TILED_TO_FIT = LADDER.index((2, 0)), LADDER.index((8, 0))
"""Tiles take long to plan. One rung tries them if it loses any time without, and a second only if
it does not fit."""
NO_COMMON_RUNG = (
    "Each rank's step fits in the Schedule's memory, but only by gathering weights in ways that "
    "differ, and ranks must gather alike. Raise it a little."
)


class Candidate(NamedTuple):
    program: Program
    summary: Summary
    needs: int
    seconds: float
    """Infinite if it does not fit."""


class Offer(NamedTuple):
    """What a rank tells the others, so that all take the same rung."""

    seconds: Sequence[float]
    """The estimated time of each rung of the ladder."""
    level: int
    """The highest that fits, or 0. Level 1 is the first rung past the ladder."""


class Search:
    """`fastest` is this rank's own choice. Another plan is made again when it is asked for."""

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
        self._levels = _levels(self._shared, schedule.keep_bytes)
        seconds: list[float] = []
        self.smallest = self.fastest = self.at(0)
        known: dict[object, float] = {self._schedule_at(0): self.fastest.seconds}
        for rung in range(len(LADDER)):
            if (key := self._schedule_at(rung)) not in known:
                found = self.at(rung)
                known[key] = found.seconds
                self.smallest = min(self.smallest, found, key=lambda x: x.needs)
                self.fastest = min(self.fastest, found, key=lambda x: x.seconds)
            seconds.append(known[key])
        self.offer = Offer(seconds, self._highest_level())
        if self.offer.level:
            self.fastest = self.at(best_rung([self.offer]))
            self.smallest = min(self.smallest, self.fastest, key=lambda x: x.needs)

    def _highest_level(self) -> int:
        """Needs do not rise strictly with the level, since buckets shift. But which levels are
        tried depends only on the answers so far, so a larger budget never ends on a lower one."""

        def is_too_high(level: int) -> bool:
            return bool(footprint(self._placed(_rung_of(level))).max() > self._budget)

        top = len(self._levels)
        if not top or not is_too_high(top):
            return top
        if is_too_high(1):
            return 0
        return 1 + bisect.bisect_left(range(2, top), True, key=is_too_high)

    def _placed(self, rung: int) -> Program:
        options = self._options._replace(schedule=self._schedule_at(rung))
        if rung >= len(LADDER):
            options = options._replace(defer_bytes=self._levels[rung - len(LADDER)].defer_bytes)
        placed = pipeline.run(pipeline.PLACING, self._shared, *options)
        is_far_ahead = with_defaults(options.schedule).prefetch > _FOR_OVERLAP
        return delay_prefetch_past_loss(placed) if is_far_ahead else placed

    def at(self, rung: int) -> Candidate:
        schedule, placed = self._schedule_at(rung), self._placed(rung)
        fitted = fit(placed, self._budget, schedule.host_memory or 0)
        found = [self._candidate(fitted, schedule)]
        if fitted.needs > self._budget:
            may_tile = schedule in map(self._schedule_at, (_TILED_TO_GAIN, _TILED_TO_FIT))
        else:
            may_tile = fitted.delay > 0 and schedule == self._schedule_at(_TILED_TO_GAIN)
        if may_tile and (tiled := _with_tiled_blocks(placed)) is not placed:
            fitted = fit(tiled, self._budget, schedule.host_memory or 0)
            found.append(self._candidate(fitted, schedule))
        return min(found, key=lambda candidate: (candidate.seconds, candidate.needs))

    def _candidate(self, fitted: Fitted, schedule: Schedule) -> Candidate:
        program, limits = pipeline.finished(fitted.program), with_defaults(schedule)
        summary = summarize(program)
        seconds = timeline.simulate(summary, *self._machine).times[-1]
        choice = Choice(
            memory=self._budget,
            needs=fitted.needs,
            prefetch=limits.prefetch,
            keep_bytes=limits.keep_bytes,
            recomputed=tuple(fitted.recomputed.most_common()),
            seconds=seconds,
            offloaded=tuple(fitted.offloaded.most_common()),
            host_bytes=fitted.host_bytes,
        )
        summary = dataclasses.replace(summary, _choice=choice)
        return Candidate(
            program, summary, fitted.needs, seconds if fitted.needs <= self._budget else math.inf
        )

    def _schedule_at(self, rung: int) -> Schedule:
        """What the user has given stays."""
        given = self._schedule
        if rung >= len(LADDER):
            prefetch, keep = _FOR_OVERLAP, self._levels[rung - len(LADDER)].keep_bytes
        else:
            prefetch, share = LADDER[rung]
            share = 0 if self._levels else share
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


def best_rung(offers: Sequence[Offer]) -> int:
    """The highest level that all ranks reach, or else the rung on which the slowest is fastest."""
    if level := min(offer.level for offer in offers):
        return _rung_of(level)
    slowest = [max(column) for column in zip(*(offer.seconds for offer in offers), strict=True)]
    if min(slowest) == math.inf:
        raise FshardError(NO_COMMON_RUNG)
    return slowest.index(min(slowest))


def _rung_of(level: int) -> int:
    return len(LADDER) + level - 1


class _Level(NamedTuple):
    keep_bytes: float
    defer_bytes: float


def _levels(program: Program, keep_bytes: float | None) -> list[_Level]:
    """Weights come first, since a microbatch gathers twice and reduces once."""

    def running_totals(lists: Iterable[Iterable[Shared]]) -> list[int]:
        totals = (itertools.accumulate(x.op.comm_bytes for x in shared) for shared in lists)
        return sorted(set(itertools.chain(*totals)))

    found = list(find_microbatches(program))
    keeps = running_totals(x.gathers for x in found) if keep_bytes is None else []
    defers = running_totals((y for y in x.reductions if not y.is_free) for x in found)
    levels = [_Level(keep, 0) for keep in keeps[:-1]] + [_Level(math.inf, 0) for _ in keeps[-1:]]
    return levels + [_Level(math.inf, defer) for defer in defers]


def _gathered_bytes(program: Program) -> int:
    """Of the weights that travel. On a single device none does, and all rungs are the same."""
    gathers = (
        op for op in program.unrolled() if op.kind == "all_gather" and not op.comm.is_explicit
    )
    moving = (op for op in gathers if op.comm.mesh.size > 1 or op.reads[0].offload)
    sizes = {(op.comm.layouts[0].path, op.comm.layouts[0].tree_id): op.comm_bytes for op in moving}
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


def _with_tiled_blocks(program: Program) -> Program:
    """Every MLP and norm in tiles, or else the same object."""
    return tile_blocks(pipeline.in_subgraphs(_with_tiled_blocks, program), repeat=True)


def delay_prefetch_past_loss(program: Program) -> Program:
    """Memory peaks in the tiled loss. Keeps one gather in flight there, and starts the others
    afterwards. They were the last to start, so the order of collectives stays as it is.

        before: all_gather.start(b) all_gather.start(a) row_loop
        after:  all_gather.start(b) row_loop all_gather.start(a)
    """
    program = pipeline.in_subgraphs(delay_prefetch_past_loss, program)
    losses = [i for i, op in enumerate(program.ops) if isinstance(op.target, RowLoop)]
    if not losses:
        return program
    flow, idle = Flow(program), list[int]()
    for i in reversed(range(losses[-1])):
        op = program.ops[i]
        if isinstance(op.target, Start | Program):
            of_weights = op.kind == "all_gather" and not op.comm.is_explicit
            if not of_weights or (flow.deadline(op, i) or 0) <= losses[-1]:
                break
            idle.insert(0, i)
    late = {losses[-1] + 1: [program.ops[i] for i in idle[1:]]}
    return program.running(rearranged(program.ops, late, idle[1:]))
