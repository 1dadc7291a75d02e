"""Drops each value after its last use, and the pages of a shard on disk after each use."""

from collections import defaultdict

from fshard.distributed import host_memory
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import FREE, Program, Start, Value, Wait


def insert_frees(program: Program) -> Program:
    """Frees each value as soon as its last reader has run.

    before: sin cos tan
    after:  sin cos free tan free
    """
    flow, end = Flow(program), len(program.ops) - 1
    dying: dict[int, list[Value]] = defaultdict(list)
    for value, made in flow.made.items():
        dying[max(flow.readers[value], default=made)].append(value)
    subgraphs = {op.target for op in program.ops if isinstance(op.target, Program)}
    freed = {subgraph: insert_frees(subgraph) for subgraph in subgraphs}
    ops = []
    for i, op in enumerate(program.ops[:end]):
        ops.append(op._replace(target=freed[op.target]) if isinstance(op.target, Program) else op)
        if op.base is None and not isinstance(op.target, Start | Wait):
            mapped = [v for v in op.reads if (at := flow.root(v).offload) and at.directory]
            if mapped:
                ops.append(op.sibling(host_memory.release, mapped))
        if i in dying:
            ops.append(op.sibling(FREE, dying[i]))
    return program.running([*ops, program.ops[end]])
