"""Fits one program into a budget, by choices that are this rank's own: no collective changes."""

import math
from collections import Counter
from typing import NamedTuple

from fshard.plan.budget.footprint import Needs, footprint
from fshard.plan.budget.greedy import Greedy
from fshard.plan.budget.liveness import Graph
from fshard.plan.budget.offloading import LINK_COST, hidden_bytes, offloaded
from fshard.plan.budget.rewrite import replayed
from fshard.plan.ir.graph import Program
from fshard.plan.ir.verify import short_name

_CHEAP = 16
"""Up to this cost per byte, which covers elementwise work, recomputing is better than pinning."""
_FIRST_SHARE = 0.95
"""The first try leaves this much to the host, since tensors do not fill it exactly."""
_RETREATS = (0.9, 0.8, 0.7, 0.5)
"""After each try at offloading, the next one leaves it this share of what that one did."""


class Fitted(NamedTuple):
    """The program that was found. If it `needs` more than the budget, it is the smallest."""

    program: Program
    needs: int
    recomputed: Counter[str]
    offloaded: Counter[str]
    host_bytes: int = 0
    delay: float = 0
    """The time that it loses, as `greedy.cost` counts time."""
    could_improve: bool = False
    """Whether to offload less and recompute more might be better."""


def fit(program: Program, budget: float, host_bytes: float = 0) -> Fitted:
    """A microbatch is fitted first, into the room that the rest of the step leaves it."""
    needs, inner = footprint(program), list[Fitted]()
    for subgraph in dict.fromkeys(op.target for op in program.ops if type(op.target) is Program):
        calls = [i for i, op in enumerate(program.ops) if op.target is subgraph]
        if (excess := needs[calls].max() - budget) > 0:
            inner.append(fit(subgraph, footprint(subgraph).max() - excess, host_bytes))
            program = program.running(
                op._replace(target=inner[-1].program) if op.target is subgraph else op
                for op in program.ops
            )
            needs = footprint(program)
    taken = max((found.host_bytes for found in inner), default=0)
    # Subgraphs have the arena one after another. The step around them would need a second one.
    outer = _fit_flat(program, needs, budget, 0 if taken else host_bytes)
    return outer._replace(
        recomputed=sum((found.recomputed for found in inner), outer.recomputed),
        offloaded=sum((found.offloaded for found in inner), outer.offloaded),
        host_bytes=taken or outer.host_bytes,
    )


def _fit_flat(program: Program, needs: Needs, budget: float, host_bytes: float) -> Fitted:
    """Recomputes until the program fits, or until offloading the rest looks cheaper than going on.

    If such a try fills the host or stalls, it recomputes some more and tries again.
    """
    best = Fitted(program, int(needs.max()), Counter(), Counter())
    if best.needs <= budget:
        return best

    def rank(found: Fitted) -> tuple[float, float]:
        return max(found.needs, budget), found.delay

    greedy, target = Greedy(Graph(program), needs), budget
    hidden = hidden_bytes(program) if host_bytes else 0
    most, retreats = _FIRST_SHARE * host_bytes, iter(_RETREATS)
    for price in greedy.moves():
        if best.needs <= budget and best.delay <= greedy.spent:
            return best
        excess = greedy.peak - target
        if excess <= 0:
            if (found := _attempt(program, greedy, budget, 0)).needs <= budget:
                return found
            target = greedy.peak - (found.needs - budget)  # Its model of memory was too low.
        elif excess <= min(most, _better_offloaded(price, hidden)):
            # A try that fails is forgotten, so that the least budget does not depend on this one.
            if (found := _attempt(program, greedy, budget, host_bytes)).needs <= budget:
                best = min(best, found, key=rank)
            most = excess * next(retreats, 0) if found.could_improve else 0
    return min(best, _attempt(program, greedy, budget, host_bytes), key=rank)


def _better_offloaded(price: float, hidden: float) -> float:
    """How many bytes are better offloaded than recomputed at this price each."""
    if price <= _CHEAP:
        return 0
    return hidden if price <= 2 * LINK_COST else math.inf


def _attempt(program: Program, greedy: Greedy, budget: float, host_bytes: float) -> Fitted:
    """Writes the greedy's moves so far, and offloads what is still over the budget."""
    ops = list(program.ops)
    for i, loop in greedy.loops.items():
        ops[i] = ops[i]._replace(target=loop)
    program = replayed(program.running(ops), greedy.graph, greedy.when)
    repeated = (ops[i] for unit in greedy.when for i in unit.places if ops[i].base is None)
    recomputed = Counter(map(short_name, repeated))
    needs = footprint(program)
    if not host_bytes or needs.max() <= budget:
        return Fitted(program, int(needs.max()), recomputed, Counter(), delay=greedy.spent)
    away = offloaded(program, needs, budget, host_bytes)
    delay = greedy.spent + away.stall
    return Fitted(
        away.program, away.needs, recomputed, away.names, away.host_bytes, delay, away.could_improve
    )
