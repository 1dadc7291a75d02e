"""When a plan's steps and collectives happen: in steps, or in estimated seconds."""

import math
from typing import Any, NamedTuple, Protocol

from fshard.plan.analysis.summary import TRANSFERS, Collective, Step, Summary, comms
from fshard.utils.errors import FshardError


class Timeline(NamedTuple):
    times: list[float]
    """When each step begins, and when the last one ends."""
    flights: dict[int, tuple[float, float]]
    """When each collective is in flight, by the step that starts it."""
    stalls: dict[int, float]
    """How long each wait blocks, by its step, if at all."""
    in_seconds: bool


def in_steps(plan: Summary) -> Timeline:
    flights = {comm.start: (float(comm.start), comm.wait + 1.0) for comm in comms(plan)}
    return Timeline(list(map(float, range(len(plan._steps) + 1))), flights, {}, False)


class Machine(Protocol):
    def computing(self, step: Step) -> float:
        """The seconds that a step takes."""

    def sending(self, comm: Collective) -> float:
        """The seconds that a collective takes, once its link is free."""

    def link(self, comm: Collective) -> object:
        """Collectives with the same link queue, in the order that they start."""


class Rates(NamedTuple):
    """A machine on which only products take time, with one link for collectives and one for
    transfers."""

    flops: float
    bandwidth: float
    latency: float

    def computing(self, step: Step) -> float:
        return step.flops / self.flops

    def sending(self, comm: Collective) -> float:
        return self.latency + comm.sent_bytes / self.bandwidth

    def link(self, comm: Collective) -> object:
        return comm.kind in TRANSFERS


def estimate(plan: Summary, flops: Any, bandwidth: Any, latency: Any) -> Timeline:
    check_rates(flops, bandwidth, latency)
    return simulate(plan, Rates(flops, bandwidth, latency))


def simulate(plan: Summary, machine: Machine, crowding: float = 0) -> Timeline:
    """Computation stops at each wait, and loses the share `crowding` of each collective's time."""
    starts = {comm.start: comm for comm in comms(plan)}
    waits = {comm.wait: comm.start for comm in starts.values()}
    line, now, free = Timeline([0.0], {}, {}, True), 0.0, dict[object, float]()
    for i, step in enumerate(plan._steps):
        now += machine.computing(step)
        if comm := starts.get(i):
            link = machine.link(comm)
            begin = max(now, free.get(link, 0))
            free[link] = begin + (machine.sending(comm) if comm.sent_bytes else 0)
            line.flights[i] = begin, free[link]
            if comm.kind not in TRANSFERS:
                now += crowding * (free[link] - begin)
        elif i in waits and (end := line.flights[waits[i]][1]) > now:
            line.stalls[i], now = end - now, end
        line.times.append(now)
    return line


def check_rates(flops: Any, bandwidth: Any, latency: Any) -> None:
    numbers = all(isinstance(x, int | float) for x in (flops, bandwidth, latency))
    if not (numbers and flops > 0 and bandwidth > 0 and 0 <= latency < math.inf):
        raise FshardError(
            f"Cannot estimate time from flops={flops!r}, bandwidth={bandwidth!r} and "
            f"latency={latency!r}. Give both FLOP per second and bytes per second, above 0, and "
            "a latency in seconds, 0 or more."
        )
