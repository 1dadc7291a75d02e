"""From a recording to a plan: what `jit` and `fshard plan` both do."""

from collections.abc import Iterable
from typing import NamedTuple

from fshard.plan.analysis.summary import Summary, summarize
from fshard.plan.analysis.timeline import Machine
from fshard.plan.budget.search import Search
from fshard.plan.ir.graph import Program
from fshard.plan.passes.pipeline import run_passes
from fshard.plan.schedule import Schedule
from fshard.plan.trace.guards.closure import collector_paused


class Planning(NamedTuple):
    program: Program
    summary: Summary
    search: Search | None
    """Under a budget, the other plans that were tried. Ranks may settle on one of those."""


@collector_paused()  # Programs are many objects and no cycles.
def make_plan(
    recorded: Program,
    donated: Iterable[int],
    schedule: Schedule,
    *,
    compiled: bool = False,
    machine: tuple[Machine, float] | None = None,
) -> Planning:
    """Runs the passes. `donated` are places among the inputs.

    Under a budget, this gives the plan that is fastest on `machine` among those that fit. If none
    fits, it gives the smallest.
    """
    spare = {recorded.inputs[i] for i in donated}
    if schedule.memory is None:
        program = run_passes(recorded, schedule, spare, compiled)
        return Planning(program, summarize(program), None)
    search = Search(recorded, schedule, spare, compiled=compiled, machine=machine)
    best = search.fastest if search.fits else search.smallest
    return Planning(best.program, best.summary, search)
