"""Hides communication behind computation: merges small collectives, and starts them early."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence

from fshard.core.comm_op import CommOp, buckets, merged
from fshard.plan.analysis.cost_model import flops
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Op, Program, Start, Value, is_comm, rearranged, split
from fshard.plan.schedule import Limits

MOST_IN_FLIGHT = 4
"""Of explicit collectives. Each holds its operands, its results and the transport's buffers."""
_MOST_PRODUCTS = 6
"""How far back a start looks for work to hide behind: the gradients of three projections."""
_NEVER_SMALL = 2**25
"""However large buckets may be, an eighth of this counts as a step of prefetch."""


def bucket_gathers(program: Program, limits: Limits) -> Program:
    """Merges neighbouring gathers of small weights, since each collective has a fixed latency.

    A bucket stands where its first weight is needed, and never spans forward and backward.

        before: all_gather(a) mm all_gather(b) mm all_gather(c) mm
        after:  all_gather(a,b) mm mm all_gather(c) mm
    """
    ops, flow = program.ops, Flow(program)

    def fits(bucket: Sequence[int], i: int) -> bool:
        in_time = ops[i].phase == ops[bucket[0]].phase and flow.ready(ops[i], i) <= bucket[0]
        return in_time and not flow.is_written(ops[i].outs[0])

    return _merge(program, _buckets(ops, "all_gather", limits.bucket_bytes, fits), min)


def bucket_reductions(program: Program, limits: Limits, kind: str) -> Program:
    """Merges small reductions or stores. A bucket stands where its last gradient exists.

    before: reduce_scatter(d) reduce_scatter(c) reduce_scatter(b) reduce_scatter(a)
    after:  reduce_scatter(d,c) reduce_scatter(b,a)
    """
    ops, flow = program.ops, Flow(program)
    deadlines: dict[int, int] = {}

    def fits(bucket: Sequence[int], i: int) -> bool:
        own = flow.deadline(ops[bucket[-1]], bucket[-1]) or len(ops)
        deadlines[bucket[0]] = min(own, deadlines.get(bucket[0], own))
        return i < deadlines[bucket[0]]

    return _merge(program, _buckets(ops, kind, limits.bucket_bytes, fits), max)


def _buckets(
    ops: Sequence[Op], kind: str, most: float, fits: Callable[[Sequence[int], int], bool]
) -> list[list[int]]:
    comms = ((i, op) for i, op in enumerate(ops) if is_comm(op, kind))
    sized = ((i, op.comm, op.comm_bytes) for i, op in comms)
    return buckets((entry for entry in sized if entry[2] < most), most, fits)


def _merge(program: Program, groups: list[list[int]], pick: Callable[[list[int]], int]) -> Program:
    before = {}
    for bucket in groups:
        members = [program.ops[i] for i in bucket]
        reads = (v for op in members for v in op.reads)
        outs = (v for op in members for v in op.outs)
        comm = merged([op.comm for op in members])
        before[pick(bucket)] = [program.ops[pick(bucket)].sibling(comm, reads, outs)]
    return program.running(rearranged(program.ops, before, (i for b in groups for i in b)))


def prefetch(program: Program, limits: Limits, kind: str) -> Program:
    """Starts each gather or fetch early, so that earlier layers compute while it travels.

    It starts when the one `limits.prefetch` places before it has arrived. A bucket under an
    eighth of the limit is not counted: a norm's weight between two large matrices would otherwise
    be all that is fetched ahead.

        before: all_gather(a) mm all_gather(b) mm
        after:  all_gather.start(a) all_gather.wait(a) all_gather.start(b) mm all_gather.wait(b) mm
    """
    ops, flow = list(program.ops), Flow(program)
    places = [i for i, op in enumerate(ops) if is_comm(op, kind)]
    before: dict[int, list[Op]] = defaultdict(list)
    counted: list[int] = []
    earliest = 0
    for number, i in enumerate(places):
        op = ops[i]
        behind = len(counted) - limits.prefetch
        if not limits.prefetch:
            after = number
        elif behind >= 0:
            after = counted[int(behind)]
        else:
            after = 0
        # Only ever beside a wait: other positions differ between ranks.
        earliest = max(earliest, after, bisect.bisect_left(places, flow.ready(op, i)))
        start, ops[i] = split(op)
        before[min(places[earliest] + 1, i)].append(start)
        if 8 * op.comm_bytes >= min(limits.bucket_bytes, _NEVER_SMALL):
            counted.append(number)
    return program.running(rearranged(ops, before))


