"""Moves each gather to the weight's first use, and gathers again where it is not kept."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.analysis.param_uses import Use, find_weights, is_vector
from fshard.plan.ir.graph import Op, Program, Value
from fshard.plan.schedule import Schedule


def place_gathers(program: Program, schedule: Schedule) -> Program:
    recipes, sources, uses = find_weights(program, Flow(program))
    sizes = {use.weight: recipes[use.weight].comm_bytes for use in uses}  # Equal on all ranks.
    kept = _kept(program.ops, uses, sizes, schedule)
    dropped: dict[int, list[Value]] = {}
    for number, use in enumerate(uses):
        dropped.setdefault(use.at, []).extend([] if number in kept else [use.weight])

    ops: list[Op] = []
    built: dict[Value, dict[Value, Value]] = {}

    def rebuild(value: Value, user: Op) -> Value:
        copies = built.setdefault(sources[value], {})
        if value not in copies:
            recipe = recipes[value]
            reads = recipe.reads
            if value is not sources[value]:
                reads = (rebuild(reads[0], user), *reads[1:])
            outs = tuple(out.twin() for out in recipe.outs)
            ops.append(recipe._replace(reads=reads, outs=outs, phase=user.phase, line=user.line))
            copies.update(zip(recipe.outs, outs, strict=True))
        return copies[value]

    for i, op in enumerate(program.ops):
        if op.outs and op.outs[0] in recipes:
            continue
        for weight in dropped.get(i, ()):
            built.pop(weight, None)
            rebuild(weight, op)
        if i in dropped:
            op = op._replace(reads=tuple(rebuild(v, op) if v in sources else v for v in op.reads))
        ops.append(op)
    return program.running(ops)


def _kept(
    ops: Sequence[Op], uses: Sequence[Use], sizes: Mapping[Value, int], schedule: Schedule
) -> set[int]:
    """The uses that find their weight still there from its previous use.

    - Within a backward pass a weight stays, so one gather serves recomputation and backward.
    - The weight used last stays, since nothing else would take its room.
    - Otherwise the shortest waits are served first, from `keep_bytes`. Within a forward pass there
      is also room for one bucket or the largest weight, which covers a tied embedding.
    """
    kept, waits, previous = set(), [], dict[Value, int]()
    for number, (at, weight) in enumerate(uses):
        last, previous[weight] = previous.get(weight), number
        if last is None:
            continue
        same_pass = ops[uses[last].at].phase == ops[at].phase
        after_bias = number == last + 2 and is_vector(uses[last + 1].weight) > is_vector(weight)
        if (same_pass and ops[at].backward) or number == last + 1 or after_bias:
            kept.add(number)
        else:
            waits.append((same_pass, number - last, last, number))

    slack = max([schedule.bucket_bytes, *sizes.values()])
    for within, budget in ((False, schedule.keep_bytes), (True, schedule.keep_bytes + slack)):
        held = np.zeros(len(uses))
        for _, _, last, number in sorted(wait for wait in waits if wait[0] == within):
            size = sizes[uses[number].weight]
            fits = held[last:number].max() + size <= budget
            if fits:
                kept.add(number)
            held[last:number] += size if fits else 0 if within else math.inf
    return kept
