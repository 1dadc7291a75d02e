"""`remat` under `jit`: backward reads recomputed copies of what a marked region made.

No Python runs again, so a block's state cannot have changed. A recomputed draw starts from the
generator's state at the first one, and a buffer that the region updates is not updated twice.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.graph import Op, Program, Value, clone, rearranged
from fshard.plan.trace import rng

_CPU_STATE = Value.dense(torch.Generator().get_state().shape, torch.uint8, torch.device("cpu"))


def recompute(program: Program) -> Program:
    """Has backward read recomputed copies of the values made inside each `remat`.

    before: exp sin cos
    after:  exp sin exp cos
    """
    ops, flow = list(program.ops), Flow(program)
    members: dict[int, list[int]] = defaultdict(list)
    for i, op in enumerate(ops):
        if op.remat_scope and not op.backward:
            members[op.remat_scope].append(i)
    if not members:
        return program
    owner = _owners(ops, flow)
    readers: dict[tuple[int, int], list[int]] = defaultdict(list)
    for i, op in enumerate(ops):
        if op.backward:
            for remat_scope in {owner.get(v) for v in op.reads} - {None}:
                readers[remat_scope or 0, op.phase].append(i)

    before: dict[int, list[Op]] = defaultdict(list)
    for (remat_scope, phase), places in sorted(readers.items()):
        wanted = {v for i in places for v in ops[i].reads if owner.get(v) == remat_scope}
        copies: dict[Value, Value] = {}
        for i in _needed(program.ops, members[remat_scope], wanted, owner, flow):
            saves, again = _replay(program.ops[i], i, copies, flow)
            for kept in (v for v in program.ops[i].outs if v not in owner):
                del copies[kept]  # It is read as it is, since writes to it are not repeated.
            before[i] += saves
            before[places[0]] += [op._replace(phase=phase, remat_scope=0) for op in again]
        swaps = {v: copies[v] for v in wanted}
        for i in places:
            ops[i] = ops[i].reading(swaps)
    return program.running(rearranged(ops, before))


def _owners(ops: Sequence[Op], flow: Flow) -> dict[Value, int]:
    """The region of each value that can be dropped after forward.

    What the rest of forward reads stays, and so does the result of a collective: a gathered weight
    is the business of a later pass, which then serves recomputation and backward with one gather.
    """
    roots = {
        value: op.remat_scope
        for op in ops
        if op.remat_scope and not (op.backward or op.saved or op.call is None) and op.base is None
        for value in op.outs
        if value.dtype is not None
    }
    for i, op in enumerate(ops):
        for place, value in enumerate(op.reads):
            root = flow.root(value)
            inside = op.remat_scope == roots.get(root) and (op.call is not None or not op.writes)
            if i == len(ops) - 1 or (place in op.writes if op.backward else not inside):
                roots.pop(root, None)
    forward = (op for op in ops if not op.backward)
    return {v: op.remat_scope for op in forward for v in op.outs if flow.root(v) in roots}


def _needed(
    ops: Sequence[Op], members: list[int], wanted: set[Value], owner: dict[Value, int], flow: Flow
) -> list[int]:
    values, storages = set(wanted), set(map(flow.root, wanted))
    places = []
    for i in reversed(members):
        op = ops[i]
        if not values.isdisjoint(op.outs) or any(flow.root(v) in storages for v in op.written):
            places.append(i)
            values.update(v for v in op.reads if v in owner)
            storages.update(flow.root(v) for v in op.reads if v in owner)
    return places[::-1]


def _replay(op: Op, at: int, copies: dict[Value, Value], flow: Flow) -> tuple[list[Op], list[Op]]:
    """What forward must save just before `op`, and the operations that then repeat it."""
    saves, swaps = [], {}
    for value in dict.fromkeys(op.reads):
        if value in copies:
            swaps[value] = copies[value]
        elif flow.is_written(value, at - 1):
            swaps[value] = value.twin()
            saves.append(clone(op, value, swaps[value]))
    outs = tuple(value.twin() for value in op.outs)
    copies.update(zip(op.outs, outs, strict=True))
    states, again = with_same_draws(op.reading(swaps)._replace(outs=outs))
    return saves + states, again


def with_same_draws(op: Op) -> tuple[list[Op], list[Op]]:
    """For a repetition `op`: what must run just before the original, and then what repeats it."""
    op = op._replace(impure=False)
    if not op.is_random:
        return [], [op]
    device = (*op.outs, *op.reads)[0].device
    assert device is not None
    get, put = (functools.partial(fn, device) for fn in (rng.get_state, rng.set_state))
    then, now = (_CPU_STATE.twin() if device.type == "cpu" else Value() for _ in range(2))
    rewind, restore = (op.sibling(put, [state])._replace(impure=True) for state in (then, now))
    return [op.sibling(get, [], [then])], [op.sibling(get, [], [now]), rewind, op, restore]
