"""Starts gathers, and fetches, ahead of their use, in the recorded order."""

import bisect
from collections import defaultdict

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Op, Program, is_comm, rearranged, split
from fshard.plan.schedule import Schedule


def prefetch(program: Program, kind: str, schedule: Schedule) -> Program:
    """Starts each collective of `kind` when the one `schedule.prefetch` before it has arrived.

    A bucket under an eighth of the limit is not counted: a norm's weight between two large
    matrices would otherwise be all that is fetched ahead.
    """
    ops, flow = list(program.ops), Flow(program)
    places = [i for i, op in enumerate(ops) if is_comm(op, kind)]
    before: dict[int, list[Op]] = defaultdict(list)
    counted: list[int] = []
    earliest = 0
    for number, i in enumerate(places):
        op = ops[i]
        behind = len(counted) - schedule.prefetch
        after = number if not schedule.prefetch else counted[int(behind)] if behind >= 0 else 0
        # Only ever beside a wait: other positions differ between ranks.
        earliest = max(earliest, after, bisect.bisect_left(places, flow.ready(op, i)))
        start, ops[i] = split(op)
        before[min(places[earliest] + 1, i)].append(start)
        if 8 * sum(op.target.sizes(op.reads)) >= min(schedule.bucket_bytes, _NEVER_SMALL):
            counted.append(number)
    return program.running(rearranged(ops, before))


_NEVER_SMALL = 2**25
