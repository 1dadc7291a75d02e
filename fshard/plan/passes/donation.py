"""Puts results in the memory of donated inputs."""

from collections import Counter, defaultdict, deque
from collections.abc import Collection

import torch
from torch import Tensor

from fshard.distributed.host_memory import Duplicate
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Op, Program, Value, rearranged


def reuse_donated(program: Program, donated: Collection[Value]) -> Program:
    """Where an input's last use is to be copied, the input serves as the copy."""
    flow, same, ops = Flow(program), dict[Value, Value](), []
    for i, op in enumerate(program.ops):
        copies = op.target is torch.ops.aten.clone.default or isinstance(op.target, Duplicate)
        reusable = copies and _has_room(source := op.reads[0], donated)
        if reusable and flow.last_use(source) == i and source.meta == op.outs[0].meta:
            same[op.outs[0]] = source
        else:
            ops.append(op.reading(same))
    return program.running(ops)


def copy_into_donated(program: Program, donated: Collection[Value]) -> Program:
    """Copies each other result into a dead input of its metadata, once both are done with."""
    flow, ops, end = Flow(program), program.ops, len(program.ops) - 1
    spent: dict[object, deque[Value]] = defaultdict(deque)
    for value in program.inputs:
        if _has_room(value, donated) and flow.last_use(value) < end:
            spent[value.meta].append(value)
    last = {flow.root(v): i for i, op in enumerate(ops[:-1]) for v in (*op.reads, *op.outs)}
    returned = Counter(map(flow.root, program.outputs))
    before: dict[int, list[Op]] = defaultdict(list)
    homes = {}
    for value in program.outputs:
        root = flow.root(value)
        if root in flow.made and returned[root] == 1 and spent[value.meta]:
            home = homes[value] = spent[value.meta].popleft()
            # A step count is ready at once, but written then, it would spoil a step that fails.
            at = max(last[root], last.get(home, -1)) + 1 if value.shape else end
            before[at].append(ops[at].sibling(_overwrite, [home, value])._replace(writes=(0,)))
    return program.running(rearranged([*ops[:-1], ops[-1].reading(homes)], before))


def _has_room(value: Value, donated: Collection[Value]) -> bool:
    return value in donated and 0 not in value.stride  # An expanded tensor has none.


def _overwrite(home: Tensor, value: Tensor) -> None:
    home.copy_(value)