def overlap(program: Program, kind: str) -> Program:
    """Waits late for each reduction or store, so that backward goes on while it travels.

    A reduction in flight holds its full gradient, so waiting for all at the end would hold the
    whole model's. Each is therefore awaited when the next one starts, or when its result is needed.
    If nothing is computed before the next one starts, it runs until the one after. So at most two
    are in flight.

        before: cos cos reduce_scatter(c) cos reduce_scatter(b)
        after:  cos cos reduce_scatter.start(c) cos reduce_scatter.wait(c) reduce_scatter.start(b)

    Where gradients go on to be stored, none is left in flight past the end of its backward: a full
    disk must show before any parameter is updated.
    """
    ops, flow, end = list(program.ops), Flow(program), len(program.ops) - 1
    places = [i for i, op in enumerate(ops) if is_comm(op, kind)]
    later = [*places, end, end]
    stores = kind != "store" and any(is_comm(op, "store") for op in ops)
    turns = [i for i in range(1, end) if stores and ops[i].phase != ops[i - 1].phase] + [end]
    before: dict[int, list[Op]] = defaultdict(list)
    for number, i in enumerate(places):
        idle = not any(op.call is not None and op.base is None for op in ops[i : later[number + 1]])
        limit = min(later[number + (2 if idle else 1)], turns[bisect.bisect_right(turns, i)])
        deadline = min(flow.deadline(ops[i], i) or limit, limit)
        ops[i], wait = split(ops[i])
        before[deadline].append(wait)
    return program.running(rearranged(ops, before))


def overlap_explicit(program: Program) -> Program:
    """Starts each collective that the user called when its operands exist, and waits at first use.

    Ranks record different computation, so each decides alone how far a start rises and a wait
    sinks. No start passes another, and so all ranks keep the order in which the collectives were
    written.

        before: sin mm all_reduce() cos
        after:  sin all_reduce.start() mm all_reduce.wait() cos
    """
    if not any(isinstance(op.target, CommOp) for op in program.ops):
        return program
    return _start_early(_wait_late(program))


def _wait_late(program: Program) -> Program:
    """Splits each explicit collective, and waits at its first use or at the end of its pass.

    Taking a view of a result is no use of it.
    """
    ops, flow, end = list(program.ops), Flow(program), len(program.ops) - 1
    places = [i for i, op in enumerate(ops) if isinstance(op.target, CommOp)]
    crowded = [*places[MOST_IN_FLIGHT:], *[end] * MOST_IN_FLIGHT]
    before: dict[int, list[Op]] = defaultdict(list)
    moved: list[int] = []
    for i, limit in zip(places, crowded, strict=False):
        op = ops[i]
        limit = min(limit, flow.deadline(op._replace(outs=()), i) or limit)
        deadline, views = _first_use(program.ops, i, limit)
        ops[i], wait = split(op)
        before[deadline] += [wait, *(ops[j] for j in views)]
        moved += views
    return program.running(rearranged(ops, before, moved))


def _first_use(ops: Sequence[Op], at: int, limit: int) -> tuple[int, list[int]]:
    """Where the results of the operation `at` a place are needed, and their views until then."""
    pending, views = set(ops[at].outs), []
    for i in range(at + 1, limit):
        op, reads = ops[i], not pending.isdisjoint(ops[i].reads)
        if reads and op.base is not None and _is_pure(op):
            pending.update(op.outs)
            views.append(i)
        elif reads or op.phase > ops[at].phase:
            return i, views
    return limit, views


def _start_early(program: Program) -> Program:
    """Starts each explicit collective once its operands exist, ahead of unrelated work."""
    flow, ops, handles = Flow(program), list[Op](), list[Value]()
    for op in program.ops:
        behind: list[Op] = []
        if isinstance(op.target, Start) and op.comm.is_explicit:
            oldest = handles[-MOST_IN_FLIGHT] if len(handles) >= MOST_IN_FLIGHT else None
            while ops and _may_pass(op, ops[-1], flow) and oldest not in ops[-1].reads:
                behind.append(ops.pop())
            behind += _take_independent(ops, op)
            handles += op.outs
        ops += [op, *reversed(behind)]
    return program.running(ops)


def _may_pass(start: Op, op: Op, flow: Flow) -> bool:
    """An effect is not passed, since it may be a check that guards the collective."""
    if isinstance(op.target, Start | Program) or (op.impure and not op.is_random):
        return False
    operands = set(map(flow.root, start.reads))
    return set(start.reads).isdisjoint(op.outs) and operands.isdisjoint(map(flow.root, op.written))


def _take_independent(ops: list[Op], start: Op) -> list[Op]:
    """Removes, last first, the recent products that `start` does not need, and what follows them.

    In a tensor-parallel backward these are the weights' gradients, which then hide the all-reduce
    of the input's.
    """
    needed, free, products, count = set(start.reads), list[int](), 0, 0
    for i in reversed(range(len(ops))):
        op = ops[i]
        moves_weights = op.kind is not None and not op.comm.is_explicit
        in_reach = op.phase == start.phase and products < _MOST_PRODUCTS
        if not in_reach or not (moves_weights or _is_pure(op)):
            break
        if is_product := flops(op) > 0:
            products += 1
        if not moves_weights and needed.isdisjoint(op.outs):
            free.append(i)
            count = len(free) if is_product else count
        else:
            needed.update(op.reads)
    return [ops.pop(i) for i in free[:count]]


def _is_pure(op: Op) -> bool:
    return op.call is not None and not op.impure and not op.writes
