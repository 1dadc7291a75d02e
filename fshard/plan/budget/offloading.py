"""Moves activations to the host while they are idle, and fetches them back in time.

Recomputation needs something to start from, such as each layer's input. At long lengths those alone
fill a GPU, though nothing reads them between their layer's forward and its backward. A *gap* is
such a stretch between two uses of one storage. This frees the device's memory for most of a gap:

    before: sin mm sin mm ... cos mm cos
    after:  sin offload mm wait sin mm ... reload cos mm wait cos

1. **Choose.** While the peak is over the budget, take the longest gap that spans it, and give it
   the first free place in the host's arena. The tensor leaves the device one copy's time after its
   use, and starts back one copy's time before the next. Only if that cannot lower the peak does a
   tensor leave at once and return at the last moment, which stalls the step.
2. **Relax.** Copies in one direction queue on the link, so each may end later than it would alone.
   Where the budget has room, wait later for each offload and start each reload earlier.
3. **Rewrite.** What follows a gap reads a twin of the tensor, and views of it are taken again.

Step 1 makes the same choices whatever the budget, which only says where to stop. No collective
moves, so ranks need not agree. Times are in bytes moved on the device, as `greedy.cost` gives them.
On a CPU the host's memory is the device's, so there are no gaps.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fshard.distributed.transport import activations
from fshard.distributed.transport.activations import ALIGNMENT, Borrow
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.budget.footprint import Needs
from fshard.plan.budget.greedy import cost
from fshard.plan.ir import branches
from fshard.plan.ir.graph import Op, Program, Start, Value, Wait, rearranged
from fshard.plan.ir.verify import short_name
from fshard.utils.tensors import extent

LINK_COST = 52
"""How many bytes an H100 moves in its own memory while one crosses to or from the host."""
_LEAST_SHARE = 1 / 256
"""A tensor that is smaller than this share of the largest is not worth its two copies."""
_NOTABLE = 0.05
"""A stall is notable from this share of the step's time."""
_LEAST_IDLE = 0.1
"""However much offloaded shards use the link, activations are taken to get this share of it."""


class Offloaded(NamedTuple):
    program: Program
    needs: int
    host_bytes: int
    names: Counter[str]
    """How many results of each operation are offloaded."""
    stall: float
    """How long computation waits for the copies."""
    could_improve: bool
    """Whether to recompute more might help: the host is full, or the stall is notable."""


class _Clock(NamedTuple):
    times: NDArray[np.float64]
    """When each position begins, and when the last one ends."""
    per_byte: float
    """How long a copy takes."""


class _Gap(NamedTuple):
    """No operation between positions `before` and `after` touches `root`."""

    root: Value
    nbytes: int
    before: int
    after: int


class _Trip(NamedTuple):
    """The tensor of a gap lies at `offset` in the arena. It is off the device from position `first`
    up to, but not at, position `end`."""

    gap: _Gap
    offset: int
    first: int
    end: int


class _Copy(NamedTuple):
    """It starts before one position, and is awaited before another, which may move to `latest`."""

    start: int
    wait: int
    latest: int
    nbytes: int


def offloaded(program: Program, needs: Needs, budget: float, host_bytes: float) -> Offloaded:
    """`program`, which `needs` so much at each position, within `budget` or as near as can be."""
    flow, needs = Flow(program), needs.copy()
    times = np.cumsum([0, *(cost([op]) for op in program.ops)])
    clock = _Clock(times, _link_cost(program, times[-1]))
    trips, is_full = _chosen(_gaps(program, flow), clock, needs, budget, host_bytes)
    trips, stall = _relaxed(trips, clock, needs, budget)
    could_improve = is_full or bool(stall > _NOTABLE * times[-1])
    if not trips:
        return Offloaded(program, int(needs.max()), 0, Counter(), 0, could_improve)
    taken = max(trip.offset + _aligned(trip.gap.nbytes) for trip in trips)
    makers = (program.ops[flow.made[trip.gap.root]] for trip in trips)
    names = Counter(map(short_name, makers))
    device = trips[0].gap.root.device
    assert device is not None
    rewritten = _rewritten(program, flow, trips, Borrow(device, taken))
    return Offloaded(rewritten, int(needs.max()), taken, names, stall, could_improve)


def hidden_bytes(program: Program) -> float:
    """About how much can cross to the host while forward computes."""
    forward = cost(itertools.takewhile(lambda op: not op.backward, program.ops))
    return forward / _link_cost(program, 3 * forward)  # Backward takes about twice as long.


