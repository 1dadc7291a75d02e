"""Finds settings under which a step fits in a given memory. Each is planned, not guessed."""

import dataclasses
import math
from typing import NamedTuple

from fshard.cli.plan.step import Workload
from fshard.plan.report.plan import Plan
from fshard.plan.schedule import Schedule

_HALVINGS = 5


class Choice(NamedTuple):
    schedule: Schedule
    remat: bool
    plan: Plan


def planned(workload: Workload, schedule: Schedule, remat: bool, **changes: float) -> Choice:
    schedule = dataclasses.replace(schedule, **changes)  # type: ignore[arg-type]
    return Choice(schedule, remat, workload.plan(schedule, remat))


def fit(workload: Workload, schedule: Schedule, remat: bool, memory: float) -> Choice:
    """Gives up kept weights, then stored activations, then prefetching, until the step fits.

    If nothing does, the result is the smallest plan that was tried.
    """
    tried = []
    ladder = [(remat, schedule.prefetch), (True, schedule.prefetch), (True, 0)]
    for recompute, prefetch in dict.fromkeys(ladder):
        tried.append(planned(workload, schedule, recompute, prefetch=prefetch, keep_bytes=0))
        if tried[-1].plan.peak_bytes <= memory:
            return _keeping_most(workload, tried[-1], memory)
    return min(tried, key=lambda choice: choice.plan.peak_bytes)


def _keeping_most(workload: Workload, best: Choice, memory: float) -> Choice:
    everything = planned(workload, best.schedule, best.remat, keep_bytes=math.inf)
    if everything.plan.peak_bytes <= memory:
        return everything
    weights = sum(c.nbytes for c in everything.plan.collectives if c.kind == "all_gather")
    low, high = 0, int(min(weights, memory))
    guess = min(int(memory) - best.plan.peak_bytes, high)  # The room that is plainly there.
    for _ in range(_HALVINGS):
        choice = planned(workload, best.schedule, best.remat, keep_bytes=guess)
        if choice.plan.peak_bytes <= memory:
            low, best = guess, choice
        else:
            high = guess
        guess = (low + high) // 2
    return best
