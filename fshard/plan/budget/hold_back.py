"""Keeps deep prefetch out of the loss, which is where memory peaks."""

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Program, Start, rearranged
from fshard.plan.ir.row_loop import RowLoop


def hold_back(program: Program) -> Program:
    """Of the gathers that would be in flight during a loop, all but the first start after it.

    They are the last to have started, so the order of collectives stays as it is.
    """
    subgraphs = {op.target for op in program.ops if isinstance(op.target, Program)}
    done: dict[object, Program] = {one: hold_back(one) for one in subgraphs}
    program = program.running(
        op._replace(target=done.get(op.target, op.target)) for op in program.ops
    )
    loops = [i for i, op in enumerate(program.ops) if isinstance(op.target, RowLoop)]
    if not loops:
        return program
    flow, idle = Flow(program), list[int]()
    for i in reversed(range(loops[-1])):
        op = program.ops[i]
        if isinstance(op.target, Start | Program):
            of_weights = op.kind == "all_gather" and not op.comm.is_plain
            if not of_weights or (flow.deadline(op, i) or 0) <= loops[-1]:
                break
            idle.insert(0, i)
    late = {loops[-1] + 1: [program.ops[i] for i in idle[1:]]}
    return program.running(rearranged(program.ops, late, idle[1:]))
