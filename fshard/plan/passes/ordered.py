"""The reductions of `reproducible`, which keep each rank's term apart until it is added."""

from collections import defaultdict

from fshard.core.foreach import Foreach
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Op, Program, rearranged
from fshard.sharding.ordered import add_in_order


def adds_terms(op: Op) -> bool:
    return isinstance(op.target, Foreach) and op.target.kernel is add_in_order


def is_reproducible(program: Program) -> bool:
    """If so, no choice that changes rounding may depend on the memory or threads that a rank has,
    since those depend on the number of ranks."""
    return any(op.kind and op.comm.ordered for op in program.unrolled())


def add_on_arrival(program: Program) -> Program:
    """Adds terms to their total as soon as they arrive, so that no full gradient is held.

    before: reduce_scatter.wait(a) reduce_scatter.start(c) add_in_order add_in_order add_in_order
    after:  reduce_scatter.wait(a) add_in_order reduce_scatter.start(c) add_in_order add_in_order
    """
    flow, ops = Flow(program), program.ops
    before: dict[int, list[Op]] = defaultdict(list)
    moved = []
    for i in (i for i, op in enumerate(ops) if adds_terms(op)):
        total, terms = ops[i].reads
        places = [flow.made[total], i] if total in flow.made else [i]  # A layer's total is a view.
        before[flow.made[terms] + 1] += (ops[j] for j in places)
        moved += places
    return program.running(rearranged(ops, before, moved))
