"""Overlaps collectives on plain tensors with the computation around them.

Ranks record different computation, so each decides alone how far a start rises and a wait sinks.
No start passes another, and so all ranks keep the order in which the collectives were written.
"""

from collections import defaultdict
from collections.abc import Sequence

from fshard.core import CommOp
from fshard.plan.analysis.cost_model import flops
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Op, Program, Start, Value, rearranged, split

MOST_IN_FLIGHT = 4
"""Each holds its operands, its results and the transport's buffers."""
_MOST_PRODUCTS = 6
"""How far back a start looks for work to hide behind: the gradients of three projections."""


def wait_late(program: Program) -> Program:
    """Splits each plain collective, and waits at its first use or at the end of its pass.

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


def start_early(program: Program) -> Program:
    """Starts each plain collective once its operands exist, ahead of work that they do not need."""
    flow, ops, handles = Flow(program), list[Op](), list[Value]()
    for op in program.ops:
        behind: list[Op] = []
        if isinstance(op.target, Start) and op.comm.is_plain:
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
        moves_weights = op.kind is not None and not op.comm.is_plain
        in_reach = op.phase == start.phase and products < _MOST_PRODUCTS
        if not in_reach or not (moves_weights or _is_pure(op)):
            break
        products += (is_product := flops(op) > 0)
        if not moves_weights and needed.isdisjoint(op.outs):
            free.append(i)
            count = len(free) if is_product else count
        else:
            needed.update(op.reads)
    return [ops.pop(i) for i in free[:count]]


def _is_pure(op: Op) -> bool:
    return op.call is not None and not op.impure and not op.writes
