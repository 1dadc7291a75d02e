"""Decides where each weight is gathered, and in which dtype."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import is_cast, is_rearrangement
from fshard.plan.ir.graph import Op, Program, Start, Value, Wait, is_comm
from fshard.plan.passes.simplify import eliminate_dead_code
from fshard.plan.schedule import Limits


class Use(NamedTuple):
    at: int
    weight: Value


class Weights(NamedTuple):
    recipes: dict[Value, Op]
    """How each gathered weight, and each view or cast of one, is made."""
    sources: dict[Value, Value]
    """The gathered weight behind each of those."""
    uses: list[Use]


def find_weights(program: Program, flow: Flow) -> Weights:
    """Where a program really uses its gathered weights.

    Backward reads views and casts of a weight, never the weight itself. Such values can be rebuilt
    from another gather, so making one is no use of the weight: only computing with one is.
    """
    found = Weights({}, {}, [])
    for i, op in enumerate(program.ops):
        if is_comm(op, "all_gather") and not flow.is_written(op.reads[0], i):
            weight: Value | None = op.outs[0]
        else:
            weight = found.sources.get(op.reads[0]) if op.reads else None
            weight = weight if weight is not None and is_rearrangement(op) else None
        if weight is not None and not any(map(flow.is_written, op.outs)):
            found.recipes.update(dict.fromkeys(op.outs, op))
            found.sources.update(dict.fromkeys(op.outs, weight))
            continue
        used = dict.fromkeys(found.sources[v] for v in op.reads if v in found.sources)
        # Whether torch fuses a bias into its product depends on the batch's strides. With the
        # matrix first, the order is the same either way.
        found.uses.extend(Use(i, weight) for weight in sorted(used, key=is_vector))
    return found


def is_vector(weight: Value) -> bool:
    return len(weight.shape) < 2


def fold_casts(program: Program) -> Program:
    """Gathers a weight in the narrower dtype, if that is the only one in which it is read.

    That is exact, and halves the traffic. A cast or fetch of the shard also becomes part of the
    gather, so that it happens whenever the gather does.

        before: all_gather(a) cast mm
        after:  all_gather(a) mm
    """
    ops, flow = list(program.ops), Flow(program)
    same: dict[Value, Value] = {}
    for i, op in enumerate(program.ops):
        if not is_comm(op, "all_gather"):
            continue
        (source,), (full,), comm = op.reads, op.outs, op.comm
        if (cast := _sole_step(source, program, flow)) and is_cast(cast):
            source = cast.reads[0]
        elif casts := _narrowing_readers(full, program, flow):
            full = casts[0].outs[0].twin()
            comm = dataclasses.replace(comm, dtype=full.dtype or comm.dtype)
            same.update((cast.outs[0], full) for cast in casts)
        if (fetch := _sole_step(source, program, flow)) and is_comm(fetch, "fetch"):
            layout = comm.layouts[0].offloaded_to(fetch.comm.layouts[0].offload)
            source, comm = fetch.reads[0], dataclasses.replace(comm, layouts=(layout,))
        ops[i] = op._replace(target=comm, reads=(source,), outs=(full,))
    return eliminate_dead_code(program.running(op.reading(same) for op in ops))


def fold_gradient_casts(program: Program) -> Program:
    """On GPUs, leaves a gradient's cast to its reduction, which casts and packs it in one kernel.

    The collectives stay as they are, so ranks need not fold alike. CPU ranks pack nothing.

        before: cast reduce_scatter.start(a)
        after:  reduce_scatter.start(a)
    """
    flow, sources = Flow(program), dict[Value, Value]()
    for op in program.ops:
        scatters = isinstance(op.target, Start) and op.kind == "reduce_scatter"
        if scatters and op.comm.mesh.device.type != "cpu":
            for full in op.reads:
                cast, only_here = _sole_step(full, program, flow), len(flow.readers[full]) == 2
                if cast and is_cast(cast) and only_here and cast.reads[0].nbytes < full.nbytes:
                    sources[full] = cast.reads[0]
    return program.running(
        op.reading(sources) if isinstance(op.target, Start | Wait) else op
        for op in program.ops
        if not (op.outs and op.outs[0] in sources)
    )


def _sole_step(value: Value, program: Program, flow: Flow) -> Op | None:
    """The operation that made `value` from one other, if neither changes afterwards."""
    if value not in flow.made or flow.is_written(value):
        return None
    op = program.ops[flow.made[value]]
    return op if len(op.reads) == 1 and not flow.is_written(op.reads[0], flow.made[value]) else None


def _narrowing_readers(full: Value, program: Program, flow: Flow) -> list[Op]:
    readers = [program.ops[i] for i in flow.readers[full]]
    if not readers or not all(map(is_cast, readers)):
        return []
    outs = [op.outs[0] for op in readers]
    alike = len({out.dtype for out in outs}) == 1 and outs[0].nbytes < full.nbytes
    shared = len(outs) > 1 and any(flow.last_use(out) == len(program.ops) - 1 for out in outs)
    return readers if alike and not shared and not any(map(flow.is_written, outs)) else []


def place_gathers(program: Program, limits: Limits) -> Program:
    """Moves each gather to the weight's first use, and gathers again where it is not kept.

    As recorded, `fsdp` gathers every weight at the start and autograd holds it until backward, so
    the whole model would be in memory at once.

        before: all_gather(a) all_gather(b) all_gather(c) sin sin sin cos cos cos
        after:  all_gather(a) sin all_gather(b) sin all_gather(c) sin cos cos all_gather(b) cos

    Here `c` was used last and so is kept, and backward never reads `a`.
    """
    recipes, sources, uses = find_weights(program, Flow(program))
    sizes = {use.weight: recipes[use.weight].comm_bytes for use in uses}  # Equal on all ranks.
    kept = _kept(program.ops, uses, sizes, limits)
    dropped: dict[int, list[Value]] = {}
    for number, use in enumerate(uses):
        stale = dropped.setdefault(use.at, [])
        if number not in kept:
            stale.append(use.weight)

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
            made = recipe._replace(reads=reads, outs=outs)
            ops.append(made._replace(phase=user.phase, line=user.line, modules=user.modules))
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
    ops: Sequence[Op], uses: Sequence[Use], sizes: Mapping[Value, int], limits: Limits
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
        after_bias = number == last + 2 and is_vector(uses[last + 1].weight)
        after_bias = after_bias and not is_vector(weight)
        if (same_pass and ops[at].backward) or number == last + 1 or after_bias:
            kept.add(number)
        else:
            waits.append((same_pass, number - last, last, number))

    slack = max([limits.bucket_bytes, *sizes.values()])
    for within, budget in ((False, limits.keep_bytes), (True, limits.keep_bytes + slack)):
        held = np.zeros(len(uses))
        for _, _, last, number in sorted(wait for wait in waits if wait[0] == within):
            size = sizes[uses[number].weight]
            if held[last:number].max() + size <= budget:
                kept.add(number)
                held[last:number] += size
            elif not within:
                # Block its interval, so that no longer-lived weight is kept in its place.
                held[last:number] = math.inf
    return kept
