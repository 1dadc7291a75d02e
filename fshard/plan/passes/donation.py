"""Puts results in the memory of donated inputs."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection

import torch
from torch import Tensor

from fshard.distributed.host_memory import Duplicate
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Op, Program, Value, rearranged
from fshard.plan.passes.optimizer_in_backward import optimizer_in_backward


def donate(program: Program, donated: Collection[Value]) -> Program:
    if not donated:
        return program
    # An expanded tensor has no room for a result.
    roomy = [v for v in program.inputs if v in donated and 0 not in v.stride]
    return _copy_into(optimizer_in_backward(_skip_copies(program, set(roomy))), roomy)


def _skip_copies(program: Program, donated: set[Value]) -> Program:
    """Where an input's last use is to be copied, the input serves as the copy."""
    flow, same, ops = Flow(program), dict[Value, Value](), []
    for i, op in enumerate(program.ops):
        copies = op.target is torch.ops.aten.clone.default or isinstance(op.target, Duplicate)
        source = op.reads[0] if copies else None
        if (
            source in donated
            and flow.last_use(source) == i
            and source.metadata == op.outs[0].metadata
        ):
            same[op.outs[0]] = source
        else:
            ops.append(op.reading(same))
    return program.running(ops)


def _copy_into(program: Program, donated: list[Value]) -> Program:
    """Copies each other result into a dead input of its metadata, once both are done with."""
    flow, ops, end = Flow(program), program.ops, len(program.ops) - 1
    spent: dict[object, deque[Value]] = defaultdict(deque)
    for value in donated:
        if flow.last_use(value) < end:
            spent[value.metadata].append(value)
    last = {flow.root(v): i for i, op in enumerate(ops[:-1]) for v in (*op.reads, *op.outs)}
    returned = Counter(map(flow.root, program.outputs))
    before: dict[int, list[Op]] = defaultdict(list)
    homes = {}
    for value in program.outputs:
        root = flow.root(value)
        if root in flow.made and returned[root] == 1 and spent[value.metadata]:
            home = homes[value] = spent[value.metadata].popleft()
            at = max(last[root], last.get(home, -1)) + 1
            before[at].append(ops[at].sibling(_overwrite, [home, value])._replace(writes=(0,)))
    return program.running(rearranged([*ops[:-1], ops[-1].reading(homes)], before))


def _overwrite(home: Tensor, value: Tensor) -> None:
    home.copy_(value)