def _link_cost(program: Program, duration: float) -> float:
    """The time that a byte takes, in the share of the link that offloaded shards leave."""
    shards = Counter[object]()
    for op in program.ops:
        if isinstance(op.target, Start) and op.comm.is_transfer:
            shards[op.kind] += sum(value.nbytes for value in op.reads)
    busy = LINK_COST * max(shards.values(), default=0) / max(duration, 1)
    return LINK_COST / max(1 - busy, _LEAST_IDLE)


def _gaps(program: Program, flow: Flow) -> list[_Gap]:
    """The gaps of the storages that the program makes on a GPU, the longest first."""
    ops, gated = program.ops, branches.cases(program.ops)
    uses: dict[Value, list[int]] = defaultdict(list)
    for i, op in enumerate(ops):
        for root in dict.fromkeys(map(flow.root, (*op.reads, *op.outs))):
            uses[root].append(i)

    waiting = {i for i, op in enumerate(ops) if isinstance(op.target, Wait)}

    def of(root: Value) -> Iterator[_Gap]:
        places = uses[root]
        waits = waiting.intersection(places[1:])
        flights = [range(flow.made[ops[i].reads[0]], i) for i in waits]
        for before, after in itertools.pairwise(places):
            if after > before + 1 and not any(before in flight for flight in flights):
                yield _Gap(root, root.nbytes, before, after)

    def can_leave(root: Value) -> bool:
        if root not in flow.made or root in gated or not _is_dense_on_gpu(root):
            return False
        views = (ops[i] for i in uses[root] if ops[i].base is not None)
        return all(op.is_view and sum(v.dtype is not None for v in op.reads) == 1 for op in views)

    gaps = [gap for root in uses for gap in of(root)]
    movable = set(filter(can_leave, {gap.root for gap in gaps}))
    gaps = [gap for gap in gaps if gap.root in movable]
    least = _LEAST_SHARE * max((gap.nbytes for gap in gaps), default=0)
    large = (gap for gap in gaps if gap.nbytes >= least)
    return sorted(large, key=lambda gap: gap.before - gap.after)


def _is_dense_on_gpu(value: Value) -> bool:
    if value.dtype is None or value.device is None or value.device.type == "cpu" or value.offload:
        return False
    return 0 < value.nbytes == extent(value.shape, value.stride) * value.dtype.itemsize


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _chosen(
    gaps: Sequence[_Gap], clock: _Clock, needs: Needs, budget: float, host_bytes: float
) -> tuple[list[_Trip], bool]:
    """Step 1: the trips, and whether any found no room. It lowers `needs` in place."""
    earliest = np.array([gap.before + 1 for gap in gaps], dtype=int)
    latest = np.array([gap.after for gap in gaps], dtype=int)
    times, durations = clock.times, clock.per_byte * np.array([gap.nbytes for gap in gaps])
    arrivals = np.searchsorted(times, times[earliest] + durations)
    departures = np.searchsorted(times, times[latest] - durations, side="right") - 1
    hidden, stalling = (arrivals, departures), (earliest, latest)

    trips: dict[int, _Trip] = {}
    has_room = np.ones(len(gaps), dtype=bool)
    first, end = np.zeros((2, len(gaps)), dtype=int)  # Where each is off the device so far.
    while needs[at := int(needs.argmax())] > budget:
        on_device = has_room & ((at < first) | (end <= at))
        for firsts, ends in (hidden, stalling):
            if (spanning := on_device & (firsts <= at) & (at < ends)).any():
                break
        else:
            break
        gap = gaps[number := int(spanning.argmax())]
        offset = trips[number].offset if number in trips else _first_fit(gap, trips.values())
        if offset + _aligned(gap.nbytes) > host_bytes:
            has_room[number] = False
            continue
        needs[first[number] : end[number]] += gap.nbytes
        first[number], end[number] = firsts[number], ends[number]
        needs[first[number] : end[number]] -= gap.nbytes
        trips[number] = _Trip(gap, offset, int(first[number]), int(end[number]))
    return list(trips.values()), not has_room.all()


def _first_fit(gap: _Gap, trips: Iterable[_Trip]) -> int:
    """The lowest offset in the arena that no other trip uses meanwhile."""
    meanwhile = (x for x in trips if x.gap.before < gap.after and gap.before < x.gap.after)
    offset, nbytes = 0, _aligned(gap.nbytes)
    for other in sorted(meanwhile, key=lambda trip: trip.offset):
        if offset + nbytes <= other.offset:
            break
        offset = max(offset, other.offset + _aligned(other.gap.nbytes))
    return offset


