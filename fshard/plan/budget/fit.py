"""Fits one program into a budget, by choices that are this rank's own: no collective changes."""

from collections import Counter
from typing import NamedTuple

from fshard.plan.budget.footprint import footprint
from fshard.plan.budget.greedy import Greedy
from fshard.plan.budget.replay import replayed
from fshard.plan.budget.units import Graph
from fshard.plan.ir.graph import Program
from fshard.plan.ir.verify import name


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