def _relaxed(
    trips: list[_Trip], clock: _Clock, needs: Needs, budget: float
) -> tuple[list[_Trip], float]:
    """Step 2: the trips that still leave the device, and how long computation waits for them."""
    trips = sorted(trips, key=lambda trip: trip.gap.before)
    offloads = [_Copy(x.gap.before + 1, x.first, x.end, x.gap.nbytes) for x in trips]
    waits, stall_out = _later_waits(offloads, clock, needs, budget)
    trips = [x._replace(first=wait) for x, wait in zip(trips, waits, strict=True) if wait < x.end]

    # A reload is an offload with time running backward, in which position i becomes n - i.
    n, backward = len(needs), clock._replace(times=clock.times[-1] - clock.times[::-1])
    trips.sort(key=lambda trip: -trip.gap.after)
    reloads = [_Copy(n - x.gap.after, n - x.end, n - x.first, x.gap.nbytes) for x in trips]
    waits, stall_in = _later_waits(reloads, backward, needs[::-1], budget)
    trips = [x._replace(end=n - wait) for x, wait in zip(trips, waits, strict=True)]
    return [trip for trip in trips if trip.first < trip.end], stall_out + stall_in


def _later_waits(
    copies: Sequence[_Copy], clock: _Clock, needs: Needs, budget: float
) -> tuple[list[int], float]:
    """Puts off each wait until its copy has ended, or until its tensor no longer fits.

    The copies queue in the order given. Returns the waits, and the time that is lost in them.
    """
    waits, link_free, stall = [], 0.0, 0.0
    for copy in copies:
        link_free = max(link_free, clock.times[copy.start] + stall) + clock.per_byte * copy.nbytes
        ended = min(int(np.searchsorted(clock.times, link_free - stall)), copy.latest)
        full = np.flatnonzero(needs[copy.wait : ended] + copy.nbytes > budget)
        wait = copy.wait + int(full[0]) if len(full) else max(ended, copy.wait)
        needs[copy.wait : wait] += copy.nbytes
        if wait < copy.latest:  # Else the tensor stays, and there is no copy.
            stall = max(stall, link_free - clock.times[wait])
        else:
            link_free -= clock.per_byte * copy.nbytes
        waits.append(wait)
    return waits, stall


def _rewritten(program: Program, flow: Flow, trips: Iterable[_Trip], borrow: Borrow) -> Program:
    """Step 3."""
    ops, loan, end = list(program.ops), Value(), len(program.ops) - 1
    offloads, offload_waits, reloads, reload_waits = (
        defaultdict[int, list[Op]](list) for _ in range(4)
    )
    twins: dict[Value, Value] = {}
    for gap, offset, first, back in sorted(trips, key=lambda trip: trip.gap.after):
        root, nbytes, before, after = gap
        like = ops[flow.made[root]].sibling
        sending, ticket, stored, receiving = (Value() for _ in range(4))
        filling, twin = root.twin(), root.twin()
        start = like(activations.Offload(offset, nbytes), [loan, root], [sending, ticket])
        offloads[before + 1].append(start)
        offload_waits[first].append(like(activations.wait, [sending, ticket, root], [stored]))
        reloads[back].append(like(activations.reload, [loan, stored], [receiving, filling]))
        wait = like(activations.wait, [receiving, filling], [twin])
        reload_waits[after].append(wait._replace(base=1, impure=True))
        twins[twin] = root

    # Memory is freed before it is taken, so nothing between two positions needs more than they do.
    added: dict[int, list[Op]] = defaultdict(list)
    for some in (offloads, offload_waits, reloads, reload_waits):
        for at, new in some.items():
            added[at] += [op._replace(phase=ops[at].phase) for op in new]
    added[0].insert(0, ops[0].sibling(borrow, (), [loan]))
    added[end].append(ops[end].sibling(activations.give_back, [loan])._replace(impure=True))
    return program.running(_reading_twins(rearranged(ops, added), twins, program, flow))


def _reading_twins(
    ops: Iterable[Op], twins: Mapping[Value, Value], original: Program, flow: Flow
) -> list[Op]:
    """Once a twin is made, it is read in place of the root that `twins` gives for it."""
    result: list[Op] = []
    stand_ins: dict[Value, dict[Value, Value]] = {}
    """For each root that has come back: what stands for it, and for its views."""

    def current(value: Value, phase: int) -> Value:
        known = stand_ins.get(flow.root(value))
        if known is None:
            return value
        if value not in known:
            view = original.ops[flow.made[value]]
            reads = tuple(current(operand, phase) for operand in view.reads)
            outs = tuple(out.twin() for out in view.outs)
            result.append(view._replace(reads=reads, outs=outs, phase=phase))
            known.update(zip(view.outs, outs, strict=True))
        return known[value]

    for op in ops:
        swaps = {value: current(value, op.phase) for value in op.reads}
        result.append(op.reading(swaps))
        for out in op.outs:
            if out in twins:
                stand_ins[twins[out]] = {twins[out]: out}
            elif flow.root(out) in stand_ins:  # A view that is first taken of the twin.
                stand_ins[flow.root(out)][out] = out
    return result
